"""A dataset folder as a table of clips."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from reeltune.config.data import IngestSettings
from reeltune.console import track
from reeltune.data.layouts import dataset_files, is_media, sidecar_caption
from reeltune.data.probe import Unreadable, probe
from reeltune.data.records import Clip, Media
from reeltune.digests import Memo, digest
from reeltune.stamps import stamp


def ingest(root: Path, settings: IngestSettings, memo: Memo) -> Iterator[Clip]:
    paths = [path for path in dataset_files(root) if is_media(path) and not path.startswith("control/")]
    for path in track(paths, "Reading clips", len(paths)):
        caption = sidecar_caption(root / path) or settings.default_caption
        if not caption:
            yield Clip(path=path, reason="it has no caption; add a .txt file or set data.default_caption")
            continue
        sha256 = memo.sha256(root / path)
        try:
            facts = memo.recall(digest("probe", stamp("ingest"), sha256), partial(probe, root / path))
        except Unreadable as error:
            yield Clip(path=path, captions=[caption], reason=str(error))
        else:
            paired = {"control": f"control/{Path(path).name}", "image": f"reference/{Path(path).stem}.png"}
            found = {
                role: Media(path=name, sha256=memo.sha256(root / name), **probe(root / name))
                for role, name in paired.items()
                if (root / name).exists()
            }
            yield Clip(path=path, captions=[caption], media=Media(path=path, sha256=sha256, **facts), **found)
