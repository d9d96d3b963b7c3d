"""Runs every test once for each client, on one server and on three shards."""

import pytest

import stepwell
from tests.conformance.actor import ZEROS
from tests.conformance.drivers import DRIVERS


@pytest.fixture(params=[*DRIVERS, pytest.param("burn", marks=pytest.mark.slow)])
def language(request):
    return request.param


@pytest.fixture(params=[1, 3], ids=["alone", "sharded"])
def shards(request):
    return request.param


@pytest.fixture
def address(request, shards):
    """That of the shared server, or of a follower in the shared cluster."""
    return request.getfixturevalue("server" if shards == 1 else "three_shards").address


@pytest.fixture
def client(address):
    return stepwell.connect(address, timeout=120)


@pytest.fixture
def new_servers(new_cluster, shards):
    """Starts servers that the test may kill, given any flags for them."""
    return lambda **flags: new_cluster(shards, **flags).start()


@pytest.fixture
def connect_in(new_actor, address):
    """Makes actors in a given language, by default on the shared servers."""
    return lambda language, address=address, **options: new_actor(language, address, **options)


@pytest.fixture
def connect(connect_in, language):
    """Makes actors of the client under test."""
    return lambda *address, **options: connect_in(language, *address, **options)


@pytest.fixture(params=["cpu", "disk"])
def device(request):
    return request.param


@pytest.fixture
def create(connect, name, device):
    """Makes a worker of a model with the parameter "w" and, by default, a table "t" of zeros."""
    return lambda tables=None, **options: connect().create(
        name, tables=tables or {"t": ZEROS}, device=device, **options
    )
