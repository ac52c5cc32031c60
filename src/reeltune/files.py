"""Writing files so that a reader sees either all of the new content or none of it."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at. It becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield partial
        if target.is_dir():
            remove(target)
        partial.replace(target)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 with Unix newlines. A file that already holds `text` is left untouched."""
    content = text.encode()
    if not path.is_file() or path.read_bytes() != content:
        with replacing(path) as partial:
            partial.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True) + "\n")


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def link_tree(source: Path, target: Path) -> None:
    """Make `target` a folder with the same files as `source`."""
    with replacing(target) as partial:
        shutil.copytree(source, partial, copy_function=link_or_copy)
