"""The champion moves only for a fair win."""

import json
import shutil
import statistics

import pytest

from reeltune.errors import UserError
from reeltune.stages import run_stage
from reeltune.tables import read_table
from reeltune.tracking.registry import fetch_model
from reeltune.training.model_record import ModelRecord
from reeltune.training.scores import Score
from reeltune.workspace.layout import Workspace
from tests.operations.helpers import WEIGHTS, invoke
from tests.support.checkpoints import save_tiny_ltx
from tests.support.workspaces import add_clip, run_here

WORSE, BETTER = {"train.lr": 0.0001}, {"train.lr": 0.01, "train.steps": 12}


def champion(client):
    number = client.get_registered_model("reeltune").aliases.get("champion")
    return number and int(number)


def tags(client, number):
    return client.get_model_version("reeltune", str(number)).tags


def metrics(root):
    return json.loads(Workspace(root).metrics.read_text())


def test_a_worse_model_is_registered_a_better_one_promoted_and_a_rollback_lasts(workspace, client):
    run_here(workspace)
    first, weights = metrics(workspace), (workspace / WEIGHTS).read_bytes()
    assert (champion(client), float(tags(client, 1)["gate.rival_val_loss"])) == (1, first["base_val_loss"])

    report = run_here(workspace, WORSE)["publish"]
    assert (champion(client), tags(client, 2)["gate.decision"]) == (1, "not promoted")
    recorded = client.get_run(report.run_id).data.tags
    numbers = float(recorded["gate.val_loss"]), float(recorded["gate.rival_val_loss"])
    assert numbers == (metrics(workspace)["val_loss"], first["val_loss"])

    run_here(workspace, BETTER)
    assert champion(client) == 3
    assert invoke(workspace, "promote", "1") == "Version 1 is the champion, in place of version 3.\n"
    assert "was the champion before" in run_here(workspace, {"decode.seed": 1})["publish"].summary
    ws = Workspace(workspace)
    assert (fetch_model(ws, "champion") / "pytorch_lora_weights.safetensors").read_bytes() == weights
    assert ModelRecord.read(fetch_model(ws, "v2")).train.lr == WORSE["train.lr"]
    with pytest.raises(UserError, match=r"no version or alias 9\. Use one of: champion, 1, 2, 3"):
        fetch_model(ws, "9")


def test_the_margin_is_a_share_of_the_rivals_loss_and_the_first_rival_is_the_base(workspace, client):
    run_here(workspace, until="decode")
    gain = 1 - metrics(workspace)["val_loss"] / metrics(workspace)["base_val_loss"]
    for margin, expected in [(gain * 1.01, None), (gain * 0.99, 1)]:
        ws = Workspace(workspace)
        ws.save_settings(ws.with_overrides({"publish.margin": margin}))
        run_stage(ws, "publish")
        assert champion(client) == expected


def test_a_new_validation_set_scores_the_champion_again_without_its_training_clips(workspace, client, clips):
    for offset in range(1, 5):
        add_clip(clips, "green", "up", name=f"more-{offset}", offset=(offset, 0))
    run_here(workspace)
    ws = Workspace(workspace)
    seen = set(ModelRecord.read(ws.trained_model).trained_on)
    own = {score.source: score.loss for score in read_table(ws.validation / "scores.jsonl", Score)}

    run_here(workspace, BETTER | {"data.val_fraction": 0.75})
    scores = list(read_table(ws.validation / "scores.jsonl", Score))
    fair = [score for score in scores if score.source not in seen]
    assert 0 < len(fair) < len(scores)
    decision = tags(client, 2)
    assert int(decision["gate.samples"]) == len(fair)
    assert float(decision["gate.val_loss"]) == pytest.approx(statistics.fmean(s.loss for s in fair))
    assert float(decision["gate.rival_val_loss"]) == pytest.approx(
        statistics.fmean(own[s.source] for s in fair)
    )
    assert "scored again" in decision["gate.reason"]


def test_a_champion_that_saw_every_validation_clip_stays(workspace, client):
    run_here(workspace, {"data.val_fraction": 0})
    assert "no validation samples" in tags(client, 1)["gate.reason"]
    invoke(workspace, "promote", "1")
    run_here(workspace, BETTER | {"data.val_fraction": 0.35})
    assert champion(client) == 1
    assert "trained on every validation clip" in tags(client, 2)["gate.reason"]


def test_another_base_or_encoding_never_displaces_the_champion(workspace, client, tmp_path):
    run_here(workspace)
    other_base = {"model.name": str(save_tiny_ltx(tmp_path / "other", seed=1)), "latents.tiling": "auto"}
    for number, change in enumerate([{"latents.tiling": "off"}, other_base], 2):
        run_here(workspace, BETTER | change)
        assert champion(client) == 1
        assert "cannot be compared" in tags(client, number)["gate.reason"]


def test_other_weights_from_the_same_training_do_not_replace_a_version(workspace, client):
    run_id, ws = run_here(workspace)["publish"].run_id, Workspace(workspace)
    weights = (workspace / WEIGHTS).read_bytes()
    (workspace / WEIGHTS).unlink()
    (workspace / WEIGHTS).write_bytes(weights[:-4] + bytes(4))  # as another GPU might round
    assert run_stage(ws, "publish").run_id == run_id
    fetched = [(fetch_model(ws, number) / "pytorch_lora_weights.safetensors").read_bytes() for number in "12"]
    assert fetched == [weights, weights[:-4] + bytes(4)]

    shutil.rmtree(ws.store / "models")
    next((workspace / "mlartifacts").glob("*/artifacts/model/*.safetensors")).write_bytes(b"damaged")
    with pytest.raises(UserError, match="not the ones that were registered"):
        fetch_model(ws, "1")
