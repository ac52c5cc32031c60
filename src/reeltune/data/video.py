"""Video through PyAV: frames with their times, upright and in true colour."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Interpolation, VideoReformatter

from reeltune.data.colour import HLG, PQ, over_white, tone_map
from reeltune.data.limits import MAX_PIXELS, Unreadable
from reeltune.data.pixels import Frames
from reeltune.data.workers import heartbeat

UNSPECIFIED, BT2020 = 2, 9  # FFmpeg's codes for matrices and primaries
# FFmpeg widens the kernel as it shrinks, so this antialiases. Without full chroma it darkens.
SCALER = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT
# Containers that hold their own frames. A playlist named clip.mp4 must not open other files or URLs.
CONTAINERS = "asf,avi,flv,gif,ivf,matroska,mov,mp3,mpeg,mpegts,mxf,nut,ogg,wav,yuv4mpegpipe"


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = {
        "format_whitelist": CONTAINERS,
        "protocol_whitelist": "file",
        "max_pixels": str(2 * MAX_PIXELS),
    }
    try:
        with av.open(path.absolute(), options=options, metadata_errors="replace") as container:
            streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
            if not streams:
                raise Unreadable(
                    "it has no video stream" + (", only audio" if container.streams.audio else "")
                )
            stream = max(streams, key=lambda s: bool(s.disposition & Disposition.default))
            if stream.codec_context is None:
                raise Unreadable("its codec is not one that FFmpeg decodes; encode it again as H.264")
            stream.thread_count = 1  # clips are read side by side, and threads hide damage
            yield container, stream
    except av.FFmpegError as error:
        raise Unreadable(f"it cannot be decoded: {error.strerror}") from error


def stamp(item: "av.Packet[Any] | av.VideoFrame", container: InputContainer) -> int | None:
    """AVI stores no presentation times, and those that FFmpeg makes up for B-frames are out of order."""
    return item.dts if item.pts is None or container.format.name == "avi" else item.pts


def decoded(packets: "Iterable[av.Packet[av.VideoStream]]") -> Iterator[av.VideoFrame]:
    """Errors before the first frame are a stream that was cut between keyframes. Later ones are damage."""
    count = 0
    for packet in packets:
        heartbeat()
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if not count:
                continue
            raise _damaged(count) from None
        for frame in frames:
            if frame.is_corrupt:
                raise _damaged(count)
            count += 1
            yield frame


def _damaged(frame: int) -> Unreadable:
    return Unreadable(f"it is damaged near frame {frame}; copy or download it again, or cut that part out")


def timed_frames(
    container: InputContainer, stream: av.VideoStream, rate: float
) -> Iterator[tuple[float, float, av.VideoFrame]]:
    """Each frame after its start and its duration, in seconds from the first frame."""
    tick, origin, start = float(stream.time_base or 0), None, -1 / rate
    for frame in decoded(container.demux(stream)):
        if (ticks := stamp(frame, container)) is None:
            start += 1 / rate
        else:
            origin = ticks * tick - (start + 1 / rate) if origin is None else origin
            start = ticks * tick - origin
        yield start, max(frame.duration * tick, 1 / rate), frame


@dataclass(frozen=True)
class Orientation:
    """The turns and mirrorings that a display matrix asks for."""

    transposed: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> Self:
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) goes to (ax + cy, bx + dy)
        transposed = abs(b) > abs(a)
        down, across = (b, c) if transposed else (d, a)
        return cls(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def apply(self, picture: Frames) -> Frames:
        return (picture.swapaxes(0, 1) if self.transposed else picture)[:: self.down, :: self.across]


def is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Players take these for BT.709, while FFmpeg takes everything untagged for BT.601."""
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return is_hd and frame.colorspace == UNSPECIFIED and frame.format.name.startswith(("yuv", "nv"))


class Scaler:
    """Turns a stream's frames to upright RGB of one size, in a single pass over the full-size pixels."""

    def __init__(self, first: av.VideoFrame, height: int, width: int) -> None:
        self.orientation = Orientation.of(first)
        self.size = (height, width) if self.orientation.transposed else (width, height)
        self.aspect = first.width / first.height
        self.reformatter = VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> Frames:
        if abs(frame.width / frame.height / self.aspect - 1) > 0.02:
            raise Unreadable("its picture changes shape partway; cut it there")
        if frame.color_trc in (PQ, HLG):
            deep = self._convert(frame, "rgb48le", "BT2020" if frame.colorspace == UNSPECIFIED else None)
            picture = tone_map(deep, frame.color_trc, frame.color_primaries in (BT2020, UNSPECIFIED))
        else:
            has_alpha = any(component.is_alpha for component in frame.format.components)
            matrix = "ITU709" if is_untagged_hd(frame) else None
            # FFmpeg scales to planar RGB with SIMD, and to packed RGB without. PyAV packs it afterwards.
            opaque = "rgb24" if (frame.width, frame.height) == self.size else "gbrp"
            values = self._convert(frame, "rgba" if has_alpha else opaque, matrix)
            picture = over_white(values) if has_alpha else values.astype(np.uint8, copy=False)
        return self.orientation.apply(picture)

    def _convert(self, frame: av.VideoFrame, layout: str, matrix: Any) -> Any:
        scaled = self.reformatter.reformat(frame, *self.size, layout, matrix, interpolation=SCALER, threads=1)
        return scaled.to_ndarray()
