"""Runs every test once for each client."""

import pytest

from tests.conformance.actor import Actor
from tests.conformance.drivers import DRIVERS


@pytest.fixture(params=DRIVERS)
def language(request):
    return request.param


@pytest.fixture
def connect_in(server):
    """Makes actors in a given language, by default on the shared server."""
    drivers = []

    def connect(language, address=server.address, *, timeout=60, connect_timeout=60):
        drivers.append(DRIVERS[language]())
        actor = Actor(drivers[-1])
        actor.connect(address=address, timeout=timeout, connect_timeout=connect_timeout)
        return actor

    yield connect
    for driver in drivers:
        driver.stop()


@pytest.fixture
def connect(connect_in, language):
    """Makes actors of the client under test."""
    return lambda *address, **timeouts: connect_in(language, *address, **timeouts)
