"""One process's part in a training: setting it up, and all that happens between its steps."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from reeltune.console import log
from reeltune.data.mp4 import write_mp4
from reeltune.data.pixels import Frames
from reeltune.families.base import Tensors, load_family
from reeltune.files import replacing, write_json
from reeltune.sampling.previews import Previews
from reeltune.tracking.live import LiveRun
from reeltune.training import checkpoints
from reeltune.training.export import export
from reeltune.training.journal import Journal, Progress
from reeltune.training.loader import Loader
from reeltune.training.model_record import ModelRecord
from reeltune.training.parallel import Parallel
from reeltune.training.runs import RunFolder
from reeltune.training.scores import in_order, summarise, validation_examples
from reeltune.training.set_up import set_up
from reeltune.training.validation import score
from reeltune.workspace.layout import Workspace


class Session:
    def __init__(
        self, ws: Workspace, record: ModelRecord, parallel: Parallel, tracked: LiveRun | None
    ) -> None:
        self.record, self.parallel, self.tracked = record, parallel, tracked
        self.recipe, self.validation = ws.settings.train, ws.settings.validation
        self.run, self.loader = RunFolder.of(ws, record), Loader.of(ws)
        self.held_out = validation_examples(ws.examples(), self.validation)

        family = load_family(ws.model_files(), ws.settings.latents, parallel.device)
        makes_samples = self.recipe.sample_videos and (parallel.is_first or parallel.is_sharded)
        self.previews = Previews(ws, family, record) if makes_samples else None
        self.trainer, self.feed = set_up(ws, family, parallel, ws.examples("train"), self.loader)
        self.untrained_videos = self._videos()

        self.progress, self.best = self._resume()
        self.journal = Journal(self.progress, self.trainer, self.loader, self.report)
        if not self.progress.step:
            self.validate()

    @property
    def is_done(self) -> bool:
        return self.progress.step == self.recipe.steps or self.journal.is_out_of_patience

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.tracked:
            self.tracked.log(step, metrics)

    def note(self) -> str:
        loss = self.progress.latest("train_loss")
        return "" if loss is None else f"loss {loss:.4f}"

    def validate(self) -> None:
        if not self.held_out:
            return
        trainer, place = self.trainer, self.parallel.place
        arguments = (self.held_out, self.loader, self.validation, trainer.device, trainer.dtype)
        own = trainer.evaluate(lambda: score(trainer.objective, *arguments, place=place))
        is_best = self.journal.log_validation(summarise(in_order(self.parallel.gather(own)), self.validation))
        if is_best and self.recipe.keep_best:
            self.best = trainer.exported_weights()

    def checkpoint(self) -> None:
        self.journal.catch_up()
        checkpoints.save(self.run, self.record, self.trainer, self.progress, self.best)

    def make_samples(self) -> None:
        """Each video shows the model before training on the left, and as it is now on the right."""
        videos, folder = self._videos(), self.run.samples(self.progress.step)
        if videos and self.tracked:
            with replacing(folder) as partial:
                for name, frames in videos.items():
                    both = np.concatenate([self.untrained_videos[name], frames], axis=2)
                    write_mp4(partial / name, both, self.record.fps)
            self.tracked.log_path(folder, f"samples/{folder.name}")
            log.info("Samples of step %d: %s", self.progress.step, folder)

    def finish(self) -> str:
        """Write the result. Its closing points are in no checkpoint, since a longer run would lack them."""
        progress = self.progress
        self.journal.log_losses()
        if "val_loss" not in progress.history.get(progress.step, {}):
            self.validate()
        chosen = progress.best[0] if self.recipe.keep_best and progress.best else progress.step
        weights = self.trainer.exported_weights() if chosen == progress.step else self.best
        if self.parallel.is_first:
            metrics = checkpoints.card_metrics(progress, chosen)
            export(self.trainer.objective, weights, self.record, self.run.model, metrics)
            write_json(self.run.history, progress.rows())
            self.run.seal_result()
        remarks = {
            f"{progress.step} steps": True,
            "stopped early": progress.step < self.recipe.steps,
            f"{len(progress.skipped)} skipped": bool(progress.skipped),
            f"exported step {chosen}, the best": self.recipe.keep_best,
        }
        return ", ".join(remark for remark, applies in remarks.items() if applies)

    def _resume(self) -> tuple[Progress, Tensors]:
        found = self.run.resume_point() if self.parallel.is_first else None
        if not (folders := self.parallel.gather([str(found)] if found else [])):
            log.info("Checkpoints go to %s.", self.run.checkpoint(0).parent)
            return Progress(), {}
        progress, best = checkpoints.restore(Path(folders[0]), self.trainer)
        log.info("Resuming after step %d, from %s.", progress.step, folders[0])
        return progress, best

    def _videos(self) -> dict[str, Frames]:
        previews = self.previews
        return self.trainer.evaluate(lambda: previews.videos(self.trainer.objective)) if previews else {}
