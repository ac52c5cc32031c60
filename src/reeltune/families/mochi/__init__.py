"""Mochi-1."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reeltune.config.model import Task
from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset, Usage, check_fit

if TYPE_CHECKING:
    from reeltune.models.pin import PinnedModel

RELEASED = Geometry(
    fps=30, frame_step=6, size_multiple=16, time_ratio=6, space_ratio=8, channels=12, max_frames=163
)


class MochiSpec(FamilySpec):
    name = "mochi"
    implementation = "reeltune.families.mochi.family:Mochi"
    pipelines = ("MochiPipeline",)
    defaults = {
        "data.buckets": [[85, 480, 848], [37, 480, 848]],
        "latents.tiling": "on",  # its VAE takes every frame at once
        "train.lora_rank": 16,
        "train.lora_alpha": 16,
        "train.caption_dropout": 0.1,
        "decode.steps": 64,
        "decode.guidance": 4.5,
    }
    presets = {"mochi-1": Preset("genmo/mochi-1-preview", RELEASED)}

    def geometry(self, listing: Listing) -> Geometry:
        vae = listing.read_json("vae/config.json")
        time, space = math.prod(vae["temporal_expansions"]), math.prod(vae["spatial_expansions"])
        ratios = {"frame_step": time, "size_multiple": 2 * space, "time_ratio": time, "space_ratio": space}
        return RELEASED.model_copy(update={**ratios, "channels": vae["latent_channels"]})

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:
        transformer = config("transformer")
        check_fit("text_encoder", config("text_encoder").get("d_model"), transformer["text_embed_dim"])
        check_fit("vae", config("vae")["latent_channels"], transformer["in_channels"])

    def usage(self, model: "PinnedModel", fps: float) -> Usage:
        return Usage("MochiPipeline", config={"force_zeros_for_empty_prompt": True})


SPEC = MochiSpec()
