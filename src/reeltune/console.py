"""Log lines and progress, on standard error so that standard output can hold results."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console

T = TypeVar("T")

SECONDS_BETWEEN_PROGRESS_LINES = 15

log = logging.getLogger("reeltune")
terminal = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            terminal.print(f"{record.levelname.capitalize()}: {message}", style="yellow")
        else:
            terminal.print(message)


def show_log() -> None:
    """Send reeltune's log to the terminal."""
    log.setLevel(logging.INFO)
    log.propagate = False
    if not any(isinstance(handler, _TerminalHandler) for handler in log.handlers):
        log.addHandler(_TerminalHandler())


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="")`: a bar with time remaining on a terminal, and log lines elsewhere."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    note_column = TextColumn("{task.fields[note]}", markup=False)
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note_column)
    bar = Progress(*columns, console=terminal, transient=True, refresh_per_second=2)
    task = bar.add_task(title, total=total, completed=done, note="")
    started = last_line = time.monotonic()
    count = done

    def advance(note: str = "") -> None:
        nonlocal count, last_line
        count += 1
        now = time.monotonic()
        if terminal.is_terminal:
            bar.update(task, completed=count, note=note)
        elif now - last_line >= SECONDS_BETWEEN_PROGRESS_LINES:
            last_line = now
            left = timedelta(seconds=round((now - started) / (count - done) * (total - count)))
            log.info("%s: %d/%d, %s left%s", title, count, total, left, note and f", {note}")

    if terminal.is_terminal:
        with bar:
            yield advance
    else:
        yield advance


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """`items`, with progress shown."""
    with progress(title, total) as advance:
        for item in items:
            yield item
            advance()
