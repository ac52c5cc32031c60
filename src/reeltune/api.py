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
    from concurrent.futures import ThreadPoolExecutor

    from reeltune.workspace import outcome
    from reeltune.workspace.create import anchored
    from reeltune.workspace.layout import Workspace
    from reeltune.workspace.lock import hold
    from reeltune.workspace.prepare import take_in, tell_dvc

    ws, stages = Workspace.find(workspace), outcome.stages_until(until)
    overrides = {key: anchored(key, value, ws.root) for key, value in (settings or {}).items()}
    with hold(ws):
        has_new_data = take_in(ws, overrides)
        with ThreadPoolExecutor(1) as beside:
            asked = beside.submit(tell_dvc, ws)
            if has_new_data:  # there is work, so Prefect's server may start while DVC hashes
                from reeltune.flows.server import start_if_needed

                start_if_needed()
        if not outcome.has_work(ws, stale := asked.result(), stages):
            unchanged = {stage: outcome.stage_outcome(ws, stage, None, 0) for stage in stages}
            return outcome.run_outcome(ws, unchanged)

        from reeltune.flows.pipeline import run_synced

        return run_synced(ws.root, until, stale)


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
