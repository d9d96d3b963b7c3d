"""A crowd of connections cannot take the descriptors that storage and the probes need."""

import contextlib
import os
import resource
import socket

import numpy as np
import pytest

import stepwell
from tests.python.waiting import eventually
from tests.security.admin import get
from tests.security.secrets import train_a_step

LIMIT = 128


@pytest.fixture
def cramped():
    with stepwell.serve() as server:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
        yield server


@contextlib.contextmanager
def crowd(address):
    """More silent connections than the server has descriptors."""
    host, port = address.split(":")
    with contextlib.ExitStack() as sockets:
        for _ in range(LIMIT + 20):
            sockets.enter_context(socket.create_connection((host, int(port))))
        yield


def probe(server, path):
    return get(server.admin_address, path).status


def use_storage(client, model):
    model.step({"w": np.ones_like(model.params["w"])})
    client.checkpoint("m", "crowded")
    train_a_step(client, "other")


def test_a_full_grpc_port_is_not_ready_and_then_recovers(cramped):
    client = stepwell.connect(cramped.address, timeout=60)
    model = train_a_step(client)

    with crowd(cramped.address):
        eventually(lambda: "ulimit -n" in cramped.log())
        assert (probe(cramped, "/healthz"), probe(cramped, "/readyz")) == (200, 503)
        assert "\nstepwell_ready 0\n" in get(cramped.admin_address, "/metrics").text
        use_storage(client, model)
        with crowd(cramped.admin_address):
            assert probe(cramped, "/healthz") == 200
            client.checkpoint("m", "more crowded")

    eventually(lambda: probe(cramped, "/readyz") == 200)
    assert stepwell.connect(cramped.address).read("m", checkpoint="crowded").global_step == 2


def test_a_full_admin_port_keeps_neither_probes_nor_workers_out(cramped):
    with crowd(cramped.admin_address):
        assert (probe(cramped, "/healthz"), probe(cramped, "/readyz")) == (200, 200)
        client = stepwell.connect(cramped.address, timeout=60)
        use_storage(client, train_a_step(client))


def test_both_ports_accept_again_after_there_was_no_descriptor_at_all(cramped):
    resource.prlimit(cramped.pid, resource.RLIMIT_NOFILE, (3, LIMIT))
    with crowd(cramped.address), crowd(cramped.admin_address):
        assert len(os.listdir(f"/proc/{cramped.pid}/fd")) < LIMIT // 2
    resource.prlimit(cramped.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))

    eventually(lambda: probe(cramped, "/readyz") == 200)
    train_a_step(stepwell.connect(cramped.address, timeout=60))
