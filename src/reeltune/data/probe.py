"""A video's true timing and geometry, from its packets and its first frame."""

from pathlib import Path
from typing import Any

import av


class Unreadable(Exception):
    """A file that cannot give frames. The message is the reason shown to the user."""


def probe(path: Path) -> dict[str, Any]:
    try:
        with av.open(path) as container:
            if not container.streams.video:
                raise Unreadable("it has no video stream")
            stream = container.streams.video[0]
            first, stamps = None, []
            for packet in container.demux(stream):
                if first is None:
                    first = next(iter(packet.decode()), None)
                if packet.pts is not None and not packet.is_discard:
                    stamps.append(packet.pts)
            if first is None or not stamps or stream.time_base is None:
                raise Unreadable("it has no frames")
            origin = min(stamps)
            times = [round(float((stamp - origin) * stream.time_base), 6) for stamp in sorted(stamps)]
            width, height = first.width * float(stream.sample_aspect_ratio or 1), float(first.height)
    except av.FFmpegError as error:
        raise Unreadable(f"it cannot be decoded: {error.strerror}") from error
    if first.rotation % 180:
        width, height = height, width
    last_interval = times[-1] - times[-2] if len(times) > 1 else 0
    return {"width": width, "height": height, "times": times, "duration": times[-1] + last_interval}
