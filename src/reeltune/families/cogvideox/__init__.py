"""CogVideoX 1.0 and 1.5, and a ControlNet that steers them by point tracks."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from reeltune.config.model import Task
from reeltune.config.section import Section, setting
from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset, Usage, check_fit, check_task

if TYPE_CHECKING:
    from reeltune.models.pin import PinnedModel

# The VAE works on eight frames at a time, and 1.5 patches its latent frames in pairs.
RELEASED = Geometry(
    fps=8, frame_step=8, size_multiple=16, time_ratio=4, space_ratio=8, channels=16, max_frames=49
)
RELEASED_I2V = RELEASED.model_copy(update={"fixed_size": (480, 720)})
RELEASED_1_5 = RELEASED.model_copy(update={"fps": 16, "frame_step": 16, "max_frames": 161})

FROM_IMAGE = {"model.task": "i2v"}
SIZE_1_5 = {"data.buckets": [[81, 768, 1360]]}


class CogVideoXOptions(Section):
    tracks: Literal["sparse", "dense"] = setting(
        "sparse", "Points that the tracker follows: sparse is 4×4 patches of 8×8 pixels, dense 7×7."
    )
    control_layers: int = setting(8, "The most transformer blocks that the ControlNet has.", ge=1)
    control_channels: int = setting(64, "Size of the code that marks a tracked point.", ge=4, multiple_of=2)


class CogVideoXSpec(FamilySpec):
    name = "cogvideox"
    implementation = "reeltune.families.cogvideox.family:CogVideoX"
    pipelines = ("CogVideoXPipeline", "CogVideoXImageToVideoPipeline")
    tasks = ("t2v", "i2v", "trajectory")
    defaults = {
        "data.buckets": [[49, 480, 720]],
        "train.lora_rank": 128,
        "train.lora_alpha": 64,
        "decode.steps": 50,
        "decode.guidance": 6,
    }
    presets = {
        "cogvideox-2b": Preset("THUDM/CogVideoX-2b", RELEASED),
        "cogvideox-5b": Preset("THUDM/CogVideoX-5b", RELEASED),
        "cogvideox-5b-i2v": Preset("THUDM/CogVideoX-5b-I2V", RELEASED_I2V, FROM_IMAGE),
        "cogvideox1.5-5b": Preset("THUDM/CogVideoX1.5-5B", RELEASED_1_5, SIZE_1_5),
        "cogvideox1.5-5b-i2v": Preset("THUDM/CogVideoX1.5-5B-I2V", RELEASED_1_5, SIZE_1_5 | FROM_IMAGE),
    }

    options = CogVideoXOptions
    video_options = ("tracks",)

    def geometry(self, listing: Listing) -> Geometry:
        vae, transformer = (listing.read_json(f"{name}/config.json") for name in ("vae", "transformer"))
        space = 2 ** (len(vae["block_out_channels"]) - 1)
        own = {
            "size_multiple": space * transformer["patch_size"],
            "space_ratio": space,
            "channels": vae["latent_channels"],
        }
        if transformer.get("use_learned_positional_embeddings"):
            own["fixed_size"] = (space * transformer["sample_height"], space * transformer["sample_width"])
        return (RELEASED_1_5 if transformer.get("patch_size_t") else RELEASED).model_copy(update=own)

    def defaults_for(self, listing: Listing) -> Mapping[str, Any]:
        transformer = listing.read_json("transformer/config.json")
        defaults: dict[str, Any] = {}
        if takes_image(transformer):
            defaults |= FROM_IMAGE
        if transformer.get("patch_size_t"):
            defaults |= SIZE_1_5
        if size := self.geometry(listing).fixed_size:
            defaults["data.buckets"] = [[transformer["sample_frames"], *size]]
        return defaults

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:
        transformer = config("transformer")
        check_fit("text_encoder", config("text_encoder").get("d_model"), transformer["text_embed_dim"])
        check_fit("vae", config("vae")["latent_channels"], transformer["out_channels"])
        if takes_image(transformer):
            check_task(task, ["i2v", "trajectory"], "an image-to-video")
        else:
            check_task(task, ["t2v", "trajectory"], "a text-to-video")

    def usage(self, model: "PinnedModel", fps: float) -> Usage | None:
        pipeline = {"t2v": "CogVideoXPipeline", "i2v": "CogVideoXImageToVideoPipeline"}.get(model.task)
        return Usage(pipeline) if pipeline else None


def takes_image(transformer: Mapping[str, Any]) -> bool:
    return bool(transformer["in_channels"] > transformer["out_channels"])


SPEC = CogVideoXSpec()
