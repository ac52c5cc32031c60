"""`python -m MODULE`, with less time lost to the garbage collector at the start and at the end."""

import atexit
import gc
import runpy
import sys


def relax_collector() -> None:
    """Large libraries make millions of lasting objects on import, and scanning them costs up to seconds."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "reeltune.launch", module, *arguments]


if __name__ == "__main__":
    relax_collector()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
