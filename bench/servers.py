"""Fresh Stepwell servers to measure."""

import ctypes
import os
import signal
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import stepwell
from bench.network import LOOPBACK, Link

PROGRAMS = Path(__file__).resolve().parent.parent / "build" / "bin"
_PATIENCE = 300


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


def until_snapshot(
    client: stepwell.Client, take_steps: Callable[[int], list[float]], watch_every: float
) -> list[float]:
    """Takes steps until the server's one model has another snapshot, and returns their times.

    It asks only every `watch_every` seconds, since asking gives the server a rest.
    """

    def snapshot_step() -> int:
        (model,) = client.status().models.values()
        return model.snapshot_step

    seconds: list[float] = []
    last, deadline = snapshot_step(), time.monotonic() + _PATIENCE
    while snapshot_step() == last:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the server took no snapshot in {_PATIENCE} s")
        next_look = time.monotonic() + watch_every
        while time.monotonic() < next_look:
            seconds += take_steps(1)
    return seconds


def cpu_seconds(server: stepwell.Server) -> float:
    """Of all its threads so far. The figures in /proc are too coarse for a short run."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(clock)):
        raise OSError(error, "cannot read the server's CPU time")
    return time.clock_gettime(clock.value)


def written_bytes(server: stepwell.Server) -> int:
    """What it has given the disk to write so far, as the kernel counts it."""
    return int(Path(f"/proc/{server.pid}/io").read_text().split("\nwrite_bytes:")[1].split()[0])


def disk_bytes(folder: Path, but: str | None = None) -> int:
    """The room that its files take, outside folders named `but`. Hard links to one count once."""
    sizes = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each != but]
        for name in names:
            with suppress(FileNotFoundError):
                file = os.stat(os.path.join(parent, name))
                sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def metric(server: stepwell.Server, series: str) -> float:
    return metric_at(server.admin_address, series)


def metric_at(address: str, series: str) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics") as response:
        return float(response.read().decode().split(f"\n{series} ")[1].split()[0])
