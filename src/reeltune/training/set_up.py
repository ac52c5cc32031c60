"""From a workspace's settings to a trainer before its first step."""

from collections.abc import Sequence

from reeltune.data.records import Example
from reeltune.families.base import Family
from reeltune.models.sources import local_path
from reeltune.training.feed import Feed
from reeltune.training.initial import load_initial
from reeltune.training.loader import Loader
from reeltune.training.parallel import Parallel
from reeltune.training.precision import compute_dtype
from reeltune.training.trainable import trainable_objective
from reeltune.training.trainer import Trainer
from reeltune.workspace.layout import Workspace


def set_up(
    ws: Workspace, family: Family, parallel: Parallel, examples: Sequence[Example], loader: Loader
) -> tuple[Trainer, Feed]:
    recipe, seed = ws.settings.train, ws.settings.seed
    dtype = compute_dtype(recipe.precision, parallel.device)
    objective = trainable_objective(family, recipe, dtype, seed)
    if recipe.init_from:
        load_initial(objective, local_path(recipe.init_from, ws.home), ws.model.spec)
    feed = Feed(examples, loader, objective, recipe, seed, parallel.place, parallel.device)
    return Trainer(objective, recipe, seed, parallel, dtype, feed.largest()), feed
