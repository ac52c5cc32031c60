"""Deciding whether a new version becomes the champion. Both are scored on the same samples and noise."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reeltune.console import log
from reeltune.data.records import Example
from reeltune.digests import digest
from reeltune.stamps import stamp
from reeltune.tables import read_table
from reeltune.tracking.registry import CHAMPION, aliases, download_model
from reeltune.training.model_record import ModelRecord
from reeltune.training.scores import Score, validation_examples
from reeltune.workspace.layout import Workspace

# Tags of a version. Equal kinds can be compared at all; equal exams give losses that compare as they are.
KIND, EXAM, LOSS = "reeltune.kind", "reeltune.exam", "val_loss"
CONTEST = "reeltune.contest"  # what the recorded decision depended on


@dataclass(frozen=True)
class Verdict:
    is_promoted: bool
    reason: str
    loss: float | None = None
    rival_loss: float | None = None
    samples: int | None = None

    def tags(self) -> dict[str, str]:
        numbers = {"val_loss": self.loss, "rival_val_loss": self.rival_loss, "samples": self.samples}
        return {
            **{f"gate.{name}": "none" if value is None else repr(value) for name, value in numbers.items()},
            "gate.reason": self.reason,
            "gate.decision": "promoted" if self.is_promoted else "not promoted",
        }


def decide(client: Any, ws: Workspace, version: Any) -> dict[str, str]:
    """Put `version`, which is the workspace's model, before the gate. Returns the decision's tags."""

    def tag(tags: dict[str, str]) -> None:
        for key, value in tags.items():
            if version.tags.get(key) != value:
                client.set_model_version_tag(version.name, version.version, key, value)

    def holder() -> str | None:
        return (aliases(client, version.name) or {}).get(CHAMPION)

    scores = list(read_table(ws.validation / "scores.jsonl", Score))
    tag({KIND: _kind(ws), **({LOSS: repr(_mean(scores)), EXAM: exam(ws)} if scores else {})})
    recorded = {key: value for key, value in version.tags.items() if key.startswith("gate.")}
    while True:
        number = holder()
        contest = digest(number, exam(ws), float(ws.settings.publish.margin))
        # A former champion is not promoted again, or any rerun would undo a rollback.
        is_settled = recorded.get("gate.decision") == "promoted" or version.tags.get(CONTEST) == contest
        if is_settled or number == str(version.version):
            return recorded
        champion = client.get_model_version(version.name, number) if number else None
        verdict = _judge(client, ws, scores, champion)
        if holder() == number:  # else another run won while this one was being judged
            break
    if verdict.is_promoted:
        client.set_registered_model_alias(version.name, CHAMPION, version.version)
    tag(verdict.tags() | {CONTEST: contest})
    return verdict.tags()


def _judge(client: Any, ws: Workspace, scores: list[Score], champion: Any | None) -> Verdict:
    margin = ws.settings.publish.margin
    if not scores:
        return Verdict(False, "there are no validation samples; raise data.val_fraction")
    if champion is None:
        base = list(read_table(ws.validation / "base_scores.jsonl", Score))
        return _compare(scores, _mean(base), "the base model", margin)
    rival = f"version {champion.version}"
    if champion.tags.get(KIND) != _kind(ws):
        return Verdict(
            False,
            f"the champion, {rival}, has another base model, task or encoding, so their losses cannot "
            "be compared; give this model its own publish.model_name",
        )
    if champion.tags.get(EXAM) == exam(ws):
        return _compare(scores, float(champion.tags[LOSS]), rival, margin)

    folder = download_model(client, ws, champion)
    seen = set(ModelRecord.read(folder).trained_on)
    if not (unseen := [example for example in _held_out(ws) if example.source not in seen]):
        return Verdict(False, f"the champion, {rival}, trained on every validation clip; add new clips")
    log.info("The validation set has changed, so %s is scored again on %d samples.", rival, len(unseen))
    shared = [score for score in scores if score.source not in seen]
    return _compare(shared, _mean(_score(ws, folder, unseen)), f"{rival}, scored again", margin)


def _compare(scores: Sequence[Score], rival_loss: float, rival: str, margin: float) -> Verdict:
    loss = _mean(scores)
    wins = loss < rival_loss * (1 - margin)  # false if either is NaN
    verb = "beats" if wins else "does not beat"
    by = f" by {100 * margin:g}%" if margin else ""
    reason = f"val_loss {loss:.5g} {verb} {rival_loss:.5g} ({rival}){by} on {len(scores)} samples"
    return Verdict(wins, reason, loss, rival_loss, len(scores))


def _mean(scores: Sequence[Score]) -> float:
    return statistics.fmean(score.loss for score in scores)


def _held_out(ws: Workspace) -> list[Example]:
    return validation_examples(ws.examples(), ws.settings.validation)


def _kind(ws: Workspace) -> str:
    return digest(
        ws.model.digest, ws.model.video_digest, ws.model.text_digest, ws.settings.latents.decisive()
    )


def exam(ws: Workspace) -> str:
    samples = [(example.key, example.captions[0]) for example in _held_out(ws)]
    code = (stamp("embeddings"), stamp("validate"))
    settings = ws.settings
    return digest(samples, code, float(settings.data.fps), settings.validation.decisive(), _precision(ws))


def _precision(ws: Workspace) -> str:
    return ModelRecord.read(ws.trained_model).train.precision


def _score(ws: Workspace, folder: Path, examples: list[Example]) -> list[Score]:
    from reeltune.families.base import load_family
    from reeltune.training.export import load_trained
    from reeltune.training.loader import Loader
    from reeltune.training.precision import compute_dtype
    from reeltune.training.validation import score

    family = load_family(ws.model_files(), ws.settings.latents)
    dtype = compute_dtype(_precision(ws), family.device)
    objective = load_trained(family, folder, dtype, ws.settings.train)
    return score(objective, examples, Loader.of(ws), ws.settings.validation, family.device, dtype)
