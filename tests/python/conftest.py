"""For the tests that hold alike on one server and on three shards."""

import pytest

import stepwell
from tests.python.waiting import PATIENCE


@pytest.fixture(params=["server", "three_shards"], ids=["alone", "sharded"])
def any_client(request):
    return stepwell.connect(request.getfixturevalue(request.param).address, timeout=PATIENCE)
