"""Turns results into Markdown tables and a chart."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from matplotlib import pyplot

from bench import startup, stragglers
from bench.row_workloads import FRESH, ROWS
from bench.workloads import WORKLOADS, Result

SYSTEMS = {
    "python/tcp": "Stepwell, Python, TCP",
    "python/tcp+bf16": "Stepwell, Python, TCP, bf16 wire",
    "python/tcp+journal": "Stepwell, Python, TCP, journal",
    "cpp/tcp": "Stepwell, C++, TCP",
    "cpp/tcp+journal": "Stepwell, C++, TCP, journal",
    "torch-rpc/tcp": "PyTorch RPC, TCP",
    "tensorflow/tcp": "TensorFlow, TCP",
    "python/local": "Stepwell, Python, same host",
    "python/local+journal": "Stepwell, Python, same host, journal",
    "cpp/local": "Stepwell, C++, same host",
    "cpp/local+journal": "Stepwell, C++, same host, journal",
    "torch-rpc/local": "PyTorch RPC, same host",
    "ray/local": "Ray, same host",
    "gloo": "gloo all-reduce, two workers",
    "plain-tcp": "Plain TCP, the bytes alone",
    "fsync": "Plain write and fsync",
}
_PEERS = {"tcp": ("torch-rpc/tcp", "tensorflow/tcp"), "local": ("torch-rpc/local", "ray/local")}
_SPEEDUPS = {
    "python/tcp": {"large": 1.1, "many": 2.5, "tiny": 3},
    "python/tcp+bf16": {"large": 1.7},
    "cpp/tcp": {"large": 1.25, "many": 4, "tiny": 6},
    "python/local": {"large": 1.5, "many": 4},
}
_COLUMNS = (*WORKLOADS, ROWS.name)
_MIB = 1 << 20

# What is measured, its value, and the least (≥) or the most (≤) that it should be.
Target = tuple[str, float, str, float]


class Report:
    def __init__(self, results: Iterable[Result]) -> None:
        self._runs: dict[tuple[str, str], list[Result]] = {}
        for result in results:
            self._runs.setdefault((result.system, result.workload), []).append(result)

    def ms(self, system: str, workload: str) -> float:
        return self._median("ms", system, workload)

    def peak(self, system: str, workload: str) -> float:
        return self._median("server_mib", system, workload)

    def _median(self, field: str, system: str, workload: str) -> float:
        """Over the rounds. NaN if it was not measured."""
        values = [getattr(run, field) for run in self._runs.get((system, workload), ())]
        return statistics.median(values) if values and None not in values else math.nan

    def markdown(self) -> str:
        steps = [
            [
                label,
                *(_figure(self.ms(system, name)) for name in _COLUMNS),
                _figure(self.peak(system, "large")),
            ]
            for system, label in SYSTEMS.items()
        ]
        others = [
            [system, workload, _figure(self.ms(system, workload))]
            for system, workload in self._runs
            if system.startswith(("workers/", "shaped/", "shards/", "pace/", "tables/", "wrapper/"))
        ]
        return "\n".join(
            [
                _table(["ms a step", *_COLUMNS, "Server MiB, large"], steps),
                _table(["Measure", "Result", "Target", "Met"], list(self._target_rows())),
                _table(["Run", "Workload", "ms a step"], others),
            ]
        )

    def chart(self, path: Path) -> None:
        names = ("large", "many", "tiny")
        systems = [system for system in SYSTEMS if "/" in system and "+" not in system]
        figure, axes = pyplot.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
        for axis, name in zip(axes, names, strict=True):
            colours = ["#1f6feb" if s.startswith(("python", "cpp")) else "#9aa0a6" for s in systems]
            times = [self.ms(system, name) for system in systems]
            bars = axis.barh([SYSTEMS[system] for system in systems], times, color=colours)
            axis.bar_label(bars, [_figure(time) for time in times], padding=2, fontsize=8)
            axis.set(title=name, xlabel="ms a step", xlim=(0, 1.2 * max(times)))
            axis.spines[["top", "right"]].set_visible(False)
        axes[0].invert_yaxis()
        figure.savefig(path, dpi=110)

    def _target_rows(self) -> Iterator[list[str]]:
        for measure, value, relation, bound in self._targets():
            if not math.isnan(value):
                met = value >= bound if relation == "≥" else value <= bound
                yield [measure, _figure(value), f"{relation} {bound:g}", "yes" if met else "**no**"]

    def _targets(self) -> Iterator[Target]:
        ms = self.ms
        for system, bounds in _SPEEDUPS.items():
            peers = _PEERS["local" if "local" in system else "tcp"]
            for name, bound in bounds.items():
                speedup = min(ms(peer, name) for peer in peers) / ms(system, name)
                yield f"Fastest peer ÷ {SYSTEMS[system]}: {name}", speedup, "≥", bound
        speedup = ms("torch-rpc/tcp", ROWS.name) / ms("python/tcp", ROWS.name)
        yield f"PyTorch RPC ÷ {SYSTEMS['python/tcp']}: rows", speedup, "≥", 2
        for transport, name in itertools.product(("tcp", "local"), ("large", "many", "tiny")):
            plain, wrapped = (ms(f"wrapper/{transport}/{c}", name) for c in ("model", "pytorch"))
            allowed = 1.1 + (0.1 + len(WORKLOADS[name].sizes) / 1000) / plain
            measure = f"`RemoteOptimizer.step` ÷ `Model.step`, {transport}: {name}"
            yield measure, wrapped / plain, "≤", round(allowed, 2)
        for transport in ("tcp", "local"):
            added = self._median("worker_mib", f"wrapper/{transport}/pytorch", "large")
            share = added * _MIB / WORKLOADS["large"].bytes
            yield f"Memory that wrapping adds ÷ the model, {transport}: large", share, "≤", 0.25
        for workload in FRESH:
            share = ms("tables/cpu", workload.name) / ms("tables/disk", workload.name)
            yield f"Rate on disk ÷ rate on cpu: {workload.name}", share, "≥", 0.5
        for name in ("large", "many", "tiny"):
            cost = (ms("cpp/tcp+journal", name) - ms("cpp/tcp", name)) / ms("fsync", name)
            yield f"Time that the journal adds ÷ write and fsync: {name}", cost, "≤", 1.2
        for client in ("python", "cpp"):
            share = ms("shaped/plain-tcp", "large") / ms(f"shaped/{client}", "large")
            yield f"At 1 Gbit/s, plain TCP ÷ {SYSTEMS[f'{client}/tcp']}", share, "≥", 0.9
        for system in ("python/tcp", "python/tcp+journal", "cpp/tcp", "cpp/tcp+journal"):
            speedup = ms(f"shards/1/{system}", "large") / ms(f"shards/3/{system}", "large")
            yield f"At 1 Gbit/s each, one server ÷ three: {SYSTEMS[system]}", speedup, "≥", 2.5

        for mode in ("async", "elastic"):
            alone = ms(f"pace/{mode}/alone", stragglers.WORKLOAD)
            for company in ("straggler", "reader"):
                pace = alone / ms(f"pace/{mode}/{company}", stragglers.WORKLOAD)
                yield f"Pace with a {company} ÷ pace alone: {mode.title()}", pace, "≥", 0.9

        for name in ("large", "many"):
            tail = self._median("p99_ms", "snapshotting", name) / ms("quiet", name)
            yield f"p99 step during snapshots ÷ median step: {name}", tail, "≤", 2
        late = ms("paused", "tiny") - ms("quiet", "tiny")
        yield "ms that a 2 s pause adds to the next step", late, "≤", 5

        few, many = (ms("startup", name) for name in startup.WORKLOADS)
        yield "Time until ready with 100 stored models ÷ with one", many / few, "≤", 2

        for name in ("large", "gpt2"):
            held = 4 * WORKLOADS[name].bytes / _MIB  # Parameters, two moments and one push.
            peak = max(self.peak("python/tcp", name), self.peak("python/local", name))
            yield f"Server MiB: {name}", peak, "≤", round(1.15 * held + 150)
        for what, growth in (
            ("model", ms("scaling", "large") / ms("scaling", "large/10")),
            ("tensors", ms("scaling", "many*10") / ms("scaling", "many")),
            ("rows", ms("python/tcp", ROWS.name) / ms("scaling", "rows/10")),
            ("workers", ms("workers/60", "many") / ms("workers/6", "many")),
        ):
            yield f"Time for ten times the {what}", growth, "≤", 12

        for peer, label, bound in (
            ("streaming", "Streaming loop", 0.9),
            ("torch-fused", "PyTorch fused", 1),
        ):
            ratios = [
                (ms(peer, n) / ms("kernel", n), n) for system, n in self._runs if system == peer
            ]
            if ratios:
                ratio, worst = min(ratios)
                yield f"{label} ÷ kernel, at worst ({worst})", ratio, "≥", bound


def _figure(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
