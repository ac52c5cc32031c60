"""The rows of the tables that the data stages write."""

import math
from typing import Any, Literal

from reeltune.config.section import Shape
from reeltune.tables import Record

Split = Literal["train", "val"]
Condition = Literal["control", "image", "tracks"]


class File(Record):
    path: str  # relative to the dataset, with forward slashes
    sha256: str


class Media(File):
    """A video, a picture or a folder of frames, upright."""

    kind: Literal["video", "picture", "folder"] = "video"  # a picture is read by Pillow, and may be animated
    width: int
    height: int
    pixel_aspect: float = 1
    frames: int = 1
    rate: float = 1  # frames a second; the usual rate if it varies
    duration: float = 1
    plain: bool = False  # whether decord reads it as PyAV does
    traits: list[Literal["variable", "hdr", "interlaced", "untagged"]] = []

    @property
    def aspect(self) -> float:
        return self.width * self.pixel_aspect / self.height

    def slack(self, step: float) -> float:
        """How early a frame may be taken: the nearest frame wins, but a held one keeps its time.

        It is under a half so that containers which round their timestamps break ties as others do.
        """
        return 0.45 * min(step, 1 / self.rate)

    def length(self, step: float) -> int:
        """How many frames it gives, `step` seconds apart."""
        return 1 if self.frames == 1 else math.ceil((self.duration - self.slack(step)) / step)


class Array(File):
    shape: list[int]


class Ready(Record):
    """Tensors that another tool encoded."""

    moments: Array
    image_moments: Array | None = None
    features: Array | None = None
    mask: Array | None = None


class Clip(Record):
    path: str
    captions: list[str] = []
    repeats: int = 1
    media: Media | None = None
    control: Media | None = None
    image: Media | None = None
    tracks: Array | None = None
    ready: Ready | None = None
    reason: str | None = None  # why it is set aside
    faults: dict[Condition, str] = {}  # these set it aside only if the task uses the condition
    listed: bool = True  # false for a file that the dataset's table leaves out


class View(Record):
    """The times and the region of a file that make one sample."""

    media: Media
    start: float  # seconds after the first frame
    step: float  # seconds between the sample's frames
    shape: Shape
    scaled: tuple[int, int]  # the height and width that the whole picture is resized to
    corner: tuple[int, int]  # the top and left of the crop within that

    @property
    def path(self) -> str:
        return self.media.path

    def cutoffs(self) -> list[float]:
        """Each frame of the sample is the last one that starts before its cutoff."""
        first = self.start + self.media.slack(self.step)
        return [first + index * self.step for index in range(self.shape[0])]

    def identity(self) -> dict[str, Any]:
        return self.model_dump(exclude={"media"}) | {"sha256": self.media.sha256}


class Sample(Record):
    clip: str
    source: str  # the hash of the file it is cut from
    bucket: Shape
    captions: list[str]
    split: Split = "train"
    repeats: int = 1
    video: View | None = None  # absent if the sample is ready
    control: View | None = None
    image: View | None = None
    tracks: Array | None = None
    ready: Ready | None = None

    @property
    def start(self) -> float:
        return self.video.start if self.video else 0

    def files(self) -> dict[str, File]:
        """What its latent entry is made from."""
        views = {"video": self.video, "control": self.control, "image": self.image}
        files: dict[str, File | None] = {role: view.media for role, view in views.items() if view}
        if self.ready:
            files |= {"moments": self.ready.moments, "image_moments": self.ready.image_moments}
        return {role: file for role, file in (files | {"tracks": self.tracks}).items() if file}

    def identity(self) -> dict[str, Any]:
        """What decides this sample's pixels: never a path, a caption or a place in a table."""
        views = {"video": self.video, "control": self.control, "image": self.image}
        hashes: dict[str, Any] = {role: file.sha256 for role, file in self.files().items()}
        return hashes | {role: view.identity() for role, view in views.items() if view}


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
    listed: bool = True
