"""What a step's bytes cost with no work done on them: over TCP and back, and onto the disk."""

import os
import socket
import tempfile
import threading

from bench.network import LOOPBACK, Link
from bench.workloads import Result, Workload


def _receive(peer: socket.socket, buffer: bytearray) -> bool:
    return peer.recv_into(buffer, 0, socket.MSG_WAITALL) == len(buffer)


def plain_tcp(system: str, workload: Workload, link: Link = LOOPBACK) -> Result:
    """Both ends spend their time in system calls, so a thread serves as well as a process."""
    with link.far_end():
        listener = socket.create_server((link.host, 0))
    with listener, socket.create_connection(listener.getsockname()) as near:
        far = listener.accept()[0]
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        payload = b"".join(gradient.tobytes() for gradient in workload.gradients())

        def echo() -> None:
            with far:
                buffer = bytearray(payload)
                while _receive(far, buffer):
                    far.sendall(buffer)

        def step() -> None:
            near.sendall(payload)
            _receive(near, answer)

        answer = bytearray(len(payload))
        threading.Thread(target=echo, daemon=True).start()
        seconds = workload.time(step)
    if answer != payload:
        raise RuntimeError("the echo is wrong")
    return Result.of(system, workload, seconds)


def write_and_fsync(workload: Workload) -> Result:
    payload = b"".join(gradient.tobytes() for gradient in workload.gradients())
    with tempfile.TemporaryFile(buffering=0) as file:

        def step() -> None:
            file.write(payload)
            os.fsync(file.fileno())

        return Result.of("fsync", workload, workload.time(step))
