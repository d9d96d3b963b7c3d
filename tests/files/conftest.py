import pytest

from tests.sharding import job


@pytest.fixture
def cluster_lead(three_shards):
    """Once every shard is up, since a raw call is not repeated."""
    job.await_health(three_shards)
    return three_shards.addresses[0]


@pytest.fixture(params=[1, 3], ids=["alone", "sharded"])
def lead(request):
    """The address of the shared server, or of the shared cluster's lead."""
    if request.param == 1:
        return request.getfixturevalue("server").address
    return request.getfixturevalue("cluster_lead")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"
