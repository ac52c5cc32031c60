"""The dataset report: one HTML file that needs nothing else, the same for the same data."""

import base64
import heapq
import io
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

import jinja2
from PIL import Image

from reeltune.data.findings import Findings, crop_loss
from reeltune.data.frames import read_views
from reeltune.data.plan import Fate
from reeltune.data.records import View
from reeltune.data.workers import isolated
from reeltune.digests import Memo, digest
from reeltune.files import replacing
from reeltune.stamps import stamp

MOST_THUMBNAILS = 240
MOST_ROWS = 5000  # of usable clips; those set aside are all listed
THUMBNAIL_SIDE = 192


def write_report(path: Path, findings: Findings, root: Path, memo: Memo) -> None:
    # Chosen by content, so that a new clip displaces one at most.
    pictured = heapq.nsmallest(MOST_THUMBNAILS, findings.usable, key=lambda fate: fate.samples[0].source)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.generate(
        findings=findings,
        gallery=sorted(_thumbnails(pictured, root, memo), key=lambda pair: pair[0].path),
        rows=findings.usable[:MOST_ROWS],
        crop_loss=crop_loss,
    )
    with replacing(path) as partial_file, partial_file.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(page)


def _thumbnails(fates: Iterable[Fate], root: Path, memo: Memo) -> list[tuple[Fate, str]]:
    """Each clip's first frame as it is cropped, in base64. A clip that gives none is left out."""

    def key(view: View) -> str:
        return digest("thumbnail", stamp("bucket"), view.identity())

    views = [(fate, _first_frame(view)) for fate in fates if (view := fate.samples[0].video)]
    new = {key(view): view for _, view in views if memo.get(key(view)) is None}
    for view, jpeg in isolated(partial(_thumbnail, root), new.values()):
        if isinstance(jpeg, str):
            memo.put(key(view), jpeg)
    return [(fate, jpeg) for fate, view in views if (jpeg := memo.get(key(view)))]


def _first_frame(view: View) -> View:
    media = view.media.model_copy(update={"plain": False})  # one reader, for the same bytes everywhere
    return view.model_copy(update={"shape": (1, *view.shape[1:]), "media": media})


def _thumbnail(root: Path, view: View) -> Iterator[str]:
    image, jpeg = Image.fromarray(next(read_views(root, [view]))[0]), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(jpeg, "JPEG", quality=80)
    yield base64.b64encode(jpeg.getvalue()).decode()
