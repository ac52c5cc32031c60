"""Every family's export, used as its model card says."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from reeltune.training.export import export, load_trained
from reeltune.training.initial import load_initial
from reeltune.training.model_record import ModelRecord
from reeltune.training.trainable import trainable_objective, trainable_weights
from tests.families.cases import all_cases
from tests.families.oracle import pixel_error
from tests.families.subject import CAPTIONS, SEED, generators

LEVELS = torch.tensor([0.3, 0.95])
STEPS = 3
EVERY_BLOCK_LAYER = r".*blocks\.\d+\..*\.(to_[qkv]|to_out\.0|add_[kv]_proj|net\.0\.proj|net\.2)"
EVERY_CASE = [case.name for case in all_cases()]
STOCK_CASES = [case.name for case in all_cases() if case.has("export")]


def exported(subject, mode, folder, **recipe):
    """A model whose trainable weights have all moved, and its record."""
    record = ModelRecord.of(subject.ws)
    record = record.model_copy(update={"train": record.train.model_copy(update={"mode": mode, **recipe})})
    objective = trainable_objective(subject.family, record.train, torch.float32, seed=0).eval()
    noise = torch.Generator().manual_seed(0)
    for weight in trainable_weights(objective).values():
        weight.data += (0.15 if mode == "lora" else 0.05) * torch.randn(weight.shape, generator=noise)
    export(objective, trainable_weights(objective), record, folder)
    return objective, record


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("subject", STOCK_CASES, indirect=True)
def test_the_cards_snippet_makes_the_video_that_reeltune_does(subject, mode, tmp_path, monkeypatch):
    objective, _ = exported(subject, mode, folder := tmp_path / "model")
    monkeypatch.chdir(folder)
    Path(subject.checkpoint.name).symlink_to(subject.checkpoint)
    Image.fromarray(subject.pixels[0].video[0]).save("image.png")
    (code,) = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    code = re.sub(r"steps=\d+", f"steps={STEPS}", code.replace("PROMPT", CAPTIONS[0]))
    exec(code.replace("seed(0)", f"seed({SEED})"), names := {})

    guidance = float(re.search(r"guidance_scale=([\d.]+)", code)[1])
    request = subject.request(steps=STEPS, guidance=guidance)
    frames = np.stack(names["frames"])  # images, or floats in [0, 1]
    frames = frames if frames.dtype == np.uint8 else np.rint(frames * 255)
    assert pixel_error(frames, subject.family.generate(objective, request)) <= 1
    assert pixel_error(frames, subject.family.generate(subject.objective(), request)) > 4
    assert Path("video.mp4").stat().st_size


@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("subject", EVERY_CASE, indirect=True)
@torch.no_grad()
def test_an_export_reloads_and_is_a_start_for_training(subject, mode, tmp_path):
    objective, record = exported(subject, mode, folder := tmp_path / "model")
    resumed = trainable_objective(subject.family, record.train, torch.float32, seed=1).eval()
    batch = subject.batch([0, 1])

    def loss(model):
        return model(batch, LEVELS, generators(0, 1)).total

    expected = loss(objective)
    assert (loss(resumed) != expected).all()
    load_initial(resumed, folder, record.base.spec)
    torch.testing.assert_close(loss(resumed), expected)
    torch.testing.assert_close(loss(load_trained(subject.family, folder, torch.float32)), expected)


@pytest.mark.parametrize("subject", [n for n in STOCK_CASES if n.startswith("wan")], indirect=True)
def test_wans_comfyui_names_reach_the_same_layers(subject, tmp_path):
    objective, _ = exported(subject, "lora", tmp_path / "model", lora_targets=EVERY_BLOCK_LAYER)
    pipeline = subject.stock()
    for name in objective.networks:
        path = tmp_path / f"model/comfyui/{name}_lora.safetensors"
        assert {
            "diffusion_model.blocks.0.self_attn.o.lora_A.weight",
            "diffusion_model.blocks.1.ffn.2.lora_B.weight",
        } <= load_file(path).keys()
        pipeline.load_lora_weights(
            path.parent, name, weight_name=path.name, load_into_transformer_2=name == "transformer_2"
        )
    trained, _ = subject.generate(objective, subject.request())
    torch.testing.assert_close(subject.run_stock(pipeline)[0], trained, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("subject", ["wan2.2-t2v"], indirect=True)
def test_a_lora_of_the_second_expert_alone_goes_to_that_expert(subject, tmp_path, monkeypatch):
    monkeypatch.setattr(type(subject.objective()), "networks", ("transformer_2",))
    objective, _ = exported(subject, "lora", folder := tmp_path / "model")
    assert [path.name for path in folder.glob("*.safetensors")] == ["transformer_2_lora_weights.safetensors"]
    assert "load_into_transformer_2=True" in (folder / "README.md").read_text()
    reloaded = load_trained(subject.family, folder, torch.float32)
    torch.testing.assert_close(reloaded.state_dict(), objective.state_dict(), rtol=0, atol=0)
