"""Failures that are shown as a message, not as a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

FULL_DISK = ("No space left on device", "Disk quota exceeded", "database or disk is full")


class UserError(Exception):
    """Something the user can mend. The message names the file or key, the cause and the remedy."""


class Unreachable(UserError):
    """A server did not answer. Trying again later may work."""


class StageFailed(Exception):
    """A stage's process ended badly for another reason, which it has already printed."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the closest choice, with a leading space; empty if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@contextmanager
def explained_storage_errors(folder: Path) -> Iterator[None]:
    """Turn a full or unwritable disk into a UserError. `folder` is named if the error has no path."""
    try:
        yield
    except PermissionError as error:
        raise UserError(
            f"{error.filename or folder}: permission denied. Check its owner and mode."
        ) from error
    except Exception as error:
        # safetensors and SQLite raise errors of their own, so those are known by their wording.
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if not is_full and not any(words in str(error) for words in FULL_DISK):
            raise
        raise UserError(
            f"The disk is full: could not write to {getattr(error, 'filename', None) or folder}. "
            "Free some space (`reeltune gc` shows what can go) and run again; finished work is kept."
        ) from error
