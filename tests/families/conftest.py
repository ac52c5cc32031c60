from functools import cache

import pytest

from tests.families.cases import all_cases
from tests.families.subject import Subject


@pytest.fixture(scope="session")
def subjects(tmp_path_factory):
    """Conformance cases by name, each set up once."""
    cases = {case.name: case for case in all_cases()}
    return cache(lambda name: Subject(cases[name], tmp_path_factory.mktemp(name)))


@pytest.fixture
def subject(request, subjects):
    return subjects(request.param)


@pytest.fixture
def shared_mlflow(tmp_path, tmp_path_factory, monkeypatch):
    """One database for all: making one takes longer than these trainings."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.getbasetemp()}/conformance.db")
    monkeypatch.chdir(tmp_path)
