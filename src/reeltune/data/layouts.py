"""Finding a dataset's files and captions."""

import os
from collections.abc import Iterator
from pathlib import Path

VIDEO_SUFFIXES = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm"}
LEFTOVER_FOLDERS = {"cache", "_latent_cache", "_t_e_cache", "__MACOSX"}


def dataset_files(root: Path) -> Iterator[str]:
    """Relative paths in a fixed order, without hidden files and what other tools leave behind."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(s for s in subfolders if s[0] != "." and s not in LEFTOVER_FOLDERS)
        relative = Path(folder).relative_to(root)
        yield from ((relative / name).as_posix() for name in sorted(names) if name[0] != ".")


def is_media(path: str) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def sidecar_caption(clip: Path) -> str | None:
    for suffix in (".txt", ".caption"):
        if (sidecar := clip.with_suffix(suffix)).is_file():
            return sidecar.read_text(encoding="utf-8-sig").strip() or None
    return None
