"""Failures that are shown as a message, not as a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can mend. The message names the file or key, the cause and the remedy."""


class StageFailed(Exception):
    """A stage's process ended badly for another reason, which it has already printed."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the closest choice, with a leading space; empty if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
