"""What a server uses, as the kernel counts it."""

import contextlib
import os
from pathlib import Path

from bench.servers import disk_bytes

MIB = 1 << 20


def _status(server, field):
    return int(Path(f"/proc/{server.pid}/status").read_text().split(f"{field}:")[1].split()[0])


def memory(server):
    return _status(server, "VmRSS") << 10


def peak_memory(server):
    return _status(server, "VmHWM") << 10


def threads(server):
    return _status(server, "Threads")


def descriptors(server):
    return len(os.listdir(f"/proc/{server.pid}/fd"))


def cpu_seconds(server):
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def wake_ups(server):
    """By thread, how often it has gone to sleep. A busy machine does not add to that."""
    counts = {}
    for task in Path(f"/proc/{server.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            after = (task / "status").read_text().split("\nvoluntary_ctxt_switches:")[1]
            counts[task.name] = int(after.split()[0])
    return counts


def disk(server):
    return disk_bytes(server.data_dir)
