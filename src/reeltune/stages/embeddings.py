"""Captions and prompts to text features. They are separate outputs, so a new prompt does not retrain."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reeltune.console import track
from reeltune.data.limits import Unreadable
from reeltune.data.ready import load_tensor, text_names
from reeltune.data.records import Array, Sample
from reeltune.errors import UserError
from reeltune.sampling.choices import prompts
from reeltune.store.keys import text_keys
from reeltune.tables import read_table
from reeltune.training.ranks import spread
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport

if TYPE_CHECKING:
    from reeltune.families.base import Family, Tensors


def run(ws: Workspace) -> StageReport:
    key_of, examples, decode = text_keys(ws.model), ws.examples(), ws.settings.decode
    captions = {key_of(text): text for row in examples for text in row.captions} | {key_of(""): ""}
    requested = {key_of(text): text for text in (*prompts(decode, examples), decode.negative_prompt)}
    texts = captions | requested
    if missing := ws.text_shelf.missing(texts):
        missing = ws.text_shelf.refill(missing, dvc.cached_files(ws.root, ws.captions, ws.prompts))
    fill(ws, {key: texts[key] for key in missing})
    ws.text_shelf.link(captions, ws.captions)
    ws.text_shelf.link(requested, ws.prompts)
    computed, reused = len(missing), len(texts) - len(missing)
    return StageReport(summary=f"{computed} encoded, {reused} reused", computed=computed, reused=reused)


def fill(ws: Workspace, texts: Mapping[str, str]) -> None:
    """Encode texts into the store under their keys. Features that came with the dataset need no encoder."""
    spread(ws, _encode, [[key, text] for key, text in texts.items()])


def _encode(ws: Workspace, rows: list[list[str]]) -> None:
    from reeltune.families.base import load_family

    family = load_family(ws.model_files(), ws.settings.latents)
    brought = {
        text_names(sample)[0]: (sample.ready.features, sample.ready.mask)
        for sample in read_table(ws.samples, Sample)
        if sample.ready and sample.ready.features
    }
    for key, text in track(rows, "Encoding text", len(rows)):
        ws.text_shelf.put(
            key, _take(ws, family, *brought[text]) if text in brought else family.encode_text(text)
        )


def _take(ws: Workspace, family: "Family", features: Array, mask: Array | None) -> "Tensors":
    from reeltune.data.ingest import check_unchanged

    check_unchanged(ws.dataset, filter(None, (features, mask)), ws.memo)
    config = family.files.config("text_encoder")
    width = config.get("d_model") or config.get("hidden_size")
    if width and features.shape[-1] != width:
        raise UserError(
            f"{features.path} is {features.shape}, but this model's text features are {width} wide. "
            "Make them with its text encoder, or remove prompt_embeds and give captions."
        )
    try:
        return family.ready_text(
            load_tensor(ws.dataset, features, 2), load_tensor(ws.dataset, mask, 1) if mask else None
        )
    except Unreadable as error:
        raise UserError(f"{error}.") from None
