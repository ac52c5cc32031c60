"""What is checked in agrees with the code. `make generated` mends a failure of the first two tests."""

import re
import shutil

import pytest

from reeltune.stamps import STAGES
from reeltune.workspace import dvc
from reeltune.workspace.git import git
from scripts.write_generated import CHECKOUT, settings_reference, write_workspace
from tests.support.workspaces import command

WORKSPACE_FILES = ["params.yaml", "dvc.yaml", *(f".reeltune/stamps/{stage}" for stage in STAGES)]


def test_the_settings_reference_is_current():
    assert (CHECKOUT / "docs/configuration.md").read_text().endswith(settings_reference())


def test_the_checkouts_workspace_is_current(tmp_path):
    (tmp_path / ".dvc").mkdir()
    write_workspace(tmp_path)
    for name in WORKSPACE_FILES:
        assert (CHECKOUT / name).read_text() == (tmp_path / name).read_text(), name


def test_dvc_runs_at_the_root_of_a_fresh_checkout(tmp_path):
    for name in git(
        CHECKOUT, "ls-files", "examples", ".dvc", ".dvcignore", ".gitignore", *WORKSPACE_FILES
    ).split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, tmp_path / name)
    git(tmp_path, "init")
    assert "ingest: 36 clips" in command(tmp_path, "dvc", "repro", "ingest").stderr
    assert "ingest" not in dvc.status(tmp_path)


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{p.name}" for p in sorted(CHECKOUT.glob("docs/*.md")))]
)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (CHECKOUT / page).read_text())
    assert [target for target in targets if not ((CHECKOUT / page).parent / target).exists()] == []
