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
