import pytest

import stepwell
from tests.arbiters import etcd
from tests.cluster import Cluster, private_address
from tests.standbys.copies import Copies
from tests.telemetry import jobs, tools
from tests.telemetry.page import Page


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with tools.chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def new_server(mortal_server):
    """Starts a MortalServer that keeps its `admin_address` too."""

    def start():
        admin = private_address()
        server = mortal_server(admin=admin)
        server.admin_address = admin
        return server

    return start


@pytest.fixture
def page(browser, tmp_path):
    return Page(browser, tmp_path)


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


@pytest.fixture(scope="module")
def copied_server(tmp_path_factory):
    """The admin addresses of a primary that has a model and a backup, and of its standby."""
    folder = tmp_path_factory.mktemp("copied")
    # The lease is so long that the roles stay as they are on a busy machine.
    flags = {"lease": "30s", "backup_to": folder / "<b>backups"}
    with etcd(folder) as arbiter, Copies(folder, arbiter.url(), **flags) as copies:
        client = copies.start().connect()
        (model,) = jobs.open_all(client, "copied", ["0"])
        model.step({"w": [1, 1, 1, 1]})
        client.backup()
        yield [copy.server.admin_address for copy in (copies.primary(), copies.standby())]
