import shutil

import pytest

from reeltune.workspace.layout import Workspace
from tests.support.workspaces import bare_workspace, run_here, write_clips


@pytest.fixture
def model_copy(tmp_path, tiny_ltx):
    """A tiny LTX checkpoint that the test may change."""
    return shutil.copytree(tiny_ltx, tmp_path / "model")


@pytest.fixture(scope="session")
def trained_lora(tmp_path_factory, tiny_ltx):
    """A workspace, run up to training, with a LoRA of rank 4 and alpha 12. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("trained")
    root = bare_workspace(folder / "workspace", write_clips(folder / "clips"), tiny_ltx, {"train.lr": 0.05})
    run_here(root, until="train")
    return Workspace(root)
