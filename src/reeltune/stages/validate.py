"""The trained model's and the base model's losses at fixed noise, and the data behind DVC's plots."""

import json
from typing import Any

from reeltune.data.records import Example
from reeltune.files import write_json
from reeltune.tables import write_table
from reeltune.training.model_record import ModelRecord
from reeltune.training.ranks import spread
from reeltune.training.scores import (
    Score,
    by_level,
    by_position,
    curve,
    in_order,
    summarise,
    validation_examples,
)
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport

Rows = list[dict[str, Any]]


def run(ws: Workspace) -> StageReport:
    settings = ws.settings.validation
    examples = validation_examples(ws.examples(), settings)
    shares = spread(ws, _score, [example.model_dump(mode="json") for example in examples])
    trained, base = (_gathered(shares, model) for model in ("trained", "base"))
    write_table(ws.validation / "scores.jsonl", trained)
    write_table(ws.validation / "base_scores.jsonl", base)

    metrics = summarise(trained, settings) | {"val_samples": len(examples)}
    summary = "no validation samples, so no val_loss"
    if examples:
        metrics["base_val_loss"] = summarise(base, settings)["val_loss"]
        summary = f"val_loss {metrics['val_loss']:.4f} (the base model: {metrics['base_val_loss']:.4f})"
    write_json(ws.metrics, metrics)
    _write_plots(ws, metrics)
    return StageReport(summary=summary)


def _score(ws: Workspace, rows: Rows) -> dict[str, Rows]:
    """One process's share of the samples, scored by both models in turn."""
    from reeltune.families.base import Objective, load_family
    from reeltune.training.export import for_inference, load_trained
    from reeltune.training.loader import Loader
    from reeltune.training.precision import compute_dtype
    from reeltune.training.validation import score

    examples = [Example.model_validate(row) for row in rows]
    family = load_family(ws.model_files(), ws.settings.latents)
    dtype = compute_dtype(ModelRecord.read(ws.trained_model).train.precision, family.device)

    def scored(objective: Objective) -> Rows:
        scores = score(objective, examples, Loader.of(ws), ws.settings.validation, family.device, dtype)
        return [result.model_dump() for result in scores]

    return {
        "trained": scored(load_trained(family, ws.trained_model, dtype, ws.settings.train)),
        "base": scored(for_inference(family.objective(dtype), family.device, ws.settings.train)),
    }


def _gathered(shares: list[dict[str, Rows]], model: str) -> list[Score]:
    return in_order(Score.model_validate(row) for share in shares for row in share[model])


def _write_plots(ws: Workspace, metrics: dict[str, float]) -> None:
    history = json.loads(ws.history.read_bytes())
    write_json(ws.validation / "train_curve.json", curve(history, "train_loss"))
    write_json(ws.validation / "val_curve.json", curve(history, "val_loss"))
    write_json(ws.validation / "levels.json", by_level(metrics, ws.settings.validation))
    write_json(ws.validation / "positions.json", positions := by_position(metrics))
    if positions:
        from reeltune.training.heat_map import draw_heat_map

        draw_heat_map(positions, ws.validation / "heat_map.png")
