"""Makes memory logs with real servers, and reads them with the real command."""

import json
import re
import subprocess

import grpc
import numpy as np

import stepwell
from stepwell.v1 import service_pb2
from tests.conformance.drivers import BIN
from tests.python.waiting import PATIENCE
from tests.sharding import job

KINDS = {
    f"MemoryLog{kind}"
    for kind in (
        "Step",
        "TensorAllocation",
        "TensorDeallocation",
        "TensorOutput",
        "RawAllocation",
        "RawDeallocation",
    )
}


def memlog(*arguments, **options):
    command = [BIN / "stepwell", "memlog", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def report(path, *flags):
    result = memlog(path, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def events_in(path):
    """The name and body of each event in a file of lines."""
    return re.findall(r"__LOG_MEMORY__ (\w+) \{ (.*)\}$", path.read_text(), re.MULTILINE)


def train(path, **flags):
    """Trains, checkpoints and restores on a server of its own, and stops that."""
    with stepwell.serve(memory_log=path, **flags) as server:
        client = job.connect(server)
        job.advance(job.join(client, "logged"), 3)
        client.checkpoint("logged", "kept")
        client.restore("logged", "kept")


def train_past_a_reader(path):
    """Steps while a read that has stalled pins the model, which is too large for any window."""
    values = {"w": np.zeros(16 << 20, np.float32)}
    with stepwell.serve(memory_log=path, durability="snapshot") as server:
        model = job.connect(server).open("pinned", values, optimizer=stepwell.SGD(lr=1))
        options = [("grpc.http2.bdp_probe", 0)]
        with grpc.insecure_channel(server.address, options) as channel:
            pull = channel.unary_stream("/stepwell.v1.ParameterServer/Pull")
            frames = pull(service_pb2.PullRequest(model="pinned").SerializeToString())
            next(frames)
            model.step(values)
            for _ in frames:
                pass
