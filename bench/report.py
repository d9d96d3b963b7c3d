"""Turns results into Markdown tables and a chart."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import pyplot

from bench import deltas, operations
from bench.row_workloads import ROWS, ROWWISE
from bench.summary import Summary
from bench.systems import OURS, PEERS, SYSTEMS
from bench.targets import targets
from bench.workloads import CORE, WORKLOADS

_COLUMNS = (*WORKLOADS, ROWS.name, ROWWISE.name)
_KERNELS = ("kernel", "streaming", "torch-fused", "torch-product")


def markdown(summary: Summary) -> str:
    special = (_operations, _delta_sizes, _delta_times, _cpu_times)
    tables = (part(summary) for part in (_steps, _speedups, _targets, *special, _others, _counts))
    return "\n".join(table for table in tables if table)


def chart(summary: Summary, path: Path) -> None:
    """Stepwell with default settings, beside the peers."""
    systems = [system for system in OURS | PEERS if (system, CORE[0]) in summary.measured()]
    systems.sort(key=lambda system: system.endswith("/tcp"))
    colours = ["#1f6feb" if system in OURS else "#9aa0a6" for system in systems]
    figure, axes = pyplot.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
    for axis, name in zip(axes, CORE, strict=True):
        times = [summary.ms(system, name) for system in systems]
        bars = axis.barh([SYSTEMS[system] for system in systems], times, color=colours)
        axis.bar_label(bars, [_figure(time) for time in times], padding=2, fontsize=8)
        axis.set(title=name, xlabel="ms a step", xlim=(0, 1.2 * max(times)))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def _steps(summary: Summary) -> str:
    rows = [
        [
            label,
            *(_figure(summary.ms(system, name)) for name in _COLUMNS),
            _figure(summary.median("server_mib", system, "large")),
        ]
        for system, label in SYSTEMS.items()
    ]
    return _table(["ms a step (a peer's best round)", *_COLUMNS, "Server MiB, large"], rows)


def _speedups(summary: Summary) -> str:
    rows = [
        [label, *(_figure(summary.speedup(system, name)) for name in _COLUMNS)]
        for system, label in OURS.items()
    ]
    return _table(["Fastest peer's best round ÷ our median round", *_COLUMNS], rows)


def _targets(summary: Summary) -> str:
    rows = [
        [
            target.measure,
            _figure(target.value),
            f"{target.relation} {float(_figure(target.bound)):g}",
            "yes" if target.met else "**no**",
        ]
        for target in targets(summary)
    ]
    return _table(["Measure", "Result", "Target", "Met"], rows)


def _operations(summary: Summary) -> str:
    rows = [
        [label, *(_figure(summary.ms(f"operation/{key}", name)) for name in operations.NAMES)]
        for key, label in operations.OPERATIONS.items()
    ]
    return _table(["ms", *operations.NAMES], rows)


def _delta_sizes(summary: Summary) -> str:
    labels = (deltas.CHANGED, *deltas.SIZES)
    rows = [
        [rate, *(_figure(summary.counts(deltas.SLOW, rate)[label]) for label in labels)]
        for rate in deltas.RATES
    ]
    return _table(["Bytes for a changed weight, by rate", *labels], rows)


def _delta_times(summary: Summary) -> str:
    rows = [
        [label, *(_figure(summary.ms(system, rate)) for rate in deltas.RATES)]
        for system, label in deltas.TIMES.items()
    ]
    return _table(["ms, by rate", *deltas.RATES], rows)


def _cpu_times(summary: Summary) -> str:
    fields = ("worker_cpu_ms", "server_cpu_ms", "cpu_ms")
    rows = [
        [
            f"{SYSTEMS.get(system, system)}: {workload}",
            *(_figure(summary.ms(system, workload, field)) for field in fields),
        ]
        for system, workload in summary.measured()
        if not math.isnan(summary.ms(system, workload, "cpu_ms"))
    ]
    return _table(["CPU ms a step", "Worker", "Server", "Both"], rows)


def _counts(summary: Summary) -> str:
    rows = [
        [system, workload, label, _figure(value)]
        for system, workload in summary.measured()
        for label, value in summary.counts(system, workload).items()
        if system != deltas.SLOW
    ]
    return _table(["Run", "Workload", "Count", "Value"], rows)


def _others(summary: Summary) -> str:
    fields = ("ms", "mean_ms", "p99_ms", "server_cpu_ms")
    rows = [
        [system, workload, *(_figure(summary.median(field, system, workload)) for field in fields)]
        for system, workload in summary.measured()
        if system not in (*SYSTEMS, *_KERNELS, *deltas.TIMES)
        and not system.startswith("operation/")
    ]
    return _table(["Run", "Workload", "ms a step", "Mean", "p99", "Server's CPU ms"], rows)


def _figure(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the rows and the columns in which nothing was measured."""
    rows = [row for row in rows if any(row[1:])]
    if not rows:
        return ""
    kept = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line[column] for column in kept)} |\n" for line in lines)
