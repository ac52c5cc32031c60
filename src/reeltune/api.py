"""The public functions. Each imports what it needs when called, so that `import reeltune` is instant."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

Overrides = Mapping[str, Any] | None  # settings by dotted key, such as {"train.lr": 1e-4}


def _with_model(settings: Overrides, model: str | None) -> dict[str, Any]:
    return {**(settings or {}), **({"model.name": str(model)} if model else {})}


def inspect(data: str | Path, *, model: str | None = None, settings: Overrides = None) -> dict[str, Any]:
    """What will happen to each clip and why: the document that `reeltune inspect --json` prints."""
    from reeltune.data.inspection import inspect_dataset

    return inspect_dataset(Path(data), _with_model(settings, model))


def init(
    directory: str | Path, data: str | Path, *, model: str | None = None, settings: Overrides = None
) -> Path:
    """Make a workspace in `directory` for the clips in `data`, and return its path."""
    from reeltune.workspace.create import create

    return create(Path(directory), data, _with_model(settings, model)).root


def sync(workspace: str | Path = ".") -> None:
    """Take in changes to the dataset, to a local base model and to reeltune itself."""
    from reeltune.workspace.layout import Workspace
    from reeltune.workspace.lock import hold
    from reeltune.workspace.prepare import prepare

    with hold(ws := Workspace.find(workspace)):
        prepare(ws, {})


def run(
    workspace: str | Path = ".", *, until: str | None = None, settings: Overrides = None
) -> dict[str, Any]:
    """Write `settings` to `params.yaml`, sync, and run the stages that are out of date.

    Returns what `reeltune run --json` prints.
    """
    from reeltune.workspace import outcome
    from reeltune.workspace.create import anchored
    from reeltune.workspace.layout import Workspace
    from reeltune.workspace.lock import hold
    from reeltune.workspace.prepare import prepare

    ws, stages = Workspace.find(workspace), outcome.stages_until(until)
    with hold(ws):
        stale = prepare(ws, {key: anchored(key, value, ws.root) for key, value in (settings or {}).items()})
        if not outcome.has_work(ws, stale, stages):
            unchanged = {stage: outcome.stage_outcome(ws, stage, None, 0) for stage in stages}
            return outcome.run_outcome(ws, unchanged)

        from reeltune.flows.pipeline import run_pipeline

        return run_pipeline(ws.root, until)


def generate(
    prompt: str,
    output: str | Path,
    *,
    workspace: str | Path = ".",
    image: str | Path | None = None,
    control: str | Path | None = None,
    version: int | str | None = None,
    weights: str | Path | None = None,
    settings: Overrides = None,
) -> Path:
    """Write an mp4 from the workspace's model, a registered `version` or alias, or a `weights` folder.

    `settings` may hold `decode.*` keys, for this call only.
    """
    from reeltune.sampling.single import generate_video
    from reeltune.workspace.layout import Workspace

    ws = Workspace.find(workspace)
    return generate_video(
        ws,
        prompt,
        Path(output),
        settings or {},
        image=image,
        control=control,
        version=version,
        weights=weights,
    )
