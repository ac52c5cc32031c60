"""A trainer's state in safetensors and JSON. It is stored whole, so any number of ranks can resume it."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from reeltune.families.base import Tensors
from reeltune.tables import read_record, write_record
from reeltune.training.export import export
from reeltune.training.journal import Progress
from reeltune.training.model_record import ModelRecord
from reeltune.training.parallel import local, placed
from reeltune.training.runs import RunFolder
from reeltune.training.trainer import Trainer

PROGRESS = "progress.json"


def save(run: RunFolder, record: ModelRecord, trainer: Trainer, progress: Progress, best: Tensors) -> None:
    """All ranks hand in their shards and the first writes, one file's worth at a time."""
    progress.loss_scaler = trainer.optimiser.scaler.state_dict()
    live = {
        "weights": trainer.weights,
        "optimiser": trainer.optimiser.state(),
        "average": trainer.average.values,
    }
    with run.new_checkpoint(progress.step) if trainer.parallel.is_first else nullcontext() as folder:
        for name, tensors in live.items():
            _write(folder, name, trainer.parallel.whole(tensors))
        _write(folder, "best", best)
        exported = trainer.exported_weights()
        if folder:
            export(
                trainer.objective, exported, record, folder / "model", card_metrics(progress, progress.step)
            )
            write_record(folder / PROGRESS, progress)


def restore(folder: Path, trainer: Trainer) -> tuple[Progress, Tensors]:
    """Load the trainer, and return the progress and, on the first rank, the best weights so far."""
    for file, tensors in (("weights", trainer.weights), ("average", trainer.average.values)):
        for name, saved in _read(folder, file):
            local(tensors[name]).copy_(local(placed(saved, tensors[name])))
    trainer.optimiser.load_state(_read(folder, "optimiser"))
    progress = read_record(folder / PROGRESS, Progress)
    if progress.loss_scaler:
        trainer.optimiser.scaler.load_state_dict(progress.loss_scaler)
    return progress, dict(_read(folder, "best")) if trainer.parallel.is_first else {}


def card_metrics(progress: Progress, step: int) -> dict[str, float]:
    """What the model card says of the weights of `step`."""
    measured = progress.history.get(step, {})
    return {"step": step} | {name: measured[name] for name in ("train_loss", "val_loss") if name in measured}


def _write(folder: Path | None, name: str, tensors: Tensors) -> None:
    if folder and tensors:
        save_file(tensors, folder / f"{name}.safetensors")


def _read(folder: Path, name: str) -> Iterator[tuple[str, Tensor]]:
    if (path := folder / f"{name}.safetensors").exists():
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
