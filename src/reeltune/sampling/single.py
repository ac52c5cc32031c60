"""One video on request."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltune.data.mp4 import write_mp4
from reeltune.errors import UserError
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.layout import Workspace


def generate_video(ws: Workspace, prompt: str, output: Path, overrides: Mapping[str, Any]) -> Path:
    settings = ws.with_overrides(overrides).decode
    if output.suffix.lower() != ".mp4" or output.is_dir():
        raise UserError(f"--output: {output} must name an .mp4 file.")
    record = ModelRecord.read(ws.trained_model)

    from reeltune.sampling.sampler import Sampler

    (frames,) = Sampler(ws, ws.trained_model).generate([prompt], settings)
    write_mp4(output, frames, record.fps)
    return output
