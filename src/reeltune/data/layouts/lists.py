"""Lists of paths and of captions, paired by line."""

import posixpath
from collections.abc import Mapping
from pathlib import Path

from reeltune.data.layouts.tables import Row
from reeltune.data.layouts.text import read_text
from reeltune.data.limits import MAX_ROWS, MAX_TABLE_BYTES, Unreadable

CLIP_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
CONTROL_LISTS = ("poses.txt", "pose.txt")


def read_lists(captions: Path, siblings: Mapping[str, Path]) -> list[Row]:
    """`siblings` are the files beside `captions`, by lower-case name."""
    clips, *pictures = (siblings[name] for name in CLIP_LISTS if name in siblings)
    controls = [siblings[name] for name in CONTROL_LISTS if name in siblings]
    paths = _lines(clips)
    while paths and not paths[-1]:
        paths.pop()
    # Beside a list of videos, a list of images gives their reference images.
    columns = [
        _aligned(files[0], paths, clips.name) if files else [""] * len(paths)
        for files in ([captions], controls, [path for path in pictures if "image" in path.name.lower()])
    ]
    return [
        Row(
            path,
            [caption] if caption else [],
            control,
            image,
            reason=None if path else "its line names no file",
        )
        for path, caption, control, image in zip(paths, *columns, strict=True)
        if path or caption
    ]


def is_caption_list(path: str) -> bool:
    return posixpath.basename(path).lower() in CAPTION_LISTS


def _lines(path: Path) -> list[str]:
    text = read_text(path, MAX_TABLE_BYTES).removesuffix("\n")
    if text.count("\n") >= MAX_ROWS:
        raise Unreadable(f"it has more lines than the limit of {MAX_ROWS:,}; split the dataset")
    return [line.strip() for line in text.split("\n")]


def _aligned(file: Path, paths: list[str], paths_name: str) -> list[str]:
    """The file's lines, one for each of `paths`. Refused if a blank line could have shifted them."""
    lines = _lines(file)
    while len(lines) > len(paths) and not lines[-1]:
        lines.pop()
    remedy = "line N of each must describe the same clip, blank lines included"
    if len(lines) != len(paths):
        raise Unreadable(f"{file.name} has {len(lines)} lines and {paths_name} has {len(paths)}; {remedy}")
    pairs = list(enumerate(zip(paths, lines, strict=True), 1))
    no_path = next((number for number, (path, line) in pairs if line and not path), None)
    no_line = next((number for number, (path, line) in pairs if path and not line), None)
    if no_path and no_line:
        raise Unreadable(
            f"line {no_path} of {paths_name} and line {no_line} of {file.name} are blank; {remedy}"
        )
    return lines
