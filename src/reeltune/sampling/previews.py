"""The decode stage's videos from a model that is still training."""

from pathlib import Path

import torch

from reeltune.data.mp4 import write_mp4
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

    def write(self, objective: Objective, folder: Path) -> list[Path]:
        """Always from the same noise. The model, the global generators and the device stay as they were."""
        was_training, device = objective.training, self._family.device
        paths = [folder / shot.file_name(number) for number, shot in enumerate(self._shots)]
        try:
            with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
                for path, shot, request in zip(paths, self._shots, self._requests, strict=True):
                    write_mp4(
                        path, shot.beside(self._family.generate(objective.eval(), request)), request.fps
                    )
        finally:
            objective.train(was_training)
            for name in self._family.files.model.spec.video_encoders:
                vars(self._family).pop(name, None)
        return paths
