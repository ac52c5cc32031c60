"""The trained model's and the base model's losses at fixed noise."""

from collections.abc import Sequence

from reeltune.data.records import Example
from reeltune.files import write_json
from reeltune.tables import write_table
from reeltune.training.model_record import ModelRecord
from reeltune.training.scores import Score, by_level, by_stage_and_position, summarise, validation_examples
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    settings = ws.settings.validation
    examples = validation_examples(ws.examples(), settings)
    trained, base = _score_both(ws, examples) if examples else ([], [])
    write_table(ws.validation / "scores.jsonl", trained)
    write_table(ws.validation / "base_scores.jsonl", base)

    metrics = summarise(trained, settings) | {"val_samples": len(examples)}
    summary = "no validation samples, so no val_loss"
    if examples:
        metrics["base_val_loss"] = summarise(base, settings)["val_loss"]
        summary = f"val_loss {metrics['val_loss']:.4f} (the base model: {metrics['base_val_loss']:.4f})"
    write_json(ws.metrics, metrics)
    write_json(ws.validation / "levels.json", by_level(metrics, settings))
    if cells := by_stage_and_position(metrics):
        from reeltune.training.heat_map import draw_heat_map

        write_json(ws.validation / "positions.json", cells)
        draw_heat_map(cells, ws.validation / "heat_map.png")
    return StageReport(summary=summary)


def _score_both(ws: Workspace, examples: Sequence[Example]) -> tuple[list[Score], list[Score]]:
    from reeltune.families.base import load_family
    from reeltune.training.export import load_trained
    from reeltune.training.loader import Loader
    from reeltune.training.precision import compute_dtype
    from reeltune.training.validation import score

    family = load_family(ws.model_files(), ws.settings.latents)
    dtype = compute_dtype(ModelRecord.read(ws.trained_model).train.precision, family.device)
    conditions = (examples, Loader.of(ws), ws.settings.validation, family.device, dtype)
    trained = score(load_trained(family, ws.trained_model, dtype), *conditions)
    return trained, score(family.objective(dtype).to(family.device), *conditions)
