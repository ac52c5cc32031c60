"""Cached tensors to a trained model. A training that the store or DVC's cache holds is not repeated."""

import json
import shutil
from contextlib import suppress
from typing import TYPE_CHECKING

from reeltune.console import log
from reeltune.errors import UserError
from reeltune.files import link_tree, replacing, write_json
from reeltune.tables import read_record, write_record
from reeltune.training.model_record import FILE, ModelRecord
from reeltune.training.ranks import rank_count, together
from reeltune.training.runs import RunFolder
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport

if TYPE_CHECKING:
    from reeltune.training.loop import Outcome


def run(ws: Workspace) -> StageReport:
    record = ModelRecord.of(ws)
    folder = RunFolder.of(ws, record)
    report = StageReport(summary="already trained with this data and these settings")
    with folder.held():
        if not (folder.is_finished() or _take_from_dvc(ws, record, folder)):
            _check(ws)
            _say_what_changed(ws, record)
            report = _train(ws)
        link_tree(folder.model, ws.trained_model)
        write_json(ws.history, json.loads(folder.history.read_bytes()))
    return report


def _train(ws: Workspace) -> StageReport:
    outcome, *_ = together(ws, _train_on_rank)
    if not outcome["is_finished"]:
        raise UserError(f"{outcome['summary']}, which is saved. `reeltune run` continues from there.")
    return StageReport(summary=outcome["summary"], run_id=outcome["run_id"])


def _train_on_rank(ws: Workspace) -> "Outcome":
    from reeltune.training.loop import train

    return train(ws)


def _check(ws: Workspace) -> None:
    recipe, ranks = ws.settings.train, rank_count(ws)
    if recipe.watches_validation and not ws.examples("val"):
        raise UserError("train.keep_best and train.patience need validation clips. Raise data.val_fraction.")
    if recipe.batch_size % ranks:
        log.warning(
            "train.batch_size counts the samples of all %d processes together, and %d leaves some of them "
            "idle. A multiple of %d uses them all.",
            *(ranks, recipe.batch_size, ranks),
        )


def _say_what_changed(ws: Workspace, record: ModelRecord) -> None:
    note = ws.state / "last_training.json"
    with suppress(UserError, ValueError):  # there was none
        last = read_record(note, ModelRecord)
        if last.fingerprint != record.fingerprint:
            before, now = _ingredients(last), _ingredients(record)
            changed = ", ".join(name for name in now if before[name] != now[name]) or "validation"
            kept = ws.store / "runs" / last.fingerprint
            log.info("This is a new run, because of a change to %s. The last one stays in %s.", changed, kept)
    write_record(note, record)


def _ingredients(record: ModelRecord) -> dict[str, object]:
    named = {"the data": record.data_digest, "the model": record.base.digest, "data.fps": record.fps}
    return {**named, "seed": record.seed, **{f"train.{name}": value for name, value in record.train}}


def _take_from_dvc(ws: Workspace, record: ModelRecord, folder: RunFolder) -> bool:
    """A clone has the model that it pulled, though its store is empty."""
    model = dvc.cached_files(ws.root, ws.trained_model)
    if FILE not in model or not all(path.is_file() for path in model.values()):
        return False
    if json.loads(model[FILE].read_bytes())["fingerprint"] != record.fingerprint:
        return False
    history = dvc.cached_files(ws.root, ws.history).get(ws.history.name)
    if not (history and history.is_file()):
        return False
    with replacing(folder.model) as partial:
        for name, path in model.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, partial / name)
    shutil.copyfile(history, folder.history)
    folder.seal_result()
    return True
