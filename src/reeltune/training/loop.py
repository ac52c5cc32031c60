"""The training loop."""

from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator

from reeltune.console import progress
from reeltune.data.batches import batch_stream
from reeltune.families.base import default_device, load_family
from reeltune.training.draws import draw, noise_levels
from reeltune.training.export import export
from reeltune.training.loader import Loader
from reeltune.training.model_record import ModelRecord
from reeltune.training.optimiser import learning_rate, make_optimiser
from reeltune.training.precision import autocast, compute_dtype
from reeltune.training.scores import summarise, validation_examples
from reeltune.training.trainable import trainable_objective, trainable_weights
from reeltune.training.validation import score
from reeltune.workspace.layout import Workspace


def train(
    ws: Workspace, record: ModelRecord, folder: Path, report: Callable[[int, dict[str, float]], None]
) -> None:
    """Train and export to `folder`, calling `report(step, metrics)` on the way."""
    settings, recipe = ws.settings, ws.settings.train
    dtype = compute_dtype(recipe.precision, default_device())
    accelerator = Accelerator(
        mixed_precision="fp16" if dtype == torch.float16 else "no", cpu=default_device().type == "cpu"
    )
    device = accelerator.device
    family = load_family(ws.model_files(), settings.latents, device)
    objective = trainable_objective(family, recipe, dtype, settings.seed).to(device).train()
    model, optimiser = accelerator.prepare(objective, make_optimiser(objective, recipe))
    loader = Loader.of(ws)
    batches = batch_stream(ws.examples("train"), recipe.batch_size, settings.seed)
    held_out = validation_examples(ws.examples(), settings.validation)

    def validate(step: int) -> None:
        scores = score(objective, held_out, loader, settings.validation, device, dtype)
        report(step, summarise(scores, settings.validation))

    validate(0)
    recent, note = [], ""
    with progress("Training", recipe.steps) as advance:
        for step, rows in zip(range(1, recipe.steps + 1), batches, strict=False):
            draws = [draw(row, settings.seed, step, i, recipe.caption_dropout) for i, row in enumerate(rows)]
            batch = loader.load(rows, [d.caption for d in draws], device)
            levels = noise_levels(torch.tensor([d.quantile for d in draws]), batch.shape, objective, recipe)
            with autocast(device, dtype):
                loss = model(batch, levels, [d.generator for d in draws]).total.mean()
            accelerator.backward(loss)
            if recipe.max_grad_norm:
                accelerator.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
            for group in optimiser.param_groups:
                group["lr"] = learning_rate(step, recipe)
            optimiser.step()
            optimiser.zero_grad()

            recent.append(loss.detach())
            is_last = step == recipe.steps
            if is_last or step % recipe.log_every == 0:
                mean = torch.stack(recent).mean().item()
                report(step, {"train_loss": mean, "lr": learning_rate(step, recipe)})
                recent, note = [], f"loss {mean:.4f}"
            if is_last or (recipe.validate_every and step % recipe.validate_every == 0):
                validate(step)
            advance(note)
    export(objective, trainable_weights(objective), record, folder)
