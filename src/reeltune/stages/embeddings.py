"""Captions and prompts to text features. They are separate outputs, so a new prompt does not retrain."""

from reeltune.console import track
from reeltune.sampling.choices import prompts
from reeltune.store.keys import text_keys
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    key_of, examples, decode = text_keys(ws.model), ws.examples(), ws.settings.decode
    captions = {key_of(text): text for row in examples for text in row.captions} | {key_of(""): ""}
    requested = {key_of(text): text for text in (*prompts(decode, examples), decode.negative_prompt)}
    texts = captions | requested
    if missing := ws.text_shelf.missing(texts):
        missing = ws.text_shelf.refill(missing, dvc.cached_files(ws.root, ws.captions, ws.prompts))
    if missing:
        _encode(ws, {key: texts[key] for key in missing})
    ws.text_shelf.link(captions, ws.captions)
    ws.text_shelf.link(requested, ws.prompts)
    computed, reused = len(missing), len(texts) - len(missing)
    return StageReport(summary=f"{computed} encoded, {reused} reused", computed=computed, reused=reused)


def _encode(ws: Workspace, texts: dict[str, str]) -> None:
    from reeltune.families.base import load_family

    family = load_family(ws.model_files(), ws.settings.latents)
    for key, text in track(texts.items(), "Encoding text", len(texts)):
        ws.text_shelf.put(key, family.encode_text(text))
