"""Real architectures with random weights, trained on made-up cache entries. Nothing is downloaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import LTXVideoTransformer3DModel, WanTransformer3DModel

from reeltune.config.section import Shape
from reeltune.config.train import TrainSettings
from reeltune.data.records import Example
from reeltune.families import presets
from reeltune.families.base import Objective
from reeltune.families.ltx.objective import LTXObjective
from reeltune.families.tensors import LatentStatistics
from reeltune.families.wan.objective import WanObjective
from reeltune.store.entries import entry_path, write_entry
from reeltune.training.feed import Feed, Step
from reeltune.training.loader import Loader
from reeltune.training.parallel import Parallel
from reeltune.training.precision import compute_dtype
from reeltune.training.trainable import make_trainable
from reeltune.training.trainer import Trainer

CAPTION_TOKENS = 40


@dataclass(frozen=True)
class Architecture:
    preset: str
    network: Any
    config: dict[str, Any]
    wrap: Callable[[Any], Objective]
    text_width: int = 4096

    def resized(self, text_width: int, **config: Any) -> "Architecture":
        return replace(self, config=self.config | config, text_width=text_width)

    def transformer(self, dtype: torch.dtype) -> Any:
        """Made in `dtype` from the start, as loading makes it."""
        torch.manual_seed(0)
        torch.set_default_dtype(dtype)
        try:
            return self.network(**self.config)
        finally:
            torch.set_default_dtype(torch.float32)


LTX_2B = Architecture(
    "ltx-2b",
    LTXVideoTransformer3DModel,
    {},  # the class's defaults
    lambda transformer: LTXObjective(transformer, presets()["ltx-2b"][1].geometry),
)
WAN_1_3B = Architecture(
    "wan-t2v-1.3b",
    WanTransformer3DModel,
    {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960},
    lambda transformer: WanObjective(
        transformer, LatentStatistics({"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16})
    ),
)


def start(
    model: Architecture, bucket: Shape, scratch: Path, transformer: Any = None, **settings: Any
) -> tuple[Trainer, Feed, Iterator[Step]]:
    """A trainer of a rank-16 LoRA at batch size 1, as the train stage sets one up."""
    recipe = TrainSettings(lora_rank=16, lora_alpha=16, **settings)
    geometry = presets()[model.preset][1].geometry
    channels = geometry.channels
    video = {"moments": torch.randn(2 * channels, *geometry.latent_size(bucket))}
    video |= {"mean": torch.zeros(channels), "std": torch.ones(channels)}
    text = {"features": torch.randn(CAPTION_TOKENS, model.text_width), "mask": torch.ones(CAPTION_TOKENS) > 0}
    for key, entry in (("video", video), ("text", text)):
        write_entry(entry_path(scratch, key), key, entry)
    examples = [Example(key="video", source="", bucket=bucket, captions=["text"], split="train")]
    loader = Loader(scratch, scratch, lambda _: "text", geometry.fps)

    parallel = Parallel(recipe)
    dtype = compute_dtype(recipe.precision, parallel.device)
    objective = make_trainable(model.wrap(transformer or model.transformer(dtype)), recipe, 0)
    feed = Feed(examples, loader, objective, recipe, 0, parallel.place, parallel.device)
    return Trainer(objective, recipe, 0, parallel, dtype, feed.largest()), feed, feed.steps(0)
