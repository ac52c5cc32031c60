"""The trained model's and the base model's losses at fixed noise."""

from reeltune.families.base import load_family
from reeltune.files import write_json
from reeltune.tables import write_table
from reeltune.training.export import load_trained
from reeltune.training.loader import Loader
from reeltune.training.model_record import ModelRecord
from reeltune.training.precision import compute_dtype
from reeltune.training.scores import Score, level_grid, summarise, validation_examples
from reeltune.training.validation import score
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    settings = ws.settings.validation
    examples = validation_examples(ws.examples(), settings)
    trained: list[Score] = []
    base: list[Score] = []
    if examples:
        family, loader = load_family(ws.model_files(), ws.settings.latents), Loader.of(ws)
        device = family.device
        dtype = compute_dtype(ModelRecord.read(ws.trained_model).train.precision, device)
        base = score(family.objective(dtype).to(device), examples, loader, settings, device, dtype)
        trained = score(
            load_trained(family, ws.trained_model, dtype), examples, loader, settings, device, dtype
        )

    metrics = summarise(trained, settings) | {"val_samples": len(examples)}
    levels = [
        {"level": level, "loss": metrics[f"val/level_{level:.4g}"]}
        for level in level_grid(settings)
        if trained
    ]
    write_table(ws.validation / "scores.jsonl", trained)
    write_table(ws.validation / "base_scores.jsonl", base)
    write_json(ws.validation / "levels.json", levels)
    summary = "no validation samples, so no val_loss"
    if examples:
        metrics["base_val_loss"] = summarise(base, settings)["val_loss"]
        summary = f"val_loss {metrics['val_loss']:.4f} (the base model: {metrics['base_val_loss']:.4f})"
    write_json(ws.metrics, metrics)
    return StageReport(summary=summary)
