"""Training or validation, decided by a file's content so that no copy or window of it is on both sides."""

from collections.abc import Collection, Mapping

from reeltune.config.data import BucketSettings
from reeltune.data.layouts.folder import is_within
from reeltune.digests import derive_seed
from reeltune.errors import UserError

USUAL_FOLDERS = ("val", "valid", "validation")


def held_out(sources: Mapping[str, str], settings: BucketSettings) -> Collection[str]:
    """The hashes to validate on, from the hash of each usable clip by its path."""
    folders = [settings.val_folder] if settings.val_folder else USUAL_FOLDERS
    if chosen := {sha for path, sha in sources.items() if any(is_within(path, folder) for folder in folders)}:
        return chosen
    if settings.val_folder and sources:
        raise UserError(
            f"data.val_folder: the dataset has no usable clip in {settings.val_folder}. "
            "Give a folder inside the dataset, relative to it."
        )
    draws = {sha: derive_seed("split", settings.split_seed, sha) / 16**15 for sha in sources.values()}
    chosen = {sha for sha, draw in draws.items() if draw < settings.val_fraction}
    if chosen and len(chosen) == len(draws):  # by chance, in a small dataset
        chosen.remove(max(draws, key=draws.__getitem__))
    return chosen
