"""Stepwell as a contestant: fresh servers, and a worker in Python or C++."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

import stepwell
from bench.network import LOOPBACK, Link
from bench.workloads import GRADIENT, INITIAL, Result, Workload

PROGRAMS = Path(__file__).resolve().parent.parent / "build" / "bin"


@contextmanager
def running_server(link: Link, **flags: object) -> Iterator[stepwell.Server]:
    with link.far_end():
        server = stepwell.serve(None, **{"listen": f"{link.host}:0", "insecure": True, **flags})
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


@dataclass(frozen=True)
class Stepwell:
    client: Literal["python", "cpp"]
    transport: Literal["tcp", "auto"]
    durability: Literal["snapshot", "journal"] = "snapshot"
    wire: Literal["f32", "bf16"] = "f32"  # Python only.
    workers: int = 1  # C++ only.
    pause: float = 0  # Seconds before each timed step. Python only.
    snapshot_every: str = "60s"
    link: Link = LOOPBACK
    followers: Sequence[Link] = ()  # Where the other shards are, if there are any.

    def measure(self, system: str, workload: Workload) -> Result:
        flags = {"durability": self.durability, "snapshot_every": self.snapshot_every}
        with (
            running_cluster([self.link, *self.followers], **flags)
            if self.followers
            else running_server(self.link, **flags)
        ) as server:
            run = self._run_python if self.client == "python" else self._run_cpp
            return Result.of(system, workload, run(server.address, workload), server.pid)

    def _run_python(self, address: str, workload: Workload) -> list[float]:
        names = [str(index) for index in range(len(workload.sizes))]
        model = stepwell.connect(address, transport=self.transport).open(
            "bench",
            dict(zip(names, workload.initial(), strict=True)),
            optimizer=stepwell.AdamW(),
            wire=self.wire,
        )
        gradients = dict(zip(names, workload.gradients(), strict=True))
        seconds = []
        for step in range(workload.steps):
            if self.pause and step >= workload.warmups:
                time.sleep(self.pause)
            start = time.perf_counter()
            model.step(gradients)
            seconds.append(time.perf_counter() - start)
        workload.check(model.params.values())
        return seconds

    def _run_cpp(self, address: str, workload: Workload) -> list[float]:
        job = {
            "address": address,
            "transport": self.transport,
            "workers": self.workers,
            "sizes": workload.sizes,
            "steps": workload.steps,
            "initial": INITIAL.tolist(),
            "gradient": GRADIENT.tolist(),
        }
        program = PROGRAMS / "stepwell-bench-worker"
        output = json.loads(subprocess.check_output([program], input=json.dumps(job), text=True))
        workload.check([np.array(output["pattern"], np.float32)])
        return list(output["seconds"])
