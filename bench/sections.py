"""What is measured. Each section yields results, one contestant after another."""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from bench import floors, overlap, startup, stragglers, tables, wrapper
from bench.contestant import PROGRAMS, Stepwell
from bench.network import LOOPBACK, Link, bridged_links, shaped_link
from bench.row_workloads import ROWS
from bench.workloads import WORKLOADS, Result, Workload

STEPWELL = {
    "python/tcp": Stepwell("python", "tcp"),
    "python/tcp+journal": Stepwell("python", "tcp", "journal"),
    "python/local": Stepwell("python", "auto"),
    "python/local+journal": Stepwell("python", "auto", "journal"),
    "cpp/tcp": Stepwell("cpp", "tcp"),
    "cpp/tcp+journal": Stepwell("cpp", "tcp", "journal"),
    "cpp/local": Stepwell("cpp", "auto"),
    "cpp/local+journal": Stepwell("cpp", "auto", "journal"),
}
WORKER_COUNTS = (1, 2, 4, 6, 8, 16, 32, 60, 64)


def _peer(module: str, *arguments: str) -> Iterator[Result]:
    command = [sys.executable, "-m", f"bench.peers.{module}", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        raise RuntimeError(f"{module} failed:\n{run.stderr[-4000:]}")
    return (Result(**json.loads(line)) for line in run.stdout.splitlines() if line.startswith("{"))


def _against_peers(*names: str) -> Iterator[Result]:
    workloads = [WORKLOADS[name] for name in names]
    systems = list(STEPWELL.items())
    # A peer between every two of Stepwell's runs, so that drift falls on both alike.
    for turn, peer in enumerate(("torch_rpc", "tensorflow_ps", "ray_actor", "gloo")):
        yield from _peer(peer, *names)
        for system, contestant in systems[2 * turn : 2 * turn + 2]:
            yield from (contestant.measure(system, workload) for workload in workloads)
    for workload in workloads:
        yield floors.plain_tcp("plain-tcp", workload)
        yield floors.write_and_fsync(workload)


def steps() -> Iterator[Result]:
    yield from _against_peers("large", "many", "tiny")
    yield Stepwell("python", "tcp", wire="bf16").measure("python/tcp+bf16", WORKLOADS["large"])


def rows() -> Iterator[Result]:
    yield tables.measure("python/tcp", ROWS)
    yield tables.measure("python/tcp+journal", ROWS, durability="journal")
    yield from _peer("torch_rpc", ROWS.name)
    yield tables.measure("python/local", ROWS, "auto")
    yield tables.measure("python/local+journal", ROWS, "auto", "journal")
    yield tables.measure(
        "scaling", dataclasses.replace(ROWS, name="rows/10", batch=ROWS.batch // 10)
    )


def models() -> Iterator[Result]:
    return _against_peers("resnet50", "gpt2")


def scaling() -> Iterator[Result]:
    large, many = WORKLOADS["large"], WORKLOADS["many"]
    for count in WORKER_COUNTS:
        brief = dataclasses.replace(many, warmups=3, repeats=11)
        yield Stepwell("cpp", "tcp", workers=count).measure(f"workers/{count}", brief)
    for workload in (
        Workload("large/10", [size // 10 for size in large.sizes], 5, 21),
        large,
        many,
        Workload("many*10", many.sizes * 10, 5, 21),
    ):
        yield STEPWELL["cpp/tcp"].measure("scaling", workload)


def latency() -> Iterator[Result]:
    quiet = STEPWELL["python/tcp"]
    for name, repeats in (("large", 20), ("many", 400)):
        workload = dataclasses.replace(WORKLOADS[name], repeats=repeats)
        yield quiet.measure("quiet", workload)
        # One snapshot follows another with no gap.
        yield dataclasses.replace(quiet, snapshot_every="1ms").measure("snapshotting", workload)
    yield quiet.measure("quiet", WORKLOADS["tiny"])
    paused = dataclasses.replace(WORKLOADS["tiny"], repeats=3)
    yield dataclasses.replace(quiet, pause=2).measure("paused", paused)


def shaped() -> Iterator[Result]:
    workload = dataclasses.replace(WORKLOADS["large"], warmups=1, repeats=2)
    with shaped_link("1gbit") as link:
        yield Stepwell("python", "tcp", link=link).measure("shaped/python", workload)
        yield floors.plain_tcp("shaped/plain-tcp", workload, link)
        yield Stepwell("cpp", "tcp", link=link).measure("shaped/cpp", workload)
        yield from overlap.measure(link)


def _sharded(links: Sequence[Link], workload: Workload) -> Iterator[Result]:
    for system, contestant in STEPWELL.items():
        if contestant.transport == "tcp":
            sharded = dataclasses.replace(contestant, link=links[0], followers=links[1:])
            yield sharded.measure(f"shards/{len(links)}/{system}", workload)


def shards() -> Iterator[Result]:
    large = dataclasses.replace(WORKLOADS["large"], warmups=1, repeats=3)
    with bridged_links(3, "1gbit") as links:
        for count in (1, 3):
            yield from _sharded(links[:count], large)
    for count in (1, 2, 3):
        yield from _sharded([LOOPBACK] * count, WORKLOADS["tiny"])


def kernels() -> Iterator[Result]:
    command = [str(PROGRAMS / "stepwell-bench-kernels"), "--benchmark_format=json"]
    output = subprocess.check_output([*command, "--benchmark_filter=^(Sgd|Ada|Rms)"], text=True)
    for run in json.loads(output[output.index("{") :])["benchmarks"]:
        name, ms = run["name"].removesuffix("/manual_time"), run["real_time"]
        yield Result("kernel", name, ms, ms)
        yield Result("streaming", name, ms * run["of_streaming"], ms * run["of_streaming"])
    yield from _peer("torch_fused")


#: Each section, and whether it is repeated in every round. The others take too long for that.
SECTIONS: dict[str, tuple[Callable[[], Iterator[Result]], bool]] = {
    "steps": (steps, True),
    "rows": (rows, True),
    "wrapper": (wrapper.measure, True),
    "tables": (tables.disk_against_cpu, False),
    "models": (models, False),
    "scaling": (scaling, False),
    "latency": (latency, True),
    "shaped": (shaped, False),
    "shards": (shards, False),
    "stragglers": (stragglers.measure, False),
    "startup": (startup.measure, True),
    "kernels": (kernels, True),
}
