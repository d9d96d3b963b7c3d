"""A server that is asked to stop takes its last snapshot, whatever its clients do."""

import os
import signal
import socket
import struct

import numpy as np
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.python.waiting import eventually

#: Half of the time that the keepalive takes to end a frozen connection.
PATIENCE = 30
DATA, HEADERS, SETTINGS, WINDOW_UPDATE = 0, 1, 4, 8


def frame(kind, flags, stream, payload):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def pull_and_freeze(address, model):
    """An HTTP/2 connection that opens its windows wide, asks for `model` and reads nothing."""
    host, _, port = address.rpartition(":")
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/stepwell.v1.ParameterServer/Pull",
        ":authority": host,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    headers = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
    request = pb.PullRequest(model=model).SerializeToString()
    connection = socket.create_connection((host, int(port)))
    connection.sendall(
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 2**30))
        + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 2**30))
        + frame(HEADERS, 4, 1, headers.encode())
        + frame(DATA, 1, 1, struct.pack(">BI", 0, len(request)) + request)
    )
    return connection


def has_exited(server):
    return os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


@pytest.fixture
def unjournaled(mortal_server):
    """A server whose model "m" has a step that only a clean stop keeps."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    server = mortal_server(durability="snapshot", snapshot_every="1h")
    signal.signal(signal.SIGHUP, inherited)
    ones = {"w": np.ones(2**23, np.float32)}
    stepwell.connect(server.address).open("m", ones, optimizer=stepwell.SGD(lr=1)).step(ones)
    return server


def step_after_stopping(server, how):
    os.kill(server.process.pid, how)
    try:
        eventually(lambda: has_exited(server.process), PATIENCE)
    finally:
        server.kill()
    server.start()
    return stepwell.connect(server.address).read("m").global_step


def test_a_frozen_reader_does_not_hold_up_the_stop(unjournaled):
    with pull_and_freeze(unjournaled.address, "m") as connection:
        eventually(lambda: len(connection.recv(1 << 15, socket.MSG_PEEK)) == 1 << 15)
        assert step_after_stopping(unjournaled, signal.SIGTERM) == 1


def test_a_terminal_that_closes_stops_it_cleanly(unjournaled):
    assert step_after_stopping(unjournaled, signal.SIGHUP) == 1
