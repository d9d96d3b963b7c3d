import functools

import pytest

from tests.sharding import job


@pytest.fixture
def cli(server):
    return functools.partial(job.cli, server.address)
