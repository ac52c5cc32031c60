"""The rows of the tables that the data stages write."""

from typing import Any, Literal

from reeltune.config.section import Shape
from reeltune.tables import Record

Split = Literal["train", "val"]


class Media(Record):
    """A file as it is shown: upright, with square pixels."""

    path: str  # relative to the dataset, with forward slashes
    sha256: str
    width: float
    height: float
    times: list[float]  # of each frame, in seconds after the first
    duration: float


class Clip(Record):
    path: str
    captions: list[str] = []
    media: Media | None = None
    control: Media | None = None
    image: Media | None = None
    reason: str | None = None  # why it is set aside


class View(Record):
    """The frames and the region of a file that make one sample."""

    path: str
    sha256: str
    frames: list[int]  # positions in presentation order
    crop: tuple[float, float, float, float]  # left, top, width and height, as shares of the picture


class Sample(Record):
    video: View
    control: View | None = None
    image: View | None = None
    bucket: Shape
    start: float
    captions: list[str]
    split: Split
    repeats: int = 1

    def identity(self) -> dict[str, Any]:
        """What decides this sample's pixels: never a path, a caption or a place in a table."""
        views = {"video": self.video, "control": self.control, "image": self.image}
        return {k: v.model_dump(exclude={"path"}) for k, v in views.items() if v} | {"bucket": self.bucket}


class Example(Record):
    """A sample as training sees it: a row of the path-free manifest."""

    key: str  # of its latent entry
    source: str  # the hash of the file it was cut from
    bucket: Shape
    captions: list[str]
    split: Split
    repeats: int = 1


class SetAside(Record):
    path: str
    reason: str
