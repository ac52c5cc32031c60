"""Every way of saving memory or time gives the plain way's gradients."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from reeltune.training import activations
from reeltune.training import trainer as trainer_module
from reeltune.training.backends import kernels
from reeltune.training.frozen import StoredLinear
from reeltune.training.precision import autocast
from reeltune.training.recompute import is_attention
from tests.training.support import gradients, make_trainer


@pytest.fixture
def ws(fresh):
    settings = {"steps": 2, "batch_size": 3, "lr": 1e-3, "gradient_checkpointing": "off"}
    return fresh({f"train.{name}": value for name, value in settings.items()})


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts["attention" if is_attention(func) and "backward" not in str(func) else str(func)] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_step_has_the_gradients_of_a_bare_loop(ws, precision):
    ours = gradients(*make_trainer(ws, precision=precision, max_grad_norm=0.01))
    bare, feed = make_trainer(ws, precision=precision)
    adamw = torch.optim.AdamW(bare.weights.values(), 1e-3, fused=True)
    for step, expected in zip(feed.steps(0), ours, strict=True):
        (part,) = step.passes
        with autocast(bare.device, bare.dtype):
            loss = bare.objective(part.batch, part.levels, [d.generator for d in part.draws]).total.mean()
        loss.backward()
        assert nn.utils.clip_grad_norm_(bare.weights.values(), 0.01) > 0.01
        torch.testing.assert_close(
            {n: w.grad for n, w in bare.weights.items()}, expected, atol=1e-8, rtol=1e-4
        )
        adamw.step()
        adamw.zero_grad()


@pytest.mark.parametrize("common", [{}, {"mode": "full"}, {"precision": "bf16", "fp8": True}], ids=str)
@pytest.mark.parametrize("checkpointing", ["selective", "full"])
def test_checkpointing_changes_no_bit(ws, common, checkpointing):
    ours = gradients(*make_trainer(ws, **common, gradient_checkpointing=checkpointing))
    torch.testing.assert_close(ours, gradients(*make_trainer(ws, **common)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change", [{"micro_batch_size": 2}, {"offload": 1}, {"attention": "_native_math"}], ids=str
)
def test_neutral_settings_keep_the_gradients(ws, change):
    trainer, feed = make_trainer(ws, **change)
    with kernels(trainer.recipe), Operators() as operators:
        ours = gradients(trainer, feed)
    assert bool(operators.counts["attention"]) == ("attention" not in change)
    torch.testing.assert_close(ours, gradients(*make_trainer(ws)), atol=1e-6, rtol=1e-4)


@pytest.mark.slow
def test_compiled_blocks_share_their_code_and_keep_the_gradients(ws):
    graphs = []

    def backend(graph, inputs):  # the default one needs a C++ compiler
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    trainer, feed = make_trainer(ws, compile=True, gradient_checkpointing="selective", steps=1)
    with torch.compiler.set_stance(force_backend=backend):
        ours = gradients(trainer, feed)
    assert 1 <= len(graphs) <= 2  # the first block's input needs no gradient
    torch.testing.assert_close(ours, gradients(*make_trainer(ws, steps=1)), atol=1e-6, rtol=1e-4)


def test_selective_checkpointing_recomputes_all_but_attention(ws):
    counts = {}
    for mode in ("off", "selective", "full"):
        trainer, feed = make_trainer(ws, gradient_checkpointing=mode, steps=1)
        with Operators() as operators:
            gradients(trainer, feed)
        counts[mode] = operators.counts
    assert counts["off"]["attention"] == counts["selective"]["attention"] == counts["full"]["attention"] / 2
    assert counts["off"]["aten.addmm.default"] < counts["selective"]["aten.addmm.default"]


def test_a_step_reads_nothing_back_from_the_device(ws):
    trainer, feed = make_trainer(ws, ema_decay=0.9)
    with Operators() as operators:
        gradients(trainer, feed)
    assert operators.counts["aten._fused_adamw_.default"] == 2
    assert not operators.counts["aten._local_scalar_dense.default"]


def test_auto_recomputes_no_more_than_the_memory_requires(ws):
    trainer, feed = make_trainer(ws)
    footprint, *_ = activations.measure(trainer.objective, feed.largest(), torch.float32)
    assert all(0 < block["full"] < block["selective"] < block["off"] for block in footprint.blocks)
    to_come = 3 * sum(weight.nbytes for weight in trainer.weights.values())
    for modes in (
        ["off", "off"],
        ["selective", "off"],
        ["selective"] * 2,
        ["full", "selective"],
        ["full"] * 2,
    ):
        free = (footprint.peak(modes) + 1) / trainer_module.USABLE_MEMORY + to_come
        with patch.object(trainer_module, "free_bytes", return_value=free):
            assert make_trainer(ws, gradient_checkpointing="auto")[0].recomputation.modes == modes


def test_auto_recomputes_everything_after_running_out_of_memory(ws):
    trainer, feed = make_trainer(ws, gradient_checkpointing="auto", micro_batch_size=1)
    calls = []

    def run_out_in_the_second_pass(*_):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    trainer.objective.register_forward_hook(run_out_in_the_second_pass)
    ours = gradients(trainer, feed)
    assert trainer.recomputation.modes == ["full", "full"]
    torch.testing.assert_close(ours, gradients(*make_trainer(ws, micro_batch_size=1)), rtol=0, atol=0)


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_fp8_keeps_weights_of_any_size_and_holds_no_wide_copy(size):
    torch.manual_seed(0)
    layer = nn.Linear(64, 48, bias=False).requires_grad_(False)
    layer.weight *= size
    stored = StoredLinear(layer, fp8=True, on_host=False)
    rounded = stored(torch.eye(64)).T
    assert (rounded - layer.weight).norm() < 0.04 * layer.weight.norm()

    inputs, kept = torch.randn(5, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        outputs = stored(inputs)
    assert sum(kept) == 64 * 48 + 4
    outputs.backward(upstream := torch.randn(5, 48))
    torch.testing.assert_close(inputs.grad, upstream @ rounded)


def test_offloaded_weights_stay_on_the_host_when_the_model_moves(ws):
    objective = make_trainer(ws, offload=0.5)[0].objective.to("meta")
    first, second = (block.attn1.to_q for block in objective.blocks())
    assert (first.base_layer.weight.device.type, second.base_layer.weight.device.type) == ("cpu", "meta")
    assert first.lora_A["default"].weight.is_meta


def test_kernel_switches_are_set_and_put_back(ws):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()

    with kernels(ws.with_overrides({"train.deterministic": True}).train):
        assert switches() == (True, True)
    assert switches() == (False, False)
