"""`dvc.yaml`, the one stage graph behind every way of running the pipeline."""

from pathlib import Path
from typing import Any

from reeltune.config.data import BucketSettings, IngestSettings
from reeltune.config.params import load_yaml, save_yaml
from reeltune.config.section import Section
from reeltune.models.sources import local_path
from reeltune.workspace.code_stamps import REMOTE
from reeltune.workspace.layout import Workspace

IN_GIT = {"cache": False}


def _data_keys(section: type[Section]) -> list[str]:
    return [f"data.{name}" for name in section.model_fields]


def stages(ws: Workspace) -> dict[str, dict[str, Any]]:
    def name(path: Path) -> str:
        shortest = path.relative_to(ws.root) if path.is_relative_to(ws.root) else path
        return shortest.as_posix().replace("${", r"\${")  # DVC would take it for a variable

    def stage(
        title: str, params: list[str], deps: list[Path], outs: list[Any], **more: Any
    ) -> dict[str, Any]:
        fields = {
            "cmd": f"reeltune stage {title}",
            "deps": [f"remote://{REMOTE}/{title}", *map(name, deps)],
            "params": params,
            "outs": [name(out) if isinstance(out, Path) else out for out in outs],
        }
        return {title: {key: value for key, value in (fields | more).items() if value}}

    encoded = [ws.model_lock, ws.manifest, ws.latents]
    earlier = ws.settings.train.init_from
    starting_point = [local_path(earlier, ws.root)] if earlier else []
    return {
        **stage("ingest", _data_keys(IngestSettings), [ws.dataset], [ws.clips]),
        # The lock persists so that a hub model keeps its revision until the user asks for another.
        **stage(
            "bucket",
            ["model", *_data_keys(BucketSettings)],
            [ws.clips],
            [ws.samples, ws.set_aside, ws.report, {name(ws.model_lock): {**IN_GIT, "persist": True}}],
        ),
        **stage(
            "latents",
            ["latents", "data.max_set_aside"],
            [ws.model_lock, ws.samples, ws.set_aside],
            [ws.manifest, ws.latents, ws.undecodable],
        ),
        **stage(
            "embeddings",
            ["decode.prompts", "decode.negative_prompt"],
            [ws.model_lock, ws.manifest],
            [ws.captions, ws.prompts],
        ),
        **stage(
            "train",
            ["seed", "data.fps", "train", "validate"],
            [*encoded, ws.captions, *starting_point],
            [ws.trained_model, ws.history],
        ),
        **stage(
            "validate",
            ["data.fps", "validate"],
            [*encoded, ws.captions, ws.trained_model, ws.history],
            [ws.validation],
            metrics=[{name(ws.metrics): dict(IN_GIT)}],
        ),
        **stage(
            "decode",
            ["data.fps", "latents", "decode"],
            [*encoded, ws.samples, ws.prompts, ws.trained_model],
            [ws.videos],
        ),
        # Without outputs DVC never restores it from the run cache, so MLflow always hears of a change.
        **stage(
            "publish",
            ["publish"],
            [ws.manifest, ws.trained_model, ws.history, ws.metrics, ws.validation, ws.videos],
            [],
        ),
    }


def plots(ws: Workspace) -> list[Any]:
    folder = ws.validation.relative_to(ws.root).as_posix()
    charts = {
        "Training loss": ("train_curve", "step", "train_loss"),
        "Validation loss": ("val_curve", "step", "val_loss"),
        "Validation loss by noise level": ("levels", "level", "loss"),
        # Empty, and so not drawn, for a model that has no pyramid.
        "Validation loss by stage and position": ("positions", "position", ["stage_0", "stage_1", "stage_2"]),
    }
    return [{title: {"x": x, "y": {f"{folder}/{file}.json": y}}} for title, (file, x, y) in charts.items()]


def write_graph(ws: Workspace) -> None:
    """Bring reeltune's stages and plots up to date. Whatever the user added stays."""
    path = ws.root / "dvc.yaml"
    document = (load_yaml(path, keep_comments=True) if path.exists() else None) or {}
    present = document.setdefault("stages", {})
    changed = {title: stage for title, stage in stages(ws).items() if present.get(title) != stage}
    titles = {title for plot in document.get("plots", []) if isinstance(plot, dict) for title in plot}
    added = [plot for plot in plots(ws) if not titles & plot.keys()]
    if changed or added:
        present.update(changed)
        document["plots"] = [*document.get("plots", []), *added]
        save_yaml(path, document)
