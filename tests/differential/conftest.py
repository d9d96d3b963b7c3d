"""One server and one DDP group for all the scripts that a process tests."""

import pytest

from tests.differential.harness import Harness


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("differential")) as running:
        yield running
