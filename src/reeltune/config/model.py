"""The base model and how its encoders run."""

from typing import Any, Literal

from reeltune.config.section import Section, setting

Task = Literal["t2v", "i2v", "pose", "trajectory"]


class ModelSettings(Section):
    name: str = setting("starter", "A preset, a hub id or a local diffusers folder.", min_length=1)
    task: Task = setting("t2v", "t2v, i2v, pose or trajectory.")
    revision: str | None = setting(None, "Hub branch, tag or commit. null: the latest, then pinned.")
    components: dict[str, str] = setting({}, "Parts taken from elsewhere, such as {vae: path or hub id}.")
    options: dict[str, Any] = setting({}, "Settings that only this model's family has.")


class LatentSettings(Section):
    tiling: Literal["auto", "on", "off"] = setting("auto", "VAE tiling; auto tiles frames above 720×1280.")
