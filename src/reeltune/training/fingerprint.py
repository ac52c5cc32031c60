"""What makes two trainings the same one."""

from collections.abc import Iterable
from typing import Any

from reeltune.config.settings import Settings
from reeltune.data.records import Example
from reeltune.digests import Memo, digest
from reeltune.errors import UserError
from reeltune.models.pin import PinnedModel
from reeltune.models.sources import local_path
from reeltune.stamps import stamp
from reeltune.training.model_folder import full_file
from reeltune.training.scores import validation_examples
from reeltune.workspace.layout import Workspace


def data_digest(examples: Iterable[Example]) -> str:
    return digest([example.model_dump(exclude_defaults=True) for example in examples])


def initial_digest(ws: Workspace) -> str | None:
    """The content of `train.init_from`, whatever it is called."""
    if not (location := ws.settings.train.init_from):
        return None
    path = local_path(location, ws.home)
    if not path.exists():
        raise UserError(f"train.init_from: {path} does not exist. Give a model folder or a LoRA file.")
    files = [path] if path.is_file() else [*path.glob("*.safetensors"), *path.glob(full_file("*"))]
    with Memo(ws.memo) as memo:
        return digest([memo.sha256(file) for file in sorted(files)])


def decisive_recipe(settings: Settings, initial: str | None) -> dict[str, Any]:
    """The training settings that change the weights, with `init_from` by its content."""
    return settings.train.decisive() | ({"init_from": initial} if initial else {})


def fingerprint(
    settings: Settings, model: PinnedModel, examples: Iterable[Example], *, initial: str | None = None
) -> str:
    """The training data, the base model and the settings that change the weights."""
    return digest(lineage(settings, model, examples, initial=initial), settings.train.steps)


def lineage(
    settings: Settings, model: PinnedModel, examples: Iterable[Example], *, initial: str | None = None
) -> str:
    """What trainings that differ only in `train.steps` have in common."""
    rows = list(examples)
    recipe = decisive_recipe(settings, initial)
    recipe.pop("steps", None)
    if settings.train.watches_validation:
        scored = data_digest(validation_examples(rows, settings.validation))
        recipe["validation"] = (scored, settings.validation.decisive(), settings.train.validate_every)
    trained_on = data_digest(row for row in rows if row.split == "train")
    code = (stamp("train"), stamp("embeddings"))
    return digest(code, model.digest, trained_on, settings.seed, float(settings.data.fps), recipe)
