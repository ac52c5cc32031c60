"""A file's true timing and geometry, from its timestamps and never from its header's count or mean rate."""

import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from reeltune.data.colour import HLG, PQ
from reeltune.data.layouts import PICTURE_SUFFIXES, suffix
from reeltune.data.layouts.folder import frames_in
from reeltune.data.limits import MAX_FRAMES, Unreadable, check_picture
from reeltune.data.pictures import timed_pictures
from reeltune.data.video import Orientation, decoded, is_untagged_hd, open_video, stamp
from reeltune.data.workers import heartbeat

Facts = dict[str, Any]  # the fields of `Media`, but for its path and hash

DECODED_WHOLE_BELOW = 20e6  # pixels in a clip; damage in larger ones shows when their frames are read
PICTURE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")
DECORD_MATRICES = (1, 2, 5, 6)  # BT.709, unspecified and the two names of BT.601


def probe(path: Path) -> Facts:
    if path.is_dir():
        names = frames_in(path)
        return _probe_picture(path / names[0]) | {"kind": "folder", "frames": len(names)}
    start = _recognisable_start(path)
    is_picture = start.startswith(PICTURE_STARTS) or start[8:12] == b"WEBP"
    if is_picture or (suffix(path.name) in PICTURE_SUFFIXES and start[4:11] not in (b"ftypiso", b"ftypmp4")):
        return _probe_picture(path)
    try:
        return _probe_video(path)
    except Unreadable as error:
        if isinstance(error.__cause__, av.FFmpegError) and _lacks_index(path):
            raise Unreadable(
                "it has no index (moov atom), so its recording or download never finished; get it again"
            ) from None
        raise


def _recognisable_start(path: Path) -> bytes:
    """The first bytes, unless they show one of the things that a failed download leaves."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        raise Unreadable(f"it cannot be opened: {error.strerror}") from None
    if not start:
        raise Unreadable("it is empty (0 bytes); copy or download it again")
    if start.startswith(b"version https://git-lfs"):
        raise Unreadable("it is a Git LFS pointer; run `git lfs pull`")
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<") and text[:15].isascii():
        raise Unreadable("it is a web page (HTML or XML), probably a failed download; download it again")
    if start.isascii() and b"\0" not in start and not start.startswith(b"YUV4MPEG"):
        raise Unreadable("it holds text, not pictures; download it again")
    return start


def _lacks_index(path: Path) -> bool:
    """Whether it is an MP4 or QuickTime file with no `moov` among its top-level boxes."""
    boxes, position, end = list[bytes](), 0, path.stat().st_size
    with path.open("rb") as file:
        while position + 8 <= end and len(boxes) < 1000:
            file.seek(position)
            header = file.read(16)
            boxes.append(header[4:8])
            size = int.from_bytes(header[:4])
            position += (int.from_bytes(header[8:]) if size == 1 else size) or end
    return boxes[:1] == [b"ftyp"] and b"moov" not in boxes


def _timing(starts: Sequence[float], last: float, tick: float, nominal: float) -> Facts:
    """`last` is the last frame's duration if known, and `tick` how finely the starts are stored."""
    if len(starts) == 1:
        return {}
    mean = (len(starts) - 1) / starts[-1]
    for rate, tolerance in ((nominal, min(tick, 0.2 / mean)), (mean, 0.2 / mean)):
        if rate and last < 2 / rate and all(abs(t - i / rate) <= tolerance for i, t in enumerate(starts)):
            return {"frames": len(starts), "rate": rate, "duration": len(starts) / rate, "traits": []}
    usual = statistics.median_low(later - earlier for earlier, later in itertools.pairwise(starts))
    duration = starts[-1] + max(last, usual)
    return {"frames": len(starts), "rate": round(1 / usual, 6), "duration": duration, "traits": ["variable"]}


def _probe_picture(path: Path) -> Facts:
    frames = [(start, duration, image.size) for start, duration, image in timed_pictures(path)]
    width, height = frames[0][2]
    timing = _timing([start for start, _, _ in frames], frames[-1][1], 0, 0)
    return {"kind": "picture", "width": width, "height": height, **timing}


@dataclass
class _Scan:
    """What a pass over a file's packets finds."""

    container: InputContainer
    stream: av.VideoStream
    stamps: list[int] = field(default_factory=list)
    last: tuple[int, int] | None = None  # the latest frame's stamp and duration
    end: float = 0  # of any stream, in seconds
    irregular: bool = False

    def packets(self) -> "Iterator[av.Packet[av.VideoStream]]":
        previous, ticks = None, 0
        packet: Any
        for packet in self.container.demux():
            heartbeat()
            if packet.pts is not None and packet.time_base:
                self.end = max(self.end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream.index != self.stream.index:
                continue
            if packet.size:
                # Transport streams get this mark wherever two sound segments were joined.
                if packet.is_corrupt and self.container.format.name != "mpegts":
                    raise Unreadable(
                        f"it is cut short or has lost data after {len(self.stamps)} frames; "
                        "copy or download it again"
                    )
                if None not in (previous, packet.dts) and (previous - packet.dts) * packet.time_base > 0.5:
                    raise Unreadable("its timestamps jump back, as in joined files; split or encode it again")
                previous, stored = packet.dts, stamp(packet, self.container)
                ticks = ticks + (packet.duration or 1) if stored is None else stored
                self._note(ticks, packet.duration or 0, packet.is_discard)
            yield packet

    def _note(self, ticks: int, duration: int, is_hidden: bool) -> None:
        self.irregular |= is_hidden
        if not is_hidden:
            self.stamps.append(ticks)
            self.last = max(self.last or (ticks, duration), (ticks, duration))
        if len(self.stamps) > MAX_FRAMES:
            raise Unreadable(f"it has more frames than the limit of {MAX_FRAMES:,}; cut it into parts")

    def check_complete(self, size: int) -> None:
        name, tick = self.container.format.name, float(self.stream.time_base or 0)
        if "mov" in name:
            entries = self.stream.index_entries
            cut = len(entries) > 0 and entries[-1].pos + entries[-1].size > size
        elif "matroska" in name:
            cut = self.end < (self.container.duration or 0) / av.time_base - 0.5
        else:
            cut = name == "avi" and self.end < self.stream.frames * tick - 0.5
        if cut:
            raise Unreadable(
                f"it is cut short: its header promises more than its {len(self.stamps)} frames; "
                "copy or download it again"
            )


def _scan(path: Path, container: InputContainer, stream: av.VideoStream) -> tuple[_Scan, av.VideoFrame]:
    check_picture(stream.width or 1, stream.height or 1)
    scan = _Scan(container, stream)
    packets = scan.packets()
    frames = decoded(packets)
    first = next(frames, None)
    if first is None:
        scan.check_complete(path.stat().st_size)
        raise Unreadable("it has no frame that can be decoded; encode it again")
    seconds = (container.duration or 0) / av.time_base
    is_small = seconds * float(stream.guessed_rate or 30) * first.width * first.height < DECODED_WHOLE_BELOW
    if is_small:
        deque(itertools.islice(frames, int(DECODED_WHOLE_BELOW / first.width / first.height)), 0)
    deque(packets, 0)
    scan.check_complete(path.stat().st_size)
    # A stream that was cut between keyframes starts with packets that give no frame.
    origin = min(scan.stamps) if first.pts is None or container.format.name == "avi" else first.pts
    shown = sorted({ticks for ticks in scan.stamps if ticks >= origin}) or [origin]
    scan.irregular |= len(shown) != len(scan.stamps)
    scan.stamps = [ticks - shown[0] for ticks in shown]
    return scan, first


def frame_starts(path: Path) -> list[float]:
    """When each of a video's frames starts, in seconds after the first."""
    with open_video(path) as (container, stream):
        return [ticks * float(stream.time_base or 0) for ticks in _scan(path, container, stream)[0].stamps]


def _probe_video(path: Path) -> Facts:
    with open_video(path) as (container, stream):
        scan, first = _scan(path, container, stream)
        tick, pixel_aspect = float(stream.time_base or 0), float(stream.sample_aspect_ratio or 1)
        last = scan.last[1] * tick if scan.last else 0
        timing = _timing([ticks * tick for ticks in scan.stamps], last, tick, float(stream.guessed_rate or 0))
        is_h264_in_mp4 = stream.codec_context.name == "h264" and "mov" in container.format.name
        is_alone = len(container.streams.video) == 1
    check_picture(first.width * pixel_aspect, first.height)
    orientation = Orientation.of(first)
    found = {
        "hdr": first.color_trc in (PQ, HLG),
        "interlaced": first.interlaced_frame,
        "untagged": is_untagged_hd(first),
    }
    traits = timing.pop("traits", []) + [trait for trait, present in found.items() if present]
    is_even = len({later - earlier for earlier, later in itertools.pairwise(scan.stamps)}) == 1
    has_usual_colour = first.format.name == "yuv420p" and first.colorspace in DECORD_MATRICES
    is_simple = (
        is_h264_in_mp4 and is_alone and is_even and not scan.irregular and orientation == Orientation()
    )
    width, height = (first.height, first.width) if orientation.transposed else (first.width, first.height)
    return timing | {
        "width": width,
        "height": height,
        "pixel_aspect": 1 / pixel_aspect if orientation.transposed else pixel_aspect,
        "plain": is_simple and has_usual_colour and not traits,
        "traits": traits,
    }
