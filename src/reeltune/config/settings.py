"""The whole of `params.yaml`, and its validation."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from reeltune.config.data import DataSettings
from reeltune.config.decode import DecodeSettings
from reeltune.config.model import LatentSettings, ModelSettings
from reeltune.config.publish import PublishSettings
from reeltune.config.section import Section, setting
from reeltune.config.train import TrainSettings
from reeltune.config.validate import ValidateSettings
from reeltune.errors import UserError, did_you_mean

FORMAT = 1


class Settings(Section):
    format: int = setting(FORMAT, "The version of this file's format.")
    seed: int = setting(0, "Drives training only; the split, crops and validation have their own.", ge=0)
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    latents: LatentSettings = LatentSettings()
    train: TrainSettings = TrainSettings()
    validation: ValidateSettings = Field(ValidateSettings(), alias="validate")  # pydantic owns that name
    decode: DecodeSettings = DecodeSettings()
    publish: PublishSettings = PublishSettings()

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        return flatten(self.model_dump(mode="json", by_alias=True))


def _fields() -> Iterator[tuple[str, FieldInfo]]:
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, Section):
            for key, inner in type(field.default).model_fields.items():
                yield f"{field.alias or name}.{key}", inner
        else:
            yield name, field


FIELDS = dict(_fields())
SECTIONS = list(dict.fromkeys(key.split(".")[0] for key in FIELDS if "." in key))


def flatten(document: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in document.items():
        if name in SECTIONS and isinstance(value, Mapping | None):
            flat |= {f"{name}.{key}": inner for key, inner in (value or {}).items()}
        else:
            flat[str(name)] = value
    return flat


def parse(values: Mapping[str, Any], origin: str) -> Settings:
    """Settings from dotted keys. `origin` tells the user where a bad value came from."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key in SECTIONS:
            raise UserError(f"{origin}: {key} is a section. Set the keys inside it, as {key}.KEY.")
        if key not in FIELDS:
            hint = did_you_mean(key, [*FIELDS, *SECTIONS]) or " docs/configuration.md lists them all."
            raise UserError(f"{origin}: {key} is not a setting.{hint}")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise UserError("\n".join(f"{origin}: {_explain(e)}" for e in error.errors()[:5])) from None


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"][:2]))
    cause = error["msg"].removeprefix("Value error, ").rstrip(".")
    if key not in FIELDS:
        return f"{cause}."
    return f"{key} cannot be {error['input']!r}. {cause}.\n  {key}: {FIELDS[key].description}"
