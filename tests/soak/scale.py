"""Many workers, readers, tensors and models, and one huge tensor, within the memory limit."""

import contextlib
import shutil

import grpc
import numpy as np

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.cluster import Cluster
from tests.soak import crowd, usage
from tests.soak.clients import Raw, connect
from tests.soak.reference import Reference, Workload, train
from tests.soak.usage import MIB

TIMEOUT = 300
DESCENT = stepwell.SGD(lr=1)


class Limited:
    """Servers with a memory limit, and the most that one has used in any of its lives."""

    def __init__(self, folder, limit, shards):
        self.peak = 0
        self._cluster = Cluster(folder, shards, memory_limit=limit).start()
        self.address = self._cluster.address

    def connect(self):
        return connect(self.address, TIMEOUT)

    def crash(self):
        self.kill()
        self._cluster.start()

    def kill(self):
        self.peak = max(self.peak, *map(usage.peak_memory, self._cluster.servers))
        self._cluster.kill()


def ramp(size):
    """Its period is prime, so a chunk or a frame that is out of place shows."""
    return np.resize(np.arange(1, 1010, dtype="f"), size)


def many_workers(server, short):
    """A round's pushes are several times the memory for tensors."""
    workers, steps = (128, 2) if short else (1024, 3)
    # One call carries all of a worker's steps.
    crowd.train(server.address, workers, steps, ramp(MIB // 2), steps * TIMEOUT)
    return {"workers": workers, "steps": steps}


def stalled_readers(server, short):
    """Each holds on to a step of its own. It must get that step whole, or be told to read again."""
    readers, values = 16 if short else 64, ramp(4 * MIB)
    model = server.connect().open("m", {"w": 0 * values}, optimizer=DESCENT)
    counts = {"readers": readers, "served": 0, "told to read again": 0}
    with contextlib.ExitStack() as stack:
        stalled = []
        for _ in range(readers):
            # A fixed window, or gRPC would soon buffer the whole model for the reader.
            raw = stack.enter_context(Raw(server.address, ("grpc.http2.bdp_probe", 0)))
            frames = raw.start("Pull", [pb.PullRequest(model="m")], pb.Update, TIMEOUT)
            stalled.append((next(frames), frames))
            model.step({"w": -values})
        for step, (first, rest) in enumerate(stalled):
            try:
                data = b"".join(frame.data for frame in [first, *rest])
            except grpc.RpcError as error:  # noqa: PERF203
                assert error.code() == grpc.StatusCode.UNAVAILABLE, error
                counts["told to read again"] += 1
            else:
                assert first.header.version.step == step
                assert np.array_equal(np.frombuffer(data, "f"), step * values)
                counts["served"] += 1
    assert counts["told to read again"] > 0, "no reader was in the way"
    assert np.array_equal(model.params["w"], readers * values)
    return counts


def many_tensors(server, short):
    steps = 2 if short else 20
    values = {f"layer.{n}.weight": ramp(1 + n % 500) + n for n in range(10_000)}
    model = server.connect().open("m", values, optimizer=DESCENT)
    for step in range(steps):
        if step == steps // 2:
            server.crash()
        model.step(values)
    for view in (model, server.connect().read("m")):
        assert all(np.array_equal(view.params[n], v * (1 - steps)) for n, v in values.items())
    return {"tensors": len(values), "steps": steps}


def many_models(server, short):
    """They do not all fit, so most have to leave memory and come back."""
    client = server.connect()
    workloads = [Workload(seed, rows=100) for seed in range(100)]
    references = [Reference(workload) for workload in workloads]
    for _ in range(2):
        for number, workload in enumerate(workloads):
            with workload.open(client, f"m{number}") as model:
                train(model, workload, references[number], steps=5)
    unloaded = sum(model.unloaded for model in client.status().models.values())
    assert unloaded > 0
    server.crash()
    for number, reference in enumerate(references):
        reference.check(client.read(f"m{number}"))
    return {"models": len(references), "out of memory at the end": unloaded}


def huge_tensor(server, short):
    values = ramp(2**29 + 2**20)
    model = server.connect().open("m", {"w": values}, optimizer=stepwell.SGD(lr=2))
    model.step({"w": values})
    np.negative(values, out=values)
    assert np.array_equal(model.params["w"], values)
    del model
    server.crash()
    assert np.array_equal(server.connect().read("m").params["w"], values)
    return {"bytes": values.nbytes}


def replay_in_a_cluster(server, short):
    """Each shard has room for one gradient, and two in its journal."""
    values = ramp(316 * MIB // 4)
    model = server.connect().open("m", {"w": values}, optimizer=DESCENT)
    for _ in range(2):
        model.step({"w": values})
    server.crash()
    assert np.array_equal(server.connect().read("m").params["w"], -values)
    return {"bytes": values.nbytes}


#: Each with its --memory-limit, in MiB.
CASES = {
    many_workers: 512,  # The 0.5 MiB that docs/configuration.md counts for each stream.
    stalled_readers: 128,
    many_tensors: 128,
    many_models: 128,
    huge_tensor: 4352,
    replay_in_a_cluster: 448,
}
#: Other tests are like many_models and huge_tensor.
SHORT_CASES = {many_workers: 128, stalled_readers: 128, many_tensors: 128}


def run(folder, seed, short):
    counts, over_limit = {}, []
    for case, limit in (SHORT_CASES if short else CASES).items():
        server = Limited(
            folder / case.__name__, limit * MIB, 2 if case is replay_in_a_cluster else 1
        )
        try:
            facts = case(server, short)
        finally:
            server.kill()
        shutil.rmtree(folder / case.__name__)
        counts[case.__name__] = facts | {"peak MiB": server.peak // MIB, "limit MiB": limit}
        if server.peak > limit * MIB:
            over_limit.append(case.__name__)
    assert not over_limit, f"the memory limit was exceeded in {over_limit}: {counts}"
    return counts
