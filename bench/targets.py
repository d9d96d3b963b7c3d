"""What the figures should be. All are for default settings, unless they say otherwise."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from bench import compactions, deltas, dlrm, lookups, scaling, stored_tables, stragglers, tables
from bench.row_workloads import ROWS
from bench.summary import Summary
from bench.systems import SYSTEMS
from bench.workloads import CORE, WORKLOADS

_TRANSPORTS = {"local": "same host", "tcp": "TCP"}
_SPEEDUPS: dict[str, dict[str, float]] = {
    "python/local": {"large": 2, "many": 4, "tiny": 2},
    "python/tcp": {"large": 1.25, "many": 2.2, "tiny": 2},
    "python/tcp+bf16": {"large": 2},
}
#: What grows tenfold, and the system and workload before and after.
_GROWTH = {
    "model": (("model/1", "large/10"), ("model/10", "large")),
    "tensors": (("tensors/200", "many"), ("tensors/2000", "many*10")),
    "workers": (("workers/50", scaling.SMALL.name), ("workers/500", scaling.SMALL.name)),
    "models": (("models/10", scaling.SMALL.name), ("models/100", scaling.SMALL.name)),
}
_MIB = 1 << 20


class Target(NamedTuple):
    measure: str
    value: float
    relation: Literal["≥", "≤"]
    bound: float

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.relation == "≥" else self.value <= self.bound


def targets(summary: Summary) -> Iterator[Target]:
    """Those for which everything was measured."""
    dense = (_peers, _journal, _wrapper, _tls, _snapshots, _async, _growth, _kernels, _shaped)
    on_tables = (_rows, _dlrm, _stored_tables, _sharded_rows, _lookups, _compactions)
    for group in (*dense, _memory, _deltas, _shards, _standby, _stragglers, *on_tables):
        yield from (each for each in group(summary) if not math.isnan(each.value + each.bound))


def _peers(summary: Summary) -> Iterator[Target]:
    for system, bounds in _SPEEDUPS.items():
        for name, bound in bounds.items():
            speedup = summary.speedup(system, name)
            yield Target(f"Fastest peer ÷ {SYSTEMS[system]}: {name}", speedup, "≥", bound)
    for (transport, label), name in itertools.product(_TRANSPORTS.items(), CORE):
        speedup = summary.ms(f"python/{transport}", name) / summary.ms(f"cpp/{transport}", name)
        yield Target(f"Python ÷ C++, {label}: {name}", speedup, "≥", 1)


def _journal(summary: Summary) -> Iterator[Target]:
    for (transport, label), name in itertools.product(_TRANSPORTS.items(), CORE):
        system = f"python/{transport}"
        floors = [summary.ms(f"{system}+no-journal", name), summary.ms("direct-write", name)]
        bound = 1.15 * float(np.max(floors)) + 0.15  # Unlike max, this keeps a NaN.
        measure = f"ms a step with the journal, {label}: {name}"
        yield Target(measure, summary.ms(system, name), "≤", bound)


def _wrapper(summary: Summary) -> Iterator[Target]:
    for (transport, label), name in itertools.product(_TRANSPORTS.items(), CORE):
        plain, wrapped = (
            summary.ms(f"wrapper/{transport}/{c}", name) for c in ("model", "pytorch")
        )
        allowed = 1.1 + (0.1 + len(WORKLOADS[name].sizes) / 1000) / plain
        measure = f"`RemoteOptimizer.step` ÷ `Model.step`, {label}: {name}"
        yield Target(measure, wrapped / plain, "≤", allowed)
    for transport, label in _TRANSPORTS.items():
        added = summary.median("worker_mib", f"wrapper/{transport}/pytorch", "large")
        share = added * _MIB / WORKLOADS["large"].bytes
        yield Target(f"Memory that wrapping adds ÷ the model, {label}: large", share, "≤", 0.25)


def _tls(summary: Summary) -> Iterator[Target]:
    cost = summary.ms("python/tcp+tls", "large") / summary.ms("plain-tls", "large")
    yield Target("A step with TLS ÷ its bytes over plain TLS: large", cost, "≤", 1.2)


def _snapshots(summary: Summary) -> Iterator[Target]:
    for name in ("large", "many"):
        for figure, bound in (("mean", 1.25), ("p99", 2)):
            cost = summary.median(f"{figure}_ms", "snapshots", name) / summary.ms("snapshots", name)
            yield Target(f"Across two snapshots, {figure} ÷ median step: {name}", cost, "≤", bound)


def _async(summary: Summary) -> Iterator[Target]:
    for transport, label in _TRANSPORTS.items():
        ours, without = (
            summary.median("mean_ms", f"async/{transport}{variant}", "many")
            for variant in ("", "+no-journal")
        )
        measure = f"Rate of eight `Async` workers ÷ that with no journal, {label}: many"
        yield Target(measure, without / ours, "≥", 0.8)


def _growth(summary: Summary) -> Iterator[Target]:
    for what, (before, after) in _GROWTH.items():
        # Models do not keep pace with each other, so one's median step says little about all.
        time = "mean_ms" if what == "models" else "ms"
        for label, field in (("Time", time), ("Server's CPU", "server_cpu_ms")):
            growth = summary.median(field, *after) / summary.median(field, *before)
            yield Target(f"{label} for ten times the {what}", growth, "≤", 12)
    # Their heartbeats cost something, so "none" is taken to be a hundredth of a core.
    cores = summary.median("server_cpu_ms", "waiting", scaling.SMALL.name) / 1e3
    yield Target(f"Server's cores while {scaling.WAITING_WORKERS} workers wait", cores, "≤", 0.01)


def _kernels(summary: Summary) -> Iterator[Target]:
    for peer, label, bound in (
        ("streaming", "Streaming loop", 0.9),
        ("torch-fused", "PyTorch fused", 1),
        ("torch-product", "PyTorch matrix product", 0.7),
    ):
        names = [name for system, name in summary.measured() if system == peer]
        if ratios := [(summary.ms(peer, n) / summary.ms("kernel", n), n) for n in names]:
            ratio, worst = min(ratios)
            yield Target(f"{label} ÷ kernel, at worst ({worst})", ratio, "≥", bound)


def _shaped(summary: Summary) -> Iterator[Target]:
    for client in ("python", "cpp"):
        share = summary.ms("shaped/plain-tcp", "large") / summary.ms(f"shaped/{client}", "large")
        yield Target(f"At 1 Gbit/s, plain TCP ÷ {SYSTEMS[f'{client}/tcp']}", share, "≥", 0.95)


def _memory(summary: Summary) -> Iterator[Target]:
    def target(label: str, system: str, name: str, copies: int) -> Target:
        bound = 1.15 * copies * WORKLOADS[name].bytes / _MIB + 150
        peak = summary.median("server_mib", system, name)
        return Target(f"Server MiB, {label}: {name}", peak, "≤", bound)

    for (transport, label), name in itertools.product(_TRANSPORTS.items(), ("large", "gpt2")):
        yield target(label, f"python/{transport}", name, 4)  # Parameters, two moments, one push.
    yield target("across snapshots", "snapshots", "large", 7)  # A snapshot pins the first three.


def _deltas(summary: Summary) -> Iterator[Target]:
    usual = deltas.USUAL
    size = summary.counts(deltas.SLOW, usual)[deltas.RECEIVED]
    yield Target(f"Bytes received for a changed weight: {usual}", size, "≤", 1.5)
    speedup = summary.ms(deltas.SLOW_WHOLE, usual) / summary.ms(deltas.SLOW, usual)
    yield Target(f"At 100 Mbit/s, the whole model ÷ an update: {usual}", speedup, "≥", 20)
    for rate in deltas.RATES:
        speedup = summary.ms(deltas.FAST_WHOLE, rate) / summary.ms(deltas.FAST, rate)
        yield Target(f"On loopback, the whole model ÷ an update: {rate}", speedup, "≥", 1)
    counts = summary.counts(deltas.CROWD, usual)
    encodings = counts[deltas.FOR_ALL] / counts[deltas.FOR_ONE]
    yield Target(f"Encodings for {deltas.SUBSCRIBERS} subscribers", encodings, "≤", 1)


def _shards(summary: Summary) -> Iterator[Target]:
    for system in ("python/tcp", "cpp/tcp"):
        one, three = (summary.ms(f"shards/{count}/{system}", "large") for count in (1, 3))
        measure = f"At 1 Gbit/s each, one server ÷ three: {SYSTEMS[system]}"
        yield Target(measure, one / three, "≥", 2.5)


def _standby(summary: Summary) -> Iterator[Target]:
    for name in CORE:
        cost = summary.ms("copies/2", name) / summary.ms("copies/1", name)
        yield Target(f"At 1 Gbit/s each, a step with a standby ÷ without: {name}", cost, "≤", 1.25)


def _stragglers(summary: Summary) -> Iterator[Target]:
    for mode, company in itertools.product(("async", "elastic"), ("straggler", "reader")):
        alone, beside = (
            summary.ms(f"pace/{mode}/{each}", stragglers.WORKLOAD) for each in ("alone", company)
        )
        measure = f"Pace with a {company} ÷ pace alone: {mode.title()}"
        yield Target(measure, alone / beside, "≥", 0.9)


def _rows(summary: Summary) -> Iterator[Target]:
    label = SYSTEMS["python/tcp"]
    speedup = summary.ms("torch-rpc/tcp", ROWS.name) / summary.ms("python/tcp", ROWS.name)
    yield Target(f"PyTorch RPC ÷ {label}: rows", speedup, "≥", 3)
    ours, theirs = (summary.ms(system, ROWS.name, "cpu_ms") for system in ("python/tcp", "fbgemm"))
    yield Target(f"CPU time of {label} ÷ FBGEMM's in process: rows", ours / theirs, "≤", 1)


def _dlrm(summary: Summary) -> Iterator[Target]:
    ours, local = (summary.ms(each, dlrm.WORKLOAD, "cpu_ms") for each in (dlrm.OURS, dlrm.LOCAL))
    yield Target("CPU time ÷ that of `nn.EmbeddingBag` in process: dlrm", ours / local, "≤", 0.7)
    counts = summary.counts(dlrm.OURS, dlrm.WORKLOAD)
    for label, bound in ((dlrm.LOOKUPS, 1), (dlrm.SENT, 20), (dlrm.RECEIVED, 20)):
        yield Target(f"{label[0].upper()}{label[1:]}: dlrm", counts[label], "≤", bound)


def _stored_tables(summary: Summary) -> Iterator[Target]:
    for device in tables.DEVICES:
        counts = summary.counts(f"checkpoint/{device}", stored_tables.CHANGED.name)
        measure = f"% of a table that a checkpoint writes after 0.1% changed: {device}"
        yield Target(measure, 100 * counts[stored_tables.WRITTEN], "≤", 2)
    before, after = (
        summary.ms("restart", each.name) for each in (stored_tables.SMALLER, stored_tables.LARGER)
    )
    yield Target("Restart to the first step, for ten times the rows: disk", after / before, "≤", 2)


def _sharded_rows(summary: Summary) -> Iterator[Target]:
    share = summary.counts("shards/3/python/tcp", ROWS.name)[tables.LEAD_SHARE]
    yield Target("% of the bytes that cross the lead of three shards: rows", 100 * share, "≤", 40)
    one, three = (summary.ms(f"shards/{count}/python/tcp", ROWS.name) for count in (1, 3))
    yield Target("At 1 Gbit/s each, one server ÷ three: rows", one / three, "≥", 2.5)


def _lookups(summary: Summary) -> Iterator[Target]:
    p99 = {b: summary.median("p99_ms", f"lookup/{b}", lookups.WORKLOAD) for b in lookups.BESIDE}
    control = p99.pop(lookups.CONTROL)
    for beside, ms in p99.items():
        measure = f"p99 of a lookup beside steps of {beside} ÷ of {lookups.CONTROL}"
        yield Target(measure, ms / control, "≤", 3)


def _compactions(summary: Summary) -> Iterator[Target]:
    name = compactions.ZIPF.name
    cpu, disk = (summary.median("mean_ms", f"tables/{device}", name) for device in tables.DEVICES)
    yield Target(f"Rate on disk ÷ on cpu, through compactions: {name}", cpu / disk, "≥", 0.6)
    for device in tables.DEVICES:
        size = summary.counts(f"tables/{device}", name)[compactions.RECENT_FILES]
        measure = f"Disk used with one recent checkpoint, less the journal ÷ the table: {device}"
        yield Target(measure, size, "≤", 2)
