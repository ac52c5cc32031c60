"""A trained model, loaded for generation. Its large parts take turns on the device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reeltune.config.decode import DecodeSettings
from reeltune.console import log
from reeltune.data.pixels import Frames
from reeltune.digests import Memo
from reeltune.families.base import Family, Objective, Request, Tensors, load_family
from reeltune.sampling.shots import Shot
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
        with Memo(ws.memo) as memo:
            base = self.record.base.on_this_machine(ws.model, memo)
        self.family = load_family(ws.model_files(base), self.record.latents)

    def generate(self, shots: Sequence[Shot], settings: DecodeSettings) -> Iterator[Frames]:
        family, recipe = self.family, self.record.train
        if recipe.mode != "lora" and settings.lora_strength != 1:
            log.warning("The LoRA strength has no effect: this model was trained in full.")
        requests = make_requests(self.ws, family, shots, self.record.fps, settings)
        dtype = compute_dtype(recipe.precision, family.device)
        objective = load_trained(family, self.folder, dtype, self.ws.settings.train)
        set_lora_strength(objective, settings.lora_strength)
        for request in requests:
            with leaving_for_the_decoder(objective.to(family.device), family):
                frames = family.generate(objective, request)
            yield frames


def make_requests(
    ws: Workspace, family: Family, shots: Sequence[Shot], fps: float, settings: DecodeSettings
) -> list[Request]:
    """The text encoder is loaded only for a prompt that is not cached, and is gone afterwards."""
    negative = _text(ws, family, settings.negative_prompt)
    sampling = (settings.steps, settings.guidance, settings.seed)
    requests = [
        Request(_text(ws, family, s.prompt), negative, s.shape, fps, *sampling, s.image, s.control, s.tracks)
        for s in shots
    ]
    family.unload_text_encoders()
    return requests


def _text(ws: Workspace, family: Family, prompt: str) -> Tensors:
    key, shelf = text_keys(family.files.model)(prompt), ws.text_shelf
    for pulled in (entry_path(ws.prompts, key), entry_path(ws.captions, key)):
        if is_intact(pulled, key):
            return read_entry(pulled)
    if shelf.missing([key]):
        shelf.put(key, family.encode_text(prompt))
    return read_entry(shelf.path(key))


@contextmanager
def leaving_for_the_decoder(objective: Objective, family: Family) -> Iterator[None]:
    """Move the networks to the CPU once the VAE starts decoding, whose activations need their room."""

    def leave(*_: object) -> None:
        objective.to("cpu")

    with ExitStack() as hooks:
        for name, module in family.vae.named_modules():
            if name.rpartition(".")[2] == "decoder":
                hooks.enter_context(module.register_forward_pre_hook(leave))
        yield
