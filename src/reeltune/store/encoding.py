"""Filling the store. While the VAE encodes a sample, the next are decoded and the last is written."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from reeltune.console import progress
from reeltune.data.frames import read_samples
from reeltune.data.limits import Unreadable
from reeltune.data.pixels import Pixels
from reeltune.data.ready import load_tensor
from reeltune.data.records import Ready, Sample
from reeltune.data.workers import isolated
from reeltune.errors import UserError
from reeltune.side_thread import side_thread
from reeltune.store.shelf import Shelf

if TYPE_CHECKING:
    from reeltune.families.base import Family, Tensors

T = TypeVar("T")
Windows = Mapping[str, Sample]  # of one clip, by key, in order of time


def encode_clips(
    root: Path, clips: Sequence[Windows], load: "Callable[[], Family]", shelf: Shelf, workers: int
) -> dict[str, str]:
    """Returns the reason for each key that failed. The family is loaded only once there is work for it."""
    family, failures = cache(load), dict[str, str]()
    with (
        _ahead(isolated(partial(_decode, root), clips, workers)) as results,
        side_thread("writer") as writer,
        progress("Encoding clips", sum(map(len, clips))) as advance,
    ):
        written: Future[None] | None = None
        for windows, result in results:
            try:
                if isinstance(result, Unreadable):
                    raise result
                key, content = result
                tensors = (
                    family().encode_video(content)
                    if isinstance(content, Pixels)
                    else _take(root, content, family())
                )
            except Unreadable as error:
                failures |= dict.fromkeys(windows, str(error))
                continue
            if written:
                written.result()
            # Copied here, on the thread whose stream computed them.
            written = writer.submit(
                _store, shelf, key, windows[key], {n: t.cpu() for n, t in tensors.items()}
            )
            advance()
        if written:
            written.result()
    return failures


def _decode(root: Path, windows: Windows) -> Iterator[tuple[str, Pixels | Ready]]:
    samples = list(windows.values())
    contents = [samples[0].ready] if samples[0].ready else read_samples(root, samples)
    return zip(windows, contents, strict=True)


def _take(root: Path, ready: Ready, family: "Family") -> "Tensors":
    image = load_tensor(root, ready.image_moments, 4) if ready.image_moments else None
    return family.ready_video(load_tensor(root, ready.moments, 4), image)


def _store(shelf: Shelf, key: str, sample: Sample, tensors: "Tensors") -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(
                f"{sample.clip}: the encoder gave values that are not finite, in {name}. "
                "Check the VAE's weights, or take this clip out. What is encoded so far is kept."
            )
    shelf.put(key, tensors)


@contextmanager
def _ahead(items: Generator[T, None, None]) -> Iterator[Iterator[T]]:
    """`items`, with a thread always fetching the next: the first at once, while torch is imported."""

    def in_turn(upcoming: Future[T | None]) -> Iterator[T]:
        while (item := upcoming.result()) is not None:
            upcoming = fetcher.submit(next, items, None)
            yield item

    with closing(items), ThreadPoolExecutor(1) as fetcher:
        yield in_turn(fetcher.submit(next, items, None))
