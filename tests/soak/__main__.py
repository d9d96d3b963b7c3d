"""Runs campaigns and prints their counts. `scripts/soak` describes the options."""

import argparse
import importlib
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

#: Each is a module, whose `run(folder, seed, short)` returns its counts or raises.
CAMPAIGNS = (
    "kills",
    "failovers",
    "schedules",
    "damage",
    "scale",
    "limits",
    "scripts",
    "steady",
    "large_table",
    "fuzz",
)
#: Even in its short form each has a program to build, so --short runs it only by name.
SLOW_TO_START = ("schedules", "fuzz")


def passes(name, seed, short):
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f"soak-{name}-") as folder:
        try:
            counts = importlib.import_module(f"tests.soak.{name}").run(Path(folder), seed, short)
        except Exception:
            traceback.print_exc()
            print(f"{name}: FAILED with seed {seed}", flush=True)
            return False
    print(f"{name}: passed with seed {seed} in {time.monotonic() - began:.0f} s")
    for what, count in counts.items():
        print(f"  {what}: {count}", flush=True)
    return True


def passes_apart(name, seed, short):
    """In a process of its own, since each has one fork server, and campaigns set theirs up."""
    command = [sys.executable, "-m", "tests.soak", f"--seed={seed}", *["--short"] * short, name]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return process.wait() == 0
        finally:
            process.terminate()
            process.wait()


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("campaigns", nargs="*", metavar="CAMPAIGN")
    options = parser.parse_args()
    if unknown := [name for name in options.campaigns if name not in CAMPAIGNS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(CAMPAIGNS)}")
    if options.seed < 0:
        parser.error("the seed must not be negative")
    if not __debug__:
        parser.error("the checks are assertions, so unset PYTHONOPTIMIZE")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers are stopped.
    usual = [name for name in CAMPAIGNS if not (options.short and name in SLOW_TO_START)]
    names = options.campaigns or usual
    check = passes if len(names) == 1 else passes_apart
    results = [check(name, options.seed, options.short) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
