"""A trained model, loaded for generation."""

from collections.abc import Iterator
from pathlib import Path

from reeltune.config.decode import DecodeSettings
from reeltune.data.pixels import Frames
from reeltune.families.base import Request, Tensors, load_family
from reeltune.store.entries import entry_path, is_intact, read_entry
from reeltune.store.keys import text_keys
from reeltune.training.export import load_trained
from reeltune.training.model_record import ModelRecord
from reeltune.training.precision import compute_dtype
from reeltune.training.trainable import set_lora_strength
from reeltune.workspace.layout import Workspace


class Sampler:
    def __init__(self, ws: Workspace, folder: Path) -> None:
        self.ws = ws
        self.folder = folder
        self.record = ModelRecord.read(folder)
        self.family = load_family(ws.model_files(self.record.base), self.record.latents)

    def text(self, prompt: str) -> Tensors:
        """From the cache if it is there, so that the text encoder need not be loaded."""
        key = text_keys(self.record.base)(prompt)
        shelf = self.ws.text_shelf
        if is_intact(pulled := entry_path(self.ws.prompts, key), key):
            return read_entry(pulled)
        if shelf.missing([key]):
            shelf.put(key, self.family.encode_text(prompt))
        return read_entry(shelf.path(key))

    def generate(self, prompts: list[str], settings: DecodeSettings) -> Iterator[Frames]:
        shape = settings.size or self.record.bucket
        self.family.geometry.check(shape, "decode.size")
        texts, negative = [self.text(prompt) for prompt in prompts], self.text(settings.negative_prompt)
        self.family.unload_text_encoders()
        dtype = compute_dtype(self.record.train.precision, self.family.device)
        objective = load_trained(self.family, self.folder, dtype)
        set_lora_strength(objective, settings.lora_strength)
        for text in texts:
            request = Request(
                text, negative, shape, self.record.fps, settings.steps, settings.guidance, settings.seed
            )
            yield self.family.generate(objective, request)
