import pytest

import stepwell
from tests.cluster import Cluster
from tests.python.waiting import PATIENCE
from tests.standbys.conftest import new_copies, shared_etcd  # noqa: F401


@pytest.fixture(scope="session", params=[1, 3], ids=["alone", "sharded"])
def cluster(request, tmp_path_factory):
    """Only these tests use it, so that its counters show their traffic alone. None may stop it."""
    running = Cluster(tmp_path_factory.mktemp("publishing"), request.param).start()
    yield running
    running.kill()


@pytest.fixture
def connect(cluster):
    """Makes a client of `cluster`. Each has its own copy of what it publishes."""
    return lambda: stepwell.connect(cluster.address, timeout=PATIENCE)
