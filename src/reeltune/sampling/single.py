"""One video on request. Everything that the user may have got wrong is checked before torch is imported."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltune.config.section import Shape
from reeltune.data.inputs import read_control, read_image
from reeltune.data.mp4 import write_mp4
from reeltune.errors import UserError
from reeltune.sampling.shots import Shot
from reeltune.training.model_record import FILE, ModelRecord
from reeltune.workspace.layout import Workspace


def generate_video(
    ws: Workspace,
    prompt: str,
    output: Path,
    overrides: Mapping[str, Any],
    *,
    image: str | Path | None = None,
    control: str | Path | None = None,
    version: int | str | None = None,
    weights: str | Path | None = None,
) -> Path:
    if others := [key for key in overrides if not key.startswith("decode.")]:
        raise UserError(f"{others[0]} has no say in generating. Only the decode settings do.")
    settings = ws.with_overrides(overrides).decode
    given = {name: Path(file) for name, file in {"image": image, "control": control}.items() if file}
    _check_files(output, given)
    folder = _model_folder(ws, version, weights)
    record = ModelRecord.read(folder)
    shape = settings.size or record.bucket
    record.base.geometry.check(shape, "--size")
    shot = _shot(prompt, shape, given, record)

    from reeltune.sampling.sampler import Sampler

    (frames,) = Sampler(ws, folder).generate([shot], settings)
    write_mp4(output, frames, record.fps)
    return output


def _check_files(output: Path, given: Mapping[str, Path]) -> None:
    if output.suffix.lower() != ".mp4" or output.is_dir():
        raise UserError(f"--output: {output} must name an .mp4 file.")
    nearest = next(folder for folder in output.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output: {nearest} is not a folder that can be written to. Choose another place.")
    for name, path in given.items():
        if not path.is_file():
            raise UserError(f"--{name}: {path} is not a file. Check the path.")
        if output.exists() and output.samefile(path):
            raise UserError(f"--output would overwrite the --{name} file {path}. Choose another name.")


def _model_folder(ws: Workspace, version: int | str | None, weights: str | Path | None) -> Path:
    if version is not None and weights is not None:
        raise UserError("--version and --weights both name a model. Give one of them.")
    if version is not None:
        from reeltune.tracking.registry import fetch_model

        return fetch_model(ws, str(version))
    if weights is not None and not Path(weights, FILE).is_file():
        raise UserError(f"--weights: {weights} has no {FILE}. Give a model folder, such as outputs/model.")
    return ws.trained_model if weights is None else Path(weights)


def _shot(prompt: str, shape: Shape, given: Mapping[str, Path], record: ModelRecord) -> Shot:
    task = record.base.task
    inputs = record.base.spec.inputs(task)
    if missing := [f"--{name}" for name, is_required in inputs.items() if is_required and name not in given]:
        raise UserError(f"This model was trained for model.task {task}, which needs {' and '.join(missing)}.")
    if unused := [name for name in given if name not in inputs]:
        raise UserError(
            f"--{unused[0]}: this model was trained for model.task {task}, which does not use it."
        )
    image = read_image(given["image"], *shape[1:]) if "image" in given else None
    control, tracks = (
        read_control(given["control"], shape, record.fps) if "control" in given else (None, None)
    )
    return Shot(prompt, shape, image, control, tracks)
