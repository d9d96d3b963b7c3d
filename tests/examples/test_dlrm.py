"""The DLRM example, which checks itself."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "dlrm.py"


def test_a_served_copy_follows_training_through_the_death_of_a_shard():
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("\nok ") == 3
    trained, _, guessing = map(float, re.findall(r"\d\.\d+", run.stdout))
    assert trained < 0.85 * guessing
