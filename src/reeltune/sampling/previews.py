"""The decode stage's videos from a model that is still training."""

import torch

from reeltune.data.pixels import Frames
from reeltune.families.base import Family, Objective
from reeltune.sampling.sampler import make_requests
from reeltune.sampling.shots import planned_shots
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.layout import Workspace


class Previews:
    """Make it before the model takes the device: a prompt that is not cached needs the text encoder."""

    def __init__(self, ws: Workspace, family: Family, record: ModelRecord) -> None:
        self._family = family
        self._shots = planned_shots(ws, family, record.bucket)
        self._requests = make_requests(ws, family, self._shots, record.fps, ws.settings.decode)

    def videos(self, objective: Objective) -> dict[str, Frames]:
        """By file name, always from the same noise. The model and the global generators stay as they were."""
        family, was_training, videos = self._family, objective.training, {}
        try:
            with (
                torch.no_grad(),
                torch.random.fork_rng([family.device] if family.device.type == "cuda" else []),
            ):
                for number, request in enumerate(self._requests):
                    videos[self._shots[number].file_name(number)] = family.generate(objective.eval(), request)
        finally:
            objective.train(was_training)
            for name in family.files.model.spec.video_encoders:  # training needs their room
                vars(family).pop(name, None)
        return videos
