"""Turn a folder of captioned clips into a fine-tuned video diffusion model.

The names in `__all__` are the public Python API (docs/api.md). Every submodule is internal.
"""

from reeltune.api import generate, init, inspect, run, sync
from reeltune.environment import switch_telemetry_off
from reeltune.errors import UserError

__all__ = ["UserError", "generate", "init", "inspect", "run", "sync"]

switch_telemetry_off()
