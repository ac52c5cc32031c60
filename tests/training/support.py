import json
import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from reeltune.families.base import load_family
from reeltune.stages import run_stage
from reeltune.store.entries import entry_path, read_entry, write_entry
from reeltune.training.loader import Loader
from reeltune.training.model_record import ModelRecord
from reeltune.training.parallel import Parallel
from reeltune.training.runs import RunFolder
from reeltune.training.set_up import set_up
from reeltune.training.trainer import Trainer
from reeltune.workspace.layout import Workspace
from tests.support.folders import files_in


class Crash(BaseException):
    """Stands for the death of the process."""


def crash(*_):
    raise Crash


def configured(root, settings):
    ws = Workspace(root)
    ws.save_settings(ws.with_overrides(settings))
    return ws


def train(ws, settings=None):
    ws.save_settings(ws.with_overrides(settings or {}))
    return run_stage(ws, "train")


def run_folder(ws):
    return RunFolder.of(ws, ModelRecord.of(ws))


@contextmanager
def watching_steps(actions=None):
    """Yields the numbers of the steps taken, and calls `actions[number]()` just before that step."""
    taken, step = [], Trainer.step

    def watched(trainer, upcoming):
        (actions or {}).get(upcoming.number, lambda: None)()
        taken.append(upcoming.number)
        return step(trainer, upcoming)

    with patch.object(Trainer, "step", watched):
        yield taken


def outputs(ws):
    return files_in(ws.trained_model) | {"history": ws.history.read_bytes()}


def weights_in(folder):
    files = sorted(path for path in folder.rglob("*.safetensors") if "comfyui" not in path.parts)
    assert files
    return {f"{path.name}:{name}": tensor for path in files for name, tensor in load_file(path).items()}


def curve(history, name):
    return {row["step"]: row[name] for row in json.loads(history.read_bytes()) if name in row}


def poison(ws, example):
    """Put a NaN into a sample's cached latent."""
    entry = read_entry(path := entry_path(ws.latents, example.key))
    entry["moments"].view(-1)[0] = torch.nan
    write_entry(path, example.key, entry)


def make_trainer(ws, **changes):
    """A trainer and its steps, without a session around them."""
    own = Workspace(ws.root)
    own.settings = ws.with_overrides({f"train.{name}": value for name, value in changes.items()})
    family = load_family(own.model_files(), own.settings.latents)
    return set_up(own, family, Parallel(own.settings.train), own.examples("train"), Loader.of(own))


def gradients(trainer, feed):
    """Those of each step, as the optimiser gets them."""
    seen = []
    trainer.optimiser.adamw.register_step_pre_hook(
        lambda *_: seen.append({name: weight.grad.clone() for name, weight in trainer.weights.items()})
    )
    for step in feed.steps(0):
        trainer.step(step)
    return seen


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result
