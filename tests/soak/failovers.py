"""Failovers lose nothing acknowledged, repeat nothing, and show no reader a step that is undone.

Each group of servers runs in a network of its own, with a real arbiter. A group that fails leaves
its logs in `build/soak-failovers`.
"""

import collections
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time

from tests.faults.job import ROOT

#: Each is an arbiter, the shards, the copies of each, and how many failovers to make.
ALL_GROUPS = [
    *[("etcd", 3, 2, 100)] * 2,
    *[("etcd", 1, 2, 170)] * 4,
    ("etcd", 1, 3, 120),
    ("kubernetes", 1, 2, 60),
]
SHORT_GROUPS = [("etcd", 1, 2, 4)]
LOGS = ROOT / "build" / "soak-failovers"
_SET_UP = 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && exec "$@"'


def start_group(folder, seed, group):
    folder.mkdir()
    command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() != 0 else [])]
    command += ["sh", "-c", _SET_UP, "sh", sys.executable, "-m", "tests.soak.failovers_group"]
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    direct["GRPC_VERBOSITY"] = "ERROR"  # It would log each connection that a server closes.
    command += map(str, [folder, seed, *group])
    # Linux shares the processor out by session, and each server has one of its own.
    return subprocess.Popen(command, cwd=ROOT, env=direct, start_new_session=True)


def keep_logs(folder):
    kept = LOGS / f"{time.strftime('%H%M%S')}-seed-{folder.name}"
    kept.mkdir(parents=True)
    for log in folder.glob("*.log"):
        shutil.copy(log, kept)
    return kept


def run_groups(folder, seed, groups):
    """Side by side, since a group mostly waits. Returns what each reports."""
    folders = [folder / str(1000 * seed + number) for number in range(len(groups))]
    processes = []
    try:
        for own, group in zip(folders, groups, strict=True):
            processes.append(start_group(own, own.name, group))
        failures = [
            f"the group {group} failed; its logs are in {keep_logs(own)}"
            for own, group, process in zip(folders, groups, processes, strict=True)
            if process.wait() != 0
        ]
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    assert not failures, "\n".join(failures)
    return [json.loads((own / "report.json").read_text()) for own in folders]


def run(folder, seed, short):
    reports = run_groups(folder, seed, SHORT_GROUPS if short else ALL_GROUPS)
    counts = sum((collections.Counter(each["counts"]) for each in reports), collections.Counter())
    assert short or counts["failovers on etcd"] >= 1000
    pauses = sorted(itertools.chain.from_iterable(each["pauses"] for each in reports))
    return {
        **dict(sorted(counts.items())),
        "seconds from a fault to the next step, median": f"{statistics.median(pauses):.2f}",
        "seconds from a fault to the next step, longest": f"{pauses[-1]:.2f}",
    }
