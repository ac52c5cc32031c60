"""Text as editors and spreadsheets save it."""

import codecs
import re
from pathlib import Path

from reeltune.data.limits import Unreadable

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has accents here and there. Shift JIS, GBK or Cyrillic, misread, has them in runs.
MISREAD = re.compile(r"[^\x00-\x7f]{4}|(?:[^\x00-\x7f][@-~]?){8}")


def read_text(path: Path, limit: int) -> str:
    """The file's text, with every line ending as a newline."""
    try:
        if (size := path.stat().st_size) > limit:
            raise Unreadable(f"it has {size:,} bytes, above the limit of {limit:,}")
        text = _decode(path.read_bytes())
    except OSError as error:
        raise Unreadable(f"it cannot be opened: {error.strerror}") from None
    except UnicodeError:
        raise Unreadable("it is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8") from None
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _decode(content: bytes) -> str:
    for mark, encoding in MARKS.items():
        if content.startswith(mark):
            return content.decode(encoding)
    if content.count(0) > len(content) / 8:
        return content.decode("utf-16-be" if content[::2].count(0) > content[1::2].count(0) else "utf-16-le")
    try:
        return content.decode()
    except UnicodeDecodeError:
        if MISREAD.search(text := content.decode("cp1252")):
            raise
        return text
