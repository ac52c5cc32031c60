"""How the dataset is read and cut into samples."""

from reeltune.config.section import Section, Shape, setting


class IngestSettings(Section):
    """The `data` settings that the ingest stage reads."""

    default_caption: str | None = setting(None, "For clips without a caption. null: set them aside.")


class BucketSettings(Section):
    """The `data` settings that the bucket stage reads."""

    fps: float = setting(8, "Clips are resampled to this rate, never sped up.", gt=0, le=240)
    buckets: list[Shape] = setting([], "Sample sizes, each [frames, height, width].")
    val_fraction: float = setting(0.1, "Share of the clips kept for validation.", ge=0, lt=1)
    split_seed: int = setting(0, "Decides which clips are kept for validation.")


class SourceSettings(Section):
    """The `data` settings that only `sync` reads."""

    source: str | None = setting(None, "The dataset folder. It is only ever read.")


class DataSettings(IngestSettings, BucketSettings, SourceSettings):
    pass
