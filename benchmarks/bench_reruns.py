"""What the commands cost when there is little or nothing to do, and how they grow with the dataset."""

import itertools
import json
import os
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from benchmarks.harness import Figure, alternate
from reeltune.data.balls import PROMPTS
from reeltune.environment import child_environment
from tests.support.checkpoints import save_tiny_ltx
from tests.support.workspaces import add_clip, command, real_workspace

SETTINGS = {"data.buckets": [[9, 32, 32]], "data.val_fraction": 0.01}
PADDING = 2_000_000  # bytes a clip


def add_clips(folder: Path, numbers: Iterable[int], padding: int = 0) -> None:
    """One small video many times over, made distinct and heavier by a box that players skip."""
    video = add_clip(folder.parent, "red", "left").read_bytes()
    folder.mkdir(exist_ok=True)
    for number in numbers:
        filling = number.to_bytes(8) + os.urandom(padding)
        (folder / f"{number}.mp4").write_bytes(
            video + struct.pack(">I4s", 8 + len(filling), b"free") + filling
        )
        (folder / f"{number}.txt").write_text(PROMPTS[number % len(PROMPTS)])


def measured(cwd: Path, *arguments: object) -> tuple[float, float]:
    """A command's seconds, and the peak memory of its largest process in MiB."""
    # Started from a small parent, because a child's peak begins at the size of the process that forked it.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.perf_counter()
    line = [sys.executable, "-c", script, "reeltune", *map(str, arguments)]
    kibibytes = subprocess.check_output(line, cwd=cwd, env=child_environment())
    return time.perf_counter() - started, int(kibibytes) / 1024


def reruns(scratch: Path, model: Path) -> list[Figure]:
    add_clips(clips := scratch / "heavy", range(1000), padding=PADDING)
    root = real_workspace(scratch / "reruns", clips, model, SETTINGS)
    command(root, "reeltune", "run")
    timings = alternate(
        dvc=partial(command, root, "dvc", "repro"),
        run=partial(command, root, "reeltune", "run"),
        help=partial(command, root, "reeltune", "--help"),
    )
    return [
        Figure("`dvc repro`, nothing changed, 1,000 clips of 2 GB", timings["dvc"].wall, "s", at_most=2),
        Figure("`reeltune run`, nothing changed", timings["run"].wall, "s", at_most=5),
        Figure("`reeltune --help`", timings["help"].wall, "s", at_most=0.3),
        *one_more_clip(root, clips),
    ]


def one_more_clip(root: Path, clips: Path) -> list[Figure]:
    numbers, runs = itertools.count(1000), []

    def add_and_run() -> None:
        add_clips(clips, [next(numbers)], padding=PADDING)
        said = command(root, "reeltune", "run", "--json", "--until", "embeddings").stdout
        runs.append(json.loads(said)["stages"])

    load = partial(command, root, "benchmarks.load_encoder", PYTHONPATH=_with_checkout())
    details = {name: timing.wall for name, timing in alternate(total=add_and_run, loading=load).items()}
    details |= {name: statistics.median(stages[name]["seconds"] for stages in runs[1:]) for name in runs[0]}
    encoded = max(stages["latents"]["computed"] for stages in runs)
    beyond = details["total"] - details["loading"]
    return [
        Figure("one clip added: encoded", encoded, "clips", at_most=1),
        Figure("one clip added", beyond, "s beyond loading", at_most=10, details=details),
    ]


def _with_checkout() -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))


def growth(scratch: Path, model: Path) -> list[Figure]:
    """From `init` up to the caches, once at each size."""
    seconds, memory = {}, {}
    for count in (1000, 10_000):
        add_clips(clips := scratch / f"clips-{count}", range(count))
        started = time.perf_counter()
        root = real_workspace(scratch / f"growth-{count}", clips, model, SETTINGS)
        setting_up = time.perf_counter() - started
        running, memory[f"{count} clips, MiB"] = measured(root, "run", "--until", "embeddings")
        seconds[f"{count} clips, s"] = setting_up + running
    return [
        Figure(f"10,000 clips: {name}", large / small, "× 1,000 clips", at_most=limit, details=values)
        for name, values, limit in (("time", seconds, 12), ("memory", memory, 2))
        for small, large in [values.values()]
    ]


def measure(scratch: Path) -> list[Figure]:
    model = save_tiny_ltx(scratch / "tiny-ltx")
    return reruns(scratch, model) + growth(scratch, model)
