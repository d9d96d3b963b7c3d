"""What a step's bytes cost with no work done on them: over a socket and back, and onto the disk."""

import itertools
import mmap
import multiprocessing
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.certificates import Certificate
from bench.network import LOOPBACK, Link
from bench.workloads import Result, Workload

_BLOCK = 4096
_HUGE_PAGE = 2 << 20


def plain_socket(
    system: str, workload: Workload, link: Link = LOOPBACK, tls: Certificate | None = None
) -> Result:
    trips = workload.round_trips()
    payload = memoryview(_payload(max(map(max, trips))))
    answer = memoryview(bytearray(len(payload)))
    with link.far_end():
        listener = socket.create_server((link.host, 0))
    # A process, since with TLS each end would take Python's lock for every record.
    echo = multiprocessing.get_context("spawn").Process(
        target=_echo, args=(listener, trips, tls), daemon=True
    )
    with listener:
        echo.start()
        near = socket.create_connection(listener.getsockname())
    near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls:
        context = ssl.create_default_context(cafile=tls.cert)
        near = context.wrap_socket(near, server_hostname=link.host)

    def step() -> None:
        for out, back in trips:
            near.sendall(payload[:out])
            _receive(near, answer[:back])

    with near:
        seconds = workload.time(step)
    echo.join()
    longest = max(back for _, back in trips)
    if answer[:longest].tobytes() != payload[:longest].tobytes():
        raise RuntimeError("the echo is wrong")
    return Result.of(system, workload, seconds)


def _echo(listener: socket.socket, trips: list[tuple[int, int]], tls: Certificate | None) -> None:
    """Answers with the start of what it has been sent."""
    far = listener.accept()[0]
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.cert, tls.key)
        far = context.wrap_socket(far, server_side=True)
    buffer = memoryview(bytearray(max(map(max, trips))))
    with far:
        for out, back in itertools.cycle(trips):
            if not _receive(far, buffer[:out]):
                return
            far.sendall(buffer[:back])


def _receive(peer: socket.socket, rest: memoryview) -> bool:
    """Fills `rest`. False if the peer closes first."""
    flags = 0 if isinstance(peer, ssl.SSLSocket) else socket.MSG_WAITALL
    while rest and (count := peer.recv_into(rest, len(rest), flags)):
        rest = rest[count:]
    return not rest


def direct_write(workload: Workload, size: int) -> Iterator[Result]:
    """`size` bytes a step after the last's, and fdatasync: on a fresh file, and then over it."""
    payload = _in_huge_pages(_payload(size))
    with tempfile.TemporaryDirectory() as folder:
        descriptor = os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            os.posix_fallocate(descriptor, 0, workload.steps * len(payload))
            os.fsync(descriptor)

            def step() -> None:
                if file.write(payload) != len(payload):
                    raise RuntimeError("a direct write was cut short")
                os.fdatasync(descriptor)

            for system in ("direct-write+fresh", "direct-write"):
                file.seek(0)
                yield Result.of(system, workload, workload.time(step))


def _in_huge_pages(payload: bytes) -> memoryview:
    """A copy that starts on a huge page, with zeros up to a whole block."""
    memory = mmap.mmap(-1, len(payload) + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    end = start + len(payload)
    memory[start:end] = payload
    return memoryview(memory)[start : end + -end % _BLOCK]


def _payload(size: int) -> bytes:
    return np.random.default_rng(0).bytes(size)
