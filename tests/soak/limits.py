"""Input at each stated limit is taken, and input past it is refused at once and by name."""

import asyncio
import itertools
import re

import grpc
from google.protobuf.empty_pb2 import Empty

import stepwell
from stepwell.v1 import service_pb2 as pb
from stepwell.v1 import tensor_pb2
from tests.python.waiting import PATIENCE
from tests.soak import usage
from tests.soak.clients import CHANNEL_OPTIONS, Raw, two_way
from tests.soak.limits_cases import DIM, LIMITS, SGD, WEEK, empty, table
from tests.soak.usage import MIB

#: Both are generous. They are there to catch work or memory that grows with the input.
SECONDS_CAP = 30
MEMORY_CAP = 512 * MIB
REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
MOST_WORKERS, MOST_SHARDS, MOST_CALLS = 1024, 64, 4096


class Target:
    """Makes calls whose fields are sound, apart from those that it is given."""

    def __init__(self, raw):
        self._raw = raw
        self._names = (f"model-{number}" for number in itertools.count())

    def call(self, method, *requests, response=Empty):
        return list(self._raw.start(method, requests, response, SECONDS_CAP))

    def opening(self, **fields):
        usual = {"model": next(self._names), "worker": "0", "tensors": [empty()]}
        return pb.OpenRequest(**usual | {"hyperparameters": SGD} | fields)

    def declare(self, **fields):
        """Begins to open a model, as far as the server's first answer."""
        with self._raw.hold("Open", self.opening(**fields), SECONDS_CAP) as call:
            next(call)

    def create(self, dim=DIM, **fields):
        """Returns a session of a model with a table "t"."""
        request = self.opening(tensors=[table(dim=dim)], **fields)
        return self.call("Open", request, response=pb.OpenResponse)[-1].opened.session

    def import_model(self, tensors):
        slices = [{"index": i} for i, t in enumerate(tensors) if t.role != tensor_pb2.ROLE_TABLE]
        self.call(
            "Import", pb.ImportRequest(model=next(self._names), tensors=tensors, slices=slices)
        )


def check_refused(named, send, *arguments, codes=REFUSALS):
    try:
        send(*arguments)
    except grpc.RpcError as error:
        assert error.code() in codes and re.search(named, error.details()), error.details()
    else:
        raise AssertionError("it was not refused")


def check_input(target, name, limit, short):
    for n in (limit.allowed, *limit.refused[: 1 if short else None]):
        try:
            if n == limit.allowed:
                limit.send(target, n)
            else:
                check_refused(limit.named, limit.send, target, n)
        except (AssertionError, grpc.RpcError) as error:
            raise AssertionError(f"{name}, with {n}") from error
        yield n != limit.allowed


def check_live_workers(target):
    def join(worker):
        target.create(model="crowd", worker=str(worker), mode={"asynchronous": {"lease": WEEK}})

    for worker in range(MOST_WORKERS):
        join(worker)
    check_refused(f"{MOST_WORKERS}.* workers", join, MOST_WORKERS)


def check_shards():
    def cluster(shards):
        # Nothing listens on port 1, and a follower calls nobody.
        return ",".join(f"127.0.0.{shard + 1}:1" for shard in range(shards))

    stepwell.serve(cluster=cluster(MOST_SHARDS), shard=1).stop()
    try:
        stepwell.serve(cluster=cluster(MOST_SHARDS + 1), shard=1).stop()
    except stepwell.Unavailable as error:
        assert re.search(f"cluster.*{MOST_SHARDS}", str(error)), error
    else:
        raise AssertionError("a cluster of too many shards started")


async def check_calls(address, target):
    """Each lookup has had an answer, and is under way until its stream ends."""
    lookup = pb.LookupRequest(model=target.create().model, last=True)
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        calls = []
        for _ in range(MOST_CALLS):
            calls.append(two_way(channel, "Lookup", Empty)(timeout=10 * PATIENCE))
            await calls[-1].write(lookup)
            await calls[-1].read()
        codes = [grpc.StatusCode.UNAVAILABLE]
        check_refused(f"{MOST_CALLS} calls", target.call, "Lookup", lookup, codes=codes)


def run(folder, seed, short):
    counts = {"limits": len(LIMITS) + 1, "inputs refused": 1}
    check_shards()
    flags = {"memory_limit": MEMORY_CAP, "durability": "snapshot"}
    with stepwell.serve(folder / "data", **flags) as server, Raw(server.address) as raw:
        target = Target(raw)
        for name, limit in LIMITS.items():
            counts["inputs refused"] += sum(check_input(target, name, limit, short))
            assert usage.peak_memory(server) < MEMORY_CAP, f"{name} took too much memory"
        counts["peak MiB"] = usage.peak_memory(server) // MIB
    if not short:
        with stepwell.serve(**flags) as server, Raw(server.address) as raw:
            check_live_workers(Target(raw))
        with stepwell.serve(**flags) as server, Raw(server.address) as raw:
            asyncio.run(check_calls(server.address, Target(raw)))
            counts["peak MiB with the most calls"] = usage.peak_memory(server) // MIB
            assert usage.peak_memory(server) < MEMORY_CAP, "the calls took too much memory"
        counts["limits"] += 2
        counts["inputs refused"] += 2
    return counts
