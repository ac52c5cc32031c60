"""What is known about a family without loading it: plain data, free of torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from reeltune.config.model import Task
from reeltune.config.section import Section, Shape
from reeltune.errors import UserError, did_you_mean
from reeltune.tables import Record

if TYPE_CHECKING:
    from reeltune.models.pin import PinnedModel


class Geometry(Record):
    fps: float
    frame_step: int  # legal lengths are frame_step · k + 1
    size_multiple: int
    time_ratio: int  # pixel frames per latent frame, after the first
    space_ratio: int
    channels: int  # of a latent; cached moments have twice as many
    max_frames: int | None = None
    fixed_size: tuple[int, int] | None = None  # the only height and width that the model accepts

    def latent_size(self, shape: Shape) -> tuple[int, int, int]:
        frames, height, width = shape
        return (frames - 1) // self.time_ratio + 1, height // self.space_ratio, width // self.space_ratio

    def nearest_legal(self, shape: Shape) -> list[Shape]:
        """The legal shapes just below and above `shape`: only itself if it is legal."""
        frames, height, width = shape
        step, multiple = self.frame_step, self.size_multiple
        nearest: list[Shape] = []
        for up in (0, 1):
            length = (frames - 1 + up * (step - 1)) // step * step + 1
            h, w = (max((side + up * (multiple - 1)) // multiple, 1) * multiple for side in (height, width))
            nearest.append((min(length, self.max_frames or length), *(self.fixed_size or (h, w))))
        return list(dict.fromkeys(nearest))

    def check(self, shape: Shape, key: str) -> None:
        if (nearest := self.nearest_legal(shape)) != [tuple(shape)]:
            raise UserError(
                f"{key}: {list(shape)} (frames × height × width) does not suit this model, which takes "
                f"{self.frame_step}k+1 frames and sides that are multiples of {self.size_multiple}. "
                f"Use {' or '.join(str(list(legal)) for legal in nearest)}."
            )


@dataclass(frozen=True)
class Preset:
    hub_id: str | None
    geometry: Geometry
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings by dotted key
    components: Mapping[str, str] = field(default_factory=dict)  # parts from other repositories
    options: Mapping[str, Any] = field(default_factory=dict)  # those that say which checkpoint it is


@dataclass(frozen=True)
class Listing:
    """The files of a model folder or repository."""

    files: list[str]
    read_json: Callable[[str], dict[str, Any]]

    @property
    def pipeline(self) -> str | None:
        has_index = "model_index.json" in self.files
        return self.read_json("model_index.json").get("_class_name") if has_index else None


@dataclass(frozen=True)
class Usage:
    """How diffusers alone runs a trained model. The model card's snippet is written from it."""

    pipeline: str  # the class's name
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of its call, beyond prompt, size and image
    float32: tuple[str, ...] = ()  # components that must not run in half precision
    dtype: str = "bfloat16"  # of the others
    slots: Mapping[str, str] = field(default_factory=dict)  # a network's component, where the names differ
    config: Mapping[str, Any] = field(default_factory=dict)  # further arguments of `from_pretrained`


TASK_INPUTS: Mapping[Task, Mapping[str, bool]] = {
    "t2v": {},
    "i2v": {"image": True},
    "pose": {"control": True, "image": True},
    "trajectory": {"control": True, "image": False},
}


def check_task(task: Task, possible: Sequence[Task], checkpoint: str) -> None:
    if task not in possible:
        raise UserError(
            f"model.task: {task} does not suit {checkpoint} checkpoint. "
            f"Use {' or '.join(possible)}, or set model.name to one that was made for {task}."
        )


def check_fit(component: str, gives: int | None, takes: int) -> None:
    """That an encoder's output is as wide as the transformer's input."""
    if gives not in (None, takes):
        raise UserError(
            f"The {component} gives {gives} channels, but the transformer takes {takes}. "
            "Check that model.name and model.components are parts of one model."
        )


class FamilySpec(ABC):
    name: str
    implementation: str  # "module:class" of its Family, imported only when tensors are needed
    pipelines: tuple[str, ...]  # the `_class_name`s in model_index.json that it answers to
    tasks: tuple[Task, ...] = ("t2v",)
    presets: Mapping[str, Preset]
    defaults: Mapping[str, Any]  # settings by dotted key, for any model of the family

    components: tuple[str, ...] = ("transformer", "vae", "text_encoder", "tokenizer", "scheduler")
    optional_components: tuple[str, ...] = ()
    options: type[Section] = Section  # validates `model.options`

    # The components and options that go into cache keys.
    video_encoders: tuple[str, ...] = ("vae",)
    video_options: tuple[str, ...] = ()
    text_encoders: tuple[str, ...] = ("text_encoder", "tokenizer")
    text_options: tuple[str, ...] = ()

    @abstractmethod
    def geometry(self, listing: Listing) -> Geometry:
        """Read the geometry of a model that is no preset from its configs."""

    def recognises(self, listing: Listing) -> bool:
        return listing.pipeline in self.pipelines

    def defaults_for(self, listing: Listing) -> Mapping[str, Any]:
        """Default settings that depend on the checkpoint, such as its task."""
        return {}

    def subfolder(self, component: str, options: Any) -> str:
        return component

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:  # noqa: B027
        """Raise UserError if the components, whose configs `config(name)` gives, cannot do the task."""

    def inputs(self, task: Task) -> Mapping[str, bool]:
        """What `generate` takes beside a prompt, by the fields of `Request`, and whether each is required."""
        return TASK_INPUTS[task]

    def usage(self, model: "PinnedModel", fps: float) -> Usage | None:
        """None where no stock pipeline runs the model."""
        return None

    def comfyui_layer(self, layer: str) -> str | None:
        """ComfyUI's name for a layer of the transformer; None where renaming is not enough."""
        return None

    def parse_options(self, values: Mapping[str, Any]) -> Section:
        known = self.options.model_fields
        for key in values.keys() - known.keys():
            hint = did_you_mean(key, known) or f" It has: {', '.join(known) or 'none'}."
            raise UserError(f"model.options: {self.name} has no option {key}.{hint}")
        try:
            return self.options.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(["model.options", *map(str, first["loc"])])
            raise UserError(f"{key} cannot be {first['input']!r}. {first['msg']}.") from None
