"""Runs the programs that `scripts/setup --extras` installs."""

import os
import time
from pathlib import Path

from tests.python.waiting import run_command

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
TOOLS = ROOT / ".cache" / "deploy-tools" / "bin"


def run(*command, env=None, timeout=600, **options):
    """Returns the output of a command that must succeed. `env` adds to the environment."""
    result = run_command(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
