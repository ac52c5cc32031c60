"""Wan 2.1 and 2.2."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from reeltune.config.model import Task
from reeltune.config.section import Section, setting
from reeltune.errors import UserError
from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset, Usage, check_fit, check_task

if TYPE_CHECKING:
    from reeltune.models.pin import PinnedModel

RELEASED = Geometry(fps=16, frame_step=4, size_multiple=16, time_ratio=4, space_ratio=8, channels=16)
RELEASED_5B = Geometry(fps=24, frame_step=4, size_multiple=32, time_ratio=4, space_ratio=16, channels=48)

FROM_IMAGE = {"model.task": "i2v"}
AT_720P = {"data.buckets": [[81, 720, 1280], [33, 720, 1280]]}
TWO_EXPERTS = {"validate.evaluation_steps": 10, "decode.guidance": 4}  # so that both experts are scored
SIZE_5B = {"data.buckets": [[121, 704, 1280], [49, 704, 1280]]}

COMFYUI_NAMES = {
    "attn1.": "self_attn.",
    "attn2.": "cross_attn.",
    "to_out.0": "o",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}


class WanOptions(Section):
    condition_tiling: Literal["auto", "on", "off"] = setting(
        "auto", "VAE tiling for the image of an i2v sample; auto tiles frames above 720×1280."
    )


class WanSpec(FamilySpec):
    name = "wan"
    implementation = "reeltune.families.wan.family:Wan"
    pipelines = ("WanPipeline", "WanImageToVideoPipeline")
    tasks = ("t2v", "i2v")
    defaults = {"data.buckets": [[81, 480, 832], [33, 480, 832]], "decode.steps": 40, "decode.guidance": 5}
    presets = {
        "wan-t2v-1.3b": Preset("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", RELEASED),
        "wan-t2v-14b": Preset("Wan-AI/Wan2.1-T2V-14B-Diffusers", RELEASED),
        "wan-i2v-14b-480p": Preset("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", RELEASED, FROM_IMAGE),
        "wan-i2v-14b-720p": Preset("Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", RELEASED, FROM_IMAGE | AT_720P),
        "wan2.2-t2v-a14b": Preset("Wan-AI/Wan2.2-T2V-A14B-Diffusers", RELEASED, TWO_EXPERTS),
        "wan2.2-i2v-a14b": Preset("Wan-AI/Wan2.2-I2V-A14B-Diffusers", RELEASED, TWO_EXPERTS | FROM_IMAGE),
        "wan2.2-ti2v-5b": Preset("Wan-AI/Wan2.2-TI2V-5B-Diffusers", RELEASED_5B, SIZE_5B),
    }

    optional_components = ("transformer_2", "image_encoder", "image_processor")
    components = (*FamilySpec.components, *optional_components)
    options = WanOptions
    video_encoders = ("vae", "image_encoder", "image_processor")
    video_options = ("condition_tiling",)

    def geometry(self, listing: Listing) -> Geometry:
        vae = listing.read_json("vae/config.json")
        time, space = vae.get("scale_factor_temporal", 4), vae.get("scale_factor_spatial", 8)
        return Geometry(
            fps=(RELEASED_5B if _is_5b(vae) else RELEASED).fps,
            frame_step=time,
            size_multiple=2 * space,
            time_ratio=time,
            space_ratio=space,
            channels=vae["z_dim"],
        )

    def defaults_for(self, listing: Listing) -> Mapping[str, Any]:
        defaults: dict[str, Any] = {}
        if listing.pipeline == "WanImageToVideoPipeline":
            defaults |= FROM_IMAGE
        if listing.read_json("model_index.json").get("boundary_ratio") is not None:
            defaults |= TWO_EXPERTS
        if _is_5b(listing.read_json("vae/config.json")):
            defaults |= SIZE_5B
        return defaults

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:
        transformer = config("transformer")
        check_fit("text_encoder", config("text_encoder").get("d_model"), transformer["text_dim"])
        check_fit("vae", config("vae")["z_dim"], transformer["out_channels"])
        if transformer.get("pos_embed_seq_len"):
            raise UserError("model.name: Wan's first-and-last-frame model is not supported. Use an I2V one.")
        if has_condition_channels(transformer):
            check_task(task, ["i2v"], "an image-to-video")
        elif not _is_5b(config("vae")):
            check_task(task, ["t2v"], "a text-to-video")
        if transformer.get("image_dim") and not config("image_encoder"):
            raise UserError(
                "This Wan checkpoint needs CLIP features, but has no image_encoder. "
                "Download it again, or set model.components.image_encoder and image_processor."
            )

    def usage(self, model: "PinnedModel", fps: float) -> Usage:
        pipeline = "WanImageToVideoPipeline" if model.task == "i2v" else "WanPipeline"
        return Usage(pipeline, float32=("vae",))

    def comfyui_layer(self, layer: str) -> str | None:
        if not layer.startswith("blocks."):
            return None
        for ours, theirs in COMFYUI_NAMES.items():
            layer = layer.replace(ours, theirs)
        return layer


def has_condition_channels(transformer: Mapping[str, Any]) -> bool:
    """Whether the image comes in beside the noisy latent. The 5B model takes it as its first frame."""
    return bool(transformer["in_channels"] > transformer["out_channels"])


def _is_5b(vae: Mapping[str, Any]) -> bool:
    return bool(vae.get("patch_size"))


SPEC = WanSpec()
