"""Two processes give one process's weights, and resume exactly.

Starting ranks is slow, so one pair of them trains every case.
"""

import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import DTensor

from reeltune.errors import UserError
from reeltune.families.base import Objective
from reeltune.training import loop
from reeltune.training.parallel import local
from reeltune.training.ranks import together
from reeltune.workspace.layout import Workspace
from tests.support.folders import files_in
from tests.training.experts import Experts, with_experts
from tests.training.support import curve, run_folder, train, watching_steps, weights_in

pytestmark = pytest.mark.slow

COMMON = {
    "train.steps": 6,
    "train.batch_size": 3,
    "train.lr": 1e-3,
    "train.ema_decay": 0.9,
    "train.validate_every": 2,
    "train.log_every": 1,
    "train.max_grad_norm": 0.02,
    "train.noise_levels": "uniform",
    "validate.max_samples": 1,  # fewer than there are ranks
}
FSDP = {"train.parallelism": "fsdp"}
CASES = {
    "ddp": {"train.micro_batch_size": 1, "train.fp8": True, "train.offload": 0.5},
    "ddp experts": {"train.micro_batch_size": 1, "train.gradient_checkpointing": "selective"},
    "fsdp": FSDP | {"train.fp8": True, "train.sample_videos": True, "validate.max_samples": None},
    "fsdp full": FSDP | {"train.mode": "full", "train.micro_batch_size": 1, "train.keep_best": True},
    "fsdp experts": FSDP,
}


def model_of(case):
    return with_experts() if "experts" in case else nullcontext()


def train_cases(_, cases, unrouted):
    """On each rank. Returns how the model was laid out there."""
    layouts = {}

    def look(case, session):
        weights = list(session.trainer.objective.parameters())
        layouts[case] = {
            "ranks": torch.distributed.get_world_size(),
            "wrapper": type(session.trainer.model).__name__,
            "sharded": all(isinstance(weight, DTensor) for weight in weights),
            "share": sum(local(w).numel() for w in weights) / sum(w.numel() for w in weights),
        }
        take_steps(session)

    take_steps = loop.take_steps
    stop = {3: partial(signal.raise_signal, signal.SIGTERM)} if torch.distributed.get_rank() else {}
    for case, (whole, resumed) in cases.items():
        with model_of(case), patch.object(loop, "take_steps", partial(look, case)):
            assert loop.train(Workspace(Path(whole)))["is_finished"]
            with watching_steps(stop) as taken:
                assert not loop.train(Workspace(Path(resumed)))["is_finished"]
                assert loop.train(Workspace(Path(resumed)))["is_finished"]
            assert taken == [1, 2, 3, 4, 5, 6]
    refused = pytest.raises(UserError, match="cannot be sharded")
    with with_experts(), patch.object(Experts, "route", Objective.route), refused:
        loop.train(Workspace(Path(unrouted)))
    return layouts


def assert_alike(run, other):
    torch.testing.assert_close(weights_in(run.model), weights_in(other.model), atol=1e-5, rtol=0)
    for name in ("train_loss", "grad_norm", "val_loss"):
        assert curve(run.history, name) == pytest.approx(curve(other.history, name), abs=1e-5)


def test_two_processes_match_one_and_resume_exactly(fresh, subtests):
    two = COMMON | {"train.processes": 2}
    pairs = {case: [fresh(two | settings) for _ in range(2)] for case, settings in CASES.items()}
    roots = {case: [str(ws.root) for ws in pair] for case, pair in pairs.items()}
    unrouted = fresh(two | FSDP)
    layouts = together(unrouted, train_cases, roots, str(unrouted.root))

    for case, (whole, resumed) in pairs.items():
        with subtests.test(case), model_of(case):
            layout = {"ranks": 2, "wrapper": "DistributedDataParallel", "sharded": False, "share": 1}
            if "fsdp" in case:
                layout |= {"wrapper": "FSDP_Caller", "sharded": True, "share": 0.5}
            assert [rank[case] for rank in layouts] == [layout, layout]

            run, other = run_folder(whole), run_folder(resumed)
            assert files_in(run.model) == files_in(other.model)
            assert run.history.read_bytes() == other.history.read_bytes()

            train(alone := fresh(COMMON | CASES[case] | {"train.micro_batch_size": None}))
            assert_alike(run, run_folder(alone))

            (other.checkpoint(6) / "checkpoint.json").unlink()
            (other.path / "result.json").unlink()
            with watching_steps() as taken:  # one process takes over from two
                train(resumed, {"train.processes": 1})
            assert taken == [4, 5, 6]
            assert_alike(run, other)
