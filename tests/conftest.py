import os
import tempfile

import pytest
from hypothesis import settings

from reeltune.environment import QUIET_LIBRARIES, set_defaults

# Tests never reach the developer's own servers, store or cloud account.
for name in [
    name for name in os.environ if name.startswith(("MLFLOW_TRACKING", "PREFECT_API", "REELTUNE_", "AWS_"))
]:
    del os.environ[name]
_scratch = tempfile.TemporaryDirectory(prefix="reeltune-tests-")
os.environ.update(
    PREFECT_HOME=f"{_scratch.name}/prefect",
    DVC_SITE_CACHE_DIR=f"{_scratch.name}/dvc",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",  # one core for each of pytest's workers
)
set_defaults(QUIET_LIBRARIES)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_ltx(tmp_path_factory):
    from tests.support.checkpoints import save_tiny_ltx

    return save_tiny_ltx(tmp_path_factory.mktemp("models") / "tiny-ltx")


@pytest.fixture
def clips(tmp_path):
    from tests.support.workspaces import write_clips

    return write_clips(tmp_path / "clips")


@pytest.fixture
def workspace(tmp_path, clips, tiny_ltx):
    """The root of a bare workspace on the tiny LTX checkpoint, for `run_here`."""
    from tests.support.workspaces import bare_workspace

    return bare_workspace(tmp_path / "workspace", clips, tiny_ltx)
