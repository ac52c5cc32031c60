"""How the dataset is read and cut into samples."""

from typing import Annotated, Literal

from pydantic import Field

from reeltune.config.section import Section, Shape, setting

MAX_REPEATS = 10_000

Role = Literal["path", "caption", "control", "image", "repeats"]


class IngestSettings(Section):
    """The `data` settings that the ingest stage reads."""

    layout: str = setting("auto", "auto, sidecars, or the one table or caption list to read.", min_length=1)
    columns: dict[Role, str] = setting(
        {}, "A table's own column names, such as {path: Clip, caption: Notes}."
    )
    caption_lines: Literal["joined", "alternatives"] = setting(
        "joined", "A caption file's lines: joined as one caption, or alternatives."
    )
    default_caption: str | None = setting(None, "For clips without a caption. null: set them aside.")
    id_token: str | None = setting(None, "A trigger word, put before each caption that lacks it.")
    repeats: dict[str, Annotated[int, Field(ge=1, le=MAX_REPEATS)]] = setting(
        {}, "Uses per epoch by folder or file, such as {rare: 5}."
    )


class BucketSettings(Section):
    """The `data` settings that the bucket stage reads."""

    fps: float = setting(8, "Clips are resampled to this rate, never sped up to fit.", gt=0, le=240)
    resample: Literal["time", "stride"] = setting(
        "time", "time keeps the true speed; stride takes every nth frame, at the nearest speed."
    )
    buckets: list[Shape] = setting([], "Sample sizes, each [frames, height, width].")
    pixel_budget: int | None = setting(
        None, "Pixels per frame for automatic sizes; buckets then gives only the lengths.", gt=0, le=2**26
    )
    resize: Literal["center_crop", "random_crop", "stretch"] = setting(
        "center_crop", "center_crop, random_crop or stretch."
    )
    crop_seed: int = setting(0, "Decides the random crops.")
    windows: Literal["first", "all"] = setting("first", "Of a long clip: the first window, or all in a row.")
    reader: Literal["auto", "pyav"] = setting("auto", "auto uses decord where it is exact; pyav never does.")
    val_fraction: float = setting(0.1, "Share of the clips kept for validation.", ge=0, lt=1)
    val_folder: str | None = setting(
        None, "The dataset's folder of validation clips. null: val or validation, if there is one."
    )
    split_seed: int = setting(0, "Decides which clips are kept for validation.")
    max_set_aside: float = setting(
        0.5, "A run stops if a larger share of the clips is set aside.", ge=0, le=1
    )


class SourceSettings(Section):
    """The `data` settings that only `sync` reads."""

    source: str | None = setting(None, "The dataset: a folder or s3://bucket/prefix. It is only ever read.")


class DataSettings(IngestSettings, BucketSettings, SourceSettings):
    pass
