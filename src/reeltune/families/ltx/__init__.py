"""LTX-Video, and the starter model that runs through the same code."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reeltune.config.model import Task
from reeltune.errors import UserError
from reeltune.families import starters
from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset, Usage, check_fit

if TYPE_CHECKING:
    from reeltune.models.pin import PinnedModel

CONDITION_PIPELINE = "LTXConditionPipeline"

RELEASED = Geometry(fps=25, frame_step=8, size_multiple=32, time_ratio=8, space_ratio=32, channels=128)

STARTER = Preset(
    hub_id=None,
    geometry=Geometry(fps=8, frame_step=1, size_multiple=16, time_ratio=1, space_ratio=16, channels=16),
    components=starters.ENCODERS,
    defaults={
        **starters.FROM_SCRATCH,
        "train.noise_shift": 3,  # the direction of motion is decided at high noise
        "train.warmup_steps": 100,
        "train.caption_dropout": 0.1,
        "train.validate_every": 200,
        "decode.guidance": 1.5,
        "decode.steps": 20,
    },
)


def stock_usage(model: "PinnedModel", fps: float) -> Usage:
    if model.pipeline == CONDITION_PIPELINE:
        # By default it adds noise to the first frame, which training shows clean.
        clean_image = {"image_cond_noise_scale": 0.0} if model.task == "i2v" else {}
        return Usage(CONDITION_PIPELINE, {"frame_rate": fps, **clean_image})
    return Usage("LTXImageToVideoPipeline" if model.task == "i2v" else "LTXPipeline", {"frame_rate": fps})


class LTXSpec(FamilySpec):
    name = "ltx"
    implementation = "reeltune.families.ltx.family:LTX"
    pipelines = ("LTXPipeline", "LTXImageToVideoPipeline", CONDITION_PIPELINE)
    tasks = ("t2v", "i2v", "pose")
    defaults = {"data.buckets": [[49, 512, 768]], "decode.steps": 50}
    presets = {
        "starter": STARTER,
        "ltx-2b": Preset("Lightricks/LTX-Video", RELEASED),
        "ltx-2b-0.9.1": Preset("Lightricks/LTX-Video-0.9.1", RELEASED),
        "ltx-2b-0.9.5": Preset("Lightricks/LTX-Video-0.9.5", RELEASED),
        "ltx-13b": Preset("Lightricks/LTX-Video-0.9.7-dev", RELEASED),
    }

    def geometry(self, listing: Listing) -> Geometry:
        vae = listing.read_json("vae/config.json")
        if "spatio_temporal_scaling" not in vae:
            raise UserError("The vae is not LTX-Video's. Check model.name and model.components.vae.")
        halvings = 2 ** sum(vae["spatio_temporal_scaling"])
        time = vae.get("temporal_compression_ratio") or vae["patch_size_t"] * halvings
        space = vae.get("spatial_compression_ratio") or vae["patch_size"] * halvings
        return Geometry(
            fps=RELEASED.fps,
            frame_step=time,
            size_multiple=space,
            time_ratio=time,
            space_ratio=space,
            channels=vae["latent_channels"],
        )

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:
        transformer, vae = config("transformer"), config("vae")
        if not transformer:  # the starter's is made to fit the text encoder, and this VAE
            layout = (
                vae.get("_class_name"),
                vae.get("latent_channels"),
                len(vae.get("block_out_channels", ())),
            )
            if layout != ("AutoencoderKL", 4, 4):
                raise UserError("model.components.vae: the starter needs a VAE like Stable Diffusion 1's.")
            return
        packed = 4 if vae.get("_class_name") == "AutoencoderKL" else 1
        check_fit("vae", packed * vae.get("latent_channels", 0), transformer.get("in_channels", 0))
        check_fit(
            "text_encoder", config("text_encoder").get("d_model"), transformer.get("caption_channels", 0)
        )

    def usage(self, model: "PinnedModel", fps: float) -> Usage | None:
        return stock_usage(model, fps) if model.location and model.task != "pose" else None

    def comfyui_layer(self, layer: str) -> str | None:
        return layer.replace("proj_in", "patchify_proj").replace("time_embed.", "adaln_single.")


SPEC = LTXSpec()
