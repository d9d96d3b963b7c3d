"""Fixtures for every Python test. They run the real server."""

import functools
import gc
import itertools
import os
import signal
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

import stepwell
from tests.cluster import Cluster, private_address
from tests.conformance.actor import Actor
from tests.conformance.drivers import ALL_DRIVERS
from tests.python.waiting import PATIENCE, despite_silence, despite_timeouts
from tests.sharding import job

ROOT = Path(__file__).resolve().parent.parent
os.environ.setdefault("STEPWELL_SERVER", str(ROOT / "build" / "bin" / "stepwell-server"))
_CLIENT_SETTINGS = ("ADDRESS", "TOKEN", "TOKEN_FILE", "CA", "CERT", "KEY", "INSECURE")
for variable in ("RANK", "WORLD_SIZE", *(f"STEPWELL_{name}" for name in _CLIENT_SETTINGS)):
    os.environ.pop(variable, None)
# As in a restarted worker, `connect` then waits for the whole of its timeout and not for 3 s, here
# and in the scripts that tests start. A test that expects no server gives a `connect_timeout`.
os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
# Idle OpenMP threads would otherwise spin, on cores that other tests are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

stepwell.Client.status = despite_silence(stepwell.Client.status)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants that it finds in our loaded modules, and which those are
# depends on the tests that a process has run before. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants

_numbers = itertools.count(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps what is imported, such as PyTorch, from being searched for garbage again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


class MortalServer:
    """A server that a test may kill, and start again on the same address and data."""

    def __init__(self, data_dir, **flags):
        self._data_dir = data_dir
        self._flags = flags
        self.process = stepwell.serve(data_dir, listen=private_address(), **flags)
        self.address = self.process.address

    def kill(self):
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.stop()

    def start(self, **flags):
        self.process = stepwell.serve(self._data_dir, listen=self.address, **self._flags | flags)


@pytest.fixture(scope="session")
def server():
    """Shared by all tests, each of which uses model names of its own."""
    with stepwell.serve() as running:
        yield running


@pytest.fixture(scope="session")
def three_shards(tmp_path_factory):
    """A running Cluster, shared in the same way. No test may stop any of it."""
    cluster = Cluster(tmp_path_factory.mktemp("three-shards"), 3).start()
    yield cluster
    cluster.kill()


@pytest.fixture(scope="session")
def client(server):
    return stepwell.connect(server.address, timeout=120)


@pytest.fixture
def cli(server):
    """Runs the stepwell command on the shared server."""
    return functools.partial(job.cli, server.address)


@pytest.fixture(scope="session")
def new_name():
    """Makes model names that no other test has."""
    return lambda: f"model-{next(_numbers)}"


@pytest.fixture
def name(new_name):
    return new_name()


@pytest.fixture
def mortal_server(tmp_path):
    """Starts a MortalServer, given any flags for it."""
    started = []

    def start(**flags):
        started.append(MortalServer(tmp_path / f"data-{len(started)}", **flags))
        return started[-1]

    yield start
    for mortal in started:
        mortal.process.stop()


@pytest.fixture
def new_cluster(tmp_path):
    """Makes a Cluster, given its number of shards and any flags. It is not started."""
    made = []

    def make(shards, **flags):
        made.append(Cluster(tmp_path / f"cluster-{len(made)}", shards, **flags))
        return made[-1]

    yield make
    for cluster in made:
        cluster.kill()


@pytest.fixture
def new_actor():
    """Connects a client of any language, given that, an address and any options."""
    drivers = []

    def connect(language, address, **options):
        drivers.append(ALL_DRIVERS[language]())
        actor = Actor(drivers[-1])
        usual = {"timeout": PATIENCE, "connect_timeout": PATIENCE, "transport": "auto"}
        attempt = functools.partial(actor.connect, address=address, **usual | options)
        if "timeout" in options:  # In C++ it limits connecting too.
            despite_timeouts(attempt, stepwell.Unavailable)
        else:
            attempt()
        return actor

    yield connect
    for driver in drivers:
        driver.stop()
