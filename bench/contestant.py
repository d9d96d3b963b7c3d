"""Stepwell as a contestant: a fresh server, and workers that are timed in their steady state."""

import dataclasses
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import stepwell
from bench.certificates import Certificate
from bench.network import LOOPBACK, Link
from bench.servers import cpu_seconds, recycle_logs, running_cluster, running_server
from bench.standby import running_pair
from bench.workers import CppWorkers, Mode, PythonWorker, Transport, Wire, cpp_workers
from bench.workloads import Result, Workload


@dataclass(frozen=True)
class Stepwell:
    """What is left out has Stepwell's default."""

    client: Literal["python", "cpp"]
    transport: Transport
    journal: bool = True
    wire: Wire = "f32"  # Python only.
    tls: Certificate | None = None  # Python only.
    workers: int = 1  # Of each model. C++ only.
    models: int = 1  # C++ only.
    mode: Mode = "sync"  # C++ only.
    link: Link = LOOPBACK
    followers: Sequence[Link] = ()  # Where the other shards are, if there are any.
    standby: Link | None = None  # Where its standby is. Not with followers.

    def measure(self, system: str, workload: Workload) -> Result:
        """The mean and the CPU time are those in which every worker takes one step."""
        with self._server() as server:
            ca = self.tls.cert if self.tls else None
            client = stepwell.connect(server.address, transport=self.transport, ca=ca)
            with self._workers(client, workload) as workers:
                workers.take_steps(workload.steps)
                recycle_logs(client)  # A long job's log is written over recycled files.
                cpu, start = cpu_seconds(server), time.perf_counter()
                seconds = workers.take_steps(workload.repeats)
                elapsed, cpu = time.perf_counter() - start, cpu_seconds(server) - cpu
                steps = workload.steps + workload.repeats
                steps *= self.workers if self.mode == "async" else 1
                workload.check(workers.final_params(), steps=steps)
            return dataclasses.replace(
                Result.of_timed(system, workload.name, seconds, server.pid),
                mean_ms=1e3 * elapsed / workload.repeats,
                server_cpu_ms=None if self.followers else 1e3 * cpu / workload.repeats,
            )

    def _server(self) -> AbstractContextManager[stepwell.Server]:
        flags: dict[str, object] = {} if self.journal else {"durability": "snapshot"}
        if self.tls:
            flags |= {"tls_cert": self.tls.cert, "tls_key": self.tls.key}
        if self.standby:
            return running_pair(self.link, self.standby, **flags)
        if self.followers:
            return running_cluster([self.link, *self.followers], **flags)
        return running_server(self.link, **flags)

    def _workers(
        self, client: stepwell.Client, workload: Workload
    ) -> AbstractContextManager[PythonWorker | CppWorkers]:
        if self.client == "python":
            return nullcontext(PythonWorker(client, workload, self.wire))
        return cpp_workers(
            client.address, self.transport, workload.sizes, self.workers, self.models, self.mode
        )
