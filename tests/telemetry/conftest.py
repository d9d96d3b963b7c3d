import pytest

import stepwell
from tests.cluster import Cluster
from tests.telemetry import jobs, tools


@pytest.fixture(scope="module")
def busy_cluster(tmp_path_factory):
    """The admin addresses of three shards, with a slow job, a stuck one and one yet to start."""
    cluster = Cluster(tmp_path_factory.mktemp("busy"), 3, snapshot_every="2s").start()
    try:
        client = stepwell.connect(cluster.address, timeout=120)
        with (
            jobs.stuck(client, jobs.MARKUP_MODEL, jobs.MARKUP_WORKER),
            jobs.forming(client, "forming"),
            jobs.training(client, "training", {"quick": 0, "slow": 0.2}),
        ):
            client.checkpoint("training", "<b>first</b>")
            tools.until(lambda: client.status().models["training"].global_step >= 10)
            yield [server.admin_address for server in cluster.servers]
    finally:
        cluster.kill()
