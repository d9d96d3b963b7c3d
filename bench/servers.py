"""Fresh Stepwell servers to measure."""

import ctypes
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import stepwell
from bench.network import LOOPBACK, Link

PROGRAMS = Path(__file__).resolve().parent.parent / "build" / "bin"


@contextmanager
def running_server(
    link: Link = LOOPBACK, folder: Path | None = None, /, **flags: object
) -> Iterator[stepwell.Server]:
    """Ends with `kill -9`. Its data goes with it, unless that is in `folder`."""
    with link.far_end():
        server = stepwell.serve(folder, **{"listen": f"{link.host}:0", "insecure": True, **flags})
    with server:
        try:
            yield server
        finally:
            os.kill(server.pid, signal.SIGKILL)  # Nothing needs its last snapshot.


@contextmanager
def running_cluster(links: Sequence[Link], **flags: object) -> Iterator[stepwell.Server]:
    """Runs a shard at the end of each link, and yields the lead."""
    # Shards need each other's ports in advance. Nothing else on this network can have taken them.
    addresses = [f"{link.host}:{7450 + shard}" for shard, link in enumerate(links)]
    flags["cluster"] = ",".join(addresses)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(running_server(link, listen=addresses[shard], shard=shard, **flags))
            for shard, link in enumerate(links)
        ]
        yield servers[0]


def recycle_logs(client: stepwell.Client) -> None:
    """Makes each model's log start over, in blocks that it has already written.

    A long job writes its log over recycled files. A new one writes fresh blocks, which on some
    disks takes much longer, and it is the long job that matters. So a contestant first takes its
    warm-ups and as many steps again as will be timed, and then calls this.
    """
    for model in client.status().models:
        client.checkpoint(model, "warm")


def cpu_seconds(server: stepwell.Server) -> float:
    """Of all its threads so far. The figures in /proc are too coarse for a short run."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(clock)):
        raise OSError(error, "cannot read the server's CPU time")
    return time.clock_gettime(clock.value)
