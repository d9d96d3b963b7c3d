"""Steady load leaves memory, threads, descriptors and disk flat."""

import collections
import time

import stepwell
from tests.soak import usage
from tests.soak.clients import connect
from tests.soak.reference import Reference, Workload, train
from tests.soak.usage import MIB

MODEL = "steady"
CORES = 0.1  # For the server and this process together.
FLAGS = {"memory_limit": "256MiB", "snapshot_every": "5s", "checkpoint_every": "15s"}
#: How to take each measure, its unit, and how far its peak may rise after the first third of the
#: run. Memory and disk rise and fall with RocksDB's write buffers and compactions.
MEASURES = {
    "memory MiB": (usage.memory, MIB, 16),
    "threads": (usage.threads, 1, 4),
    "descriptors": (usage.descriptors, 1, 8),
    "disk MiB": (usage.disk, MIB, 48),
}


def visit(address, workload, reference, counts, spells):
    """One connection's life: it takes the seat, trains beside a reader, and keeps a checkpoint.

    Yields between short spells of work.
    """
    transport = ("auto", "tcp")[counts["connections"] % 2]
    client = connect(address, transport=transport)
    counts["connections"] += 1
    with workload.open(client, MODEL) as model:
        reader = client.read(MODEL)
        for _ in range(spells):
            train(model, workload, reference, steps=10)
            reader.pull()
            reference.check_params(reader)
            reference.check_rows(reader, slice(reference.steps % 100, None, 100))
            counts["reads"] += 1
            yield
    client.checkpoint(MODEL, "visit")
    reference.check_params(client.read(MODEL, checkpoint="visit"))
    client.delete_checkpoint(MODEL, "visit")
    counts["named checkpoints"] += 1


def peaks_by_third(samples):
    size = len(samples) // 3
    return [max(samples[:size]), max(samples[size:-size]), max(samples[-size:])]


def check_flat(peaks):
    for name, (first, *later) in peaks.items():
        assert max(later) <= first + MEASURES[name][2], f"{name} grew; peaks by third: {peaks}"


def run(folder, seed, short):
    """The short form is too brief for anything to level off, so it checks only the results."""
    workload = Workload(seed, rows=20_000)
    reference, counts = Reference(workload), collections.Counter()
    samples = collections.defaultdict(list)
    with stepwell.serve(folder / "data", **FLAGS) as server:
        began, cpu_before = time.monotonic(), time.process_time()
        while counts["connections"] < 3 if short else time.monotonic() - began < 30 * 60:
            for _ in visit(server.address, workload, reference, counts, 2 if short else 20):
                for name, (measure, unit, _) in MEASURES.items():
                    samples[name].append(measure(server) // unit)
                if not short:
                    spent = time.process_time() - cpu_before + usage.cpu_seconds(server)
                    time.sleep(max(0, began + spent / CORES - time.monotonic()))
        reference.check(connect(server.address).read(MODEL))
        assert usage.peak_memory(server) < 256 * MIB

    peaks = {name: peaks_by_third(values) for name, values in samples.items()}
    if not short:
        check_flat(peaks)
    by_third = {f"peak {name} by third": values for name, values in peaks.items()}
    return {"steps": reference.steps, **counts, **by_third}
