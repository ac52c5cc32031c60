"""`reeltune inspect`, report included, on 1,000 and 10,000 small clips that all differ."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.footage import remux, write_footage
from benchmarks.harness import Figure


def inspect(data: Path, clips: int) -> tuple[float, float]:
    """Seconds, and peak megabytes with its decoding processes."""
    started, peak = time.perf_counter(), 0
    with (data.parent / "output.txt").open("w+") as output:
        command = [sys.executable, "-m", "reeltune", "inspect", data]
        process = psutil.Popen(command, cwd=data.parent, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        output.seek(0)
        assert f"from {clips:,} clips; 0 set aside" in output.read()
    return seconds, peak / 1e6


def measure(scratch: Path) -> list[Figure]:
    clip = write_footage(scratch / "clip.mp4", 48, 120, 160)
    (data := scratch / "clips").mkdir()

    def grow(start: int, stop: int) -> tuple[float, float]:
        for number in range(start, stop):
            remux(clip, data / f"{number}.mp4").with_suffix(".txt").write_text(f"a pan, take {number}")
        return inspect(data, stop)

    (few_s, few_mb), (many_s, many_mb) = grow(0, 1000), grow(1000, 10_000)
    return [
        Figure("inspect, 1,000 clips", few_s, "s", at_most=15),
        Figure(
            "inspect, 10,000 clips: time", many_s / few_s, "× 1,000 clips", at_most=12, details={"s": many_s}
        ),
        Figure(
            "inspect, 10,000 clips: memory",
            many_mb / few_mb,
            "× 1,000 clips",
            at_most=1.5,
            details={"mb_1000": few_mb, "mb_10000": many_mb},
        ),
    ]
