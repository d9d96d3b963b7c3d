"""The example of a trainer with two generating processes, which checks itself."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "publish_policy.py"


def test_a_late_generator_first_serves_the_newest_version():
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("\nok ") == 2
    early, late = (
        dict(re.findall(r"version +(\d+): (\d+)", part)) for part in run.stdout.split("The late")
    )
    assert list(early) == ["1", "30", "60"]
    assert late == {"30": early["30"], "60": early["60"]}
    assert early["1"] != early["60"] == "012345678901"
