"""What is measured. Each section yields results, one contestant after another."""

import dataclasses
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from bench import (
    compactions,
    deltas,
    dlrm,
    floors,
    latency,
    lookups,
    operations,
    overlap,
    scaling,
    startup,
    stored_tables,
    stragglers,
    syncs,
    tables,
    wrapper,
)
from bench.certificates import self_signed
from bench.contestant import Stepwell
from bench.network import LOOPBACK, Link, bridged_links, join_directly, shaped_link
from bench.row_workloads import ROWS, ROWWISE
from bench.servers import PROGRAMS
from bench.workloads import CORE, WORKLOADS, Result, Workload

_STEPWELL = {
    "python/local": Stepwell("python", "auto"),
    "python/local+no-journal": Stepwell("python", "auto", journal=False),
    "python/tcp": Stepwell("python", "tcp"),
    "python/tcp+no-journal": Stepwell("python", "tcp", journal=False),
    "python/tcp+bf16": Stepwell("python", "tcp", wire="bf16"),
    "cpp/local": Stepwell("cpp", "auto"),
    "cpp/tcp": Stepwell("cpp", "tcp"),
}


def _peer(module: str, *arguments: str) -> Iterator[Result]:
    command = [sys.executable, "-m", f"bench.peers.{module}", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        raise RuntimeError(f"{module} failed:\n{run.stderr[-4000:]}")
    return (Result(**json.loads(line)) for line in run.stdout.splitlines() if line.startswith("{"))


def _ours(systems: Sequence[str], names: Sequence[str]) -> Iterator[Result]:
    for name in names:
        yield from (_STEPWELL[system].measure(system, WORKLOADS[name]) for system in systems)


def _floors(names: Sequence[str]) -> Iterator[Result]:
    for name in names:
        yield floors.plain_socket("plain-tcp", WORKLOADS[name])
        yield from floors.direct_write(WORKLOADS[name], WORKLOADS[name].bytes)


def steps() -> Iterator[Result]:
    # The peers run between Stepwell's runs, so that drift falls on both alike.
    yield from _ours(("python/local", "cpp/local"), CORE)
    yield from _peer("torch_rpc", *CORE)
    yield from _ours(("python/tcp", "cpp/tcp"), CORE)
    yield from _peer("ray_actor", *CORE)
    yield from _floors(CORE)


def variants() -> Iterator[Result]:
    yield from _ours(("python/local+no-journal", "python/tcp+no-journal"), CORE)
    yield from _ours(("python/tcp+bf16",), ("large",))
    with self_signed() as tls:
        yield Stepwell("python", "tcp", tls=tls).measure("python/tcp+tls", WORKLOADS["large"])
        yield floors.plain_socket("plain-tls", WORKLOADS["large"], tls=tls)


def other_peers() -> Iterator[Result]:
    yield from _peer("tensorflow_ps", *CORE)
    yield from _peer("gloo", *CORE)


def rows() -> Iterator[Result]:
    yield (over_tcp := tables.measure("python/tcp", ROWS, "tcp"))
    yield from _peer("torch_rpc", ROWS.name)
    yield tables.measure("python/local", ROWS, "auto")
    yield from _peer("fbgemm")
    yield tables.measure("python/tcp", ROWWISE, "tcp")
    yield tables.measure("python/local", ROWWISE, "auto")
    yield floors.plain_socket("plain-tcp", ROWS)
    yield from floors.direct_write(ROWS, round(over_tcp.counts[tables.LOGGED]))


def models() -> Iterator[Result]:
    names = ("resnet50", "gpt2")
    yield from _ours(("python/local",), names)
    yield from _peer("torch_rpc", *names)
    yield from _ours(("python/tcp",), names)
    yield from _peer("ray_actor", *names)
    yield from _floors(names)


def eight_async_workers() -> Iterator[Result]:
    workload = dataclasses.replace(WORKLOADS["many"], warmups=3, repeats=25)
    for transport in ("local", "tcp"):
        eight = dataclasses.replace(_STEPWELL[f"cpp/{transport}"], workers=8, mode="async")
        yield eight.measure(f"async/{transport}", workload)
        without = dataclasses.replace(eight, journal=False)
        yield without.measure(f"async/{transport}+no-journal", workload)


def shaped() -> Iterator[Result]:
    workload = dataclasses.replace(WORKLOADS["large"], warmups=1, repeats=2)
    with shaped_link("1gbit") as link:
        yield Stepwell("python", "tcp", link=link).measure("shaped/python", workload)
        yield floors.plain_socket("shaped/plain-tcp", workload, link)
        yield Stepwell("cpp", "tcp", link=link).measure("shaped/cpp", workload)
        yield from overlap.measure(link)


def _sharded(links: Sequence[Link], workload: Workload) -> Iterator[Result]:
    for system in ("python/tcp", "cpp/tcp"):
        sharded = dataclasses.replace(_STEPWELL[system], link=links[0], followers=links[1:])
        yield sharded.measure(f"shards/{len(links)}/{system}", workload)


def shards() -> Iterator[Result]:
    large = dataclasses.replace(WORKLOADS["large"], warmups=1, repeats=2)
    with bridged_links(3, "1gbit") as links:
        for count in (1, 3):
            yield from _sharded(links[:count], large)
    for count in (1, 2, 3):
        yield from _sharded([LOOPBACK] * count, WORKLOADS["tiny"])


def standby() -> Iterator[Result]:
    workloads = (
        dataclasses.replace(WORKLOADS["large"], warmups=1, repeats=2),
        dataclasses.replace(WORKLOADS["many"], warmups=5, repeats=20),
        WORKLOADS["tiny"],
    )
    with bridged_links(2, "1gbit") as (first, second):
        join_directly(first, second, "1gbit")
        alone = Stepwell("python", "tcp", link=first)
        paired = dataclasses.replace(alone, standby=second)
        for workload in workloads * 2:  # In turns, so that drift falls on both alike.
            yield alone.measure("copies/1", workload)
            yield paired.measure("copies/2", workload)


def kernels() -> Iterator[Result]:
    command = [str(PROGRAMS / "stepwell-bench-kernels"), "--benchmark_format=json"]
    command.append("--benchmark_filter=^(Sgd|Ada|Asgd|NAdam|RAdam|Rms|Rprop|Multiply)")
    output = subprocess.check_output(command, text=True)
    for run in json.loads(output[output.index("{") :])["benchmarks"]:
        name, ms = run["name"].rpartition("/")[0], run["real_time"]  # Without the kind of time.
        yield Result("kernel", name, ms, ms)
        if "of_streaming" in run:
            yield Result("streaming", name, ms * run["of_streaming"], ms * run["of_streaming"])
    yield from _peer("torch_fused")


#: Each section, and whether it is repeated in every round. The others take too long for that.
SECTIONS: dict[str, tuple[Callable[[], Iterator[Result]], bool]] = {
    "steps": (steps, True),
    "variants": (variants, True),
    "peers": (other_peers, False),
    "rows": (rows, True),
    "wrapper": (wrapper.measure, True),
    "async": (eight_async_workers, True),
    "syncs": (syncs.measure, False),
    "dlrm": (dlrm.measure, False),
    "checkpoints": (stored_tables.checkpoints, False),
    "restarts": (stored_tables.restarts, False),
    "sharded-rows": (tables.sharded, False),
    "lookups": (lookups.measure, False),
    "disk": (functools.partial(compactions.measure, compactions.ZIPF), False),
    "misses": (functools.partial(compactions.measure, compactions.WRAPPED), False),
    "models": (models, False),
    "scaling": (scaling.measure, False),
    "latency": (latency.measure, False),
    "operations": (operations.measure, False),
    "shaped": (shaped, False),
    "deltas": (deltas.measure, False),
    "shards": (shards, False),
    "standby": (standby, False),
    "stragglers": (stragglers.measure, False),
    "startup": (startup.measure, False),
    "kernels": (kernels, True),
}
#: Names that stand for several sections.
GROUPS = {"tables": ("rows", "dlrm", "checkpoints", "restarts", "sharded-rows", "lookups", "disk")}
