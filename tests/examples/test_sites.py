"""The example of three sites, one of which is killed and restarted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "compare_modes.sh"


def test_diloco_is_within_a_point_of_sync_on_a_fiftieth_of_the_bytes():
    output = subprocess.check_output(
        [EXAMPLE, "--modes", "sync", "diloco", "--rate", "1gbit"],
        env=os.environ | {"PYTHON": sys.executable},
        text=True,
        timeout=600,
    )
    rows = re.findall(r"\| (\w+) \| ([\d.]+)% \| [\d.]+ \| ([\d.]+) \|", output)
    accuracy = {mode: float(percent) for mode, percent, _ in rows}
    traffic = {mode: float(megabytes) for mode, _, megabytes in rows}

    assert accuracy["Sync"] > 85
    assert accuracy["DiLoCo"] >= accuracy["Sync"] - 1
    assert 0 < 50 * traffic["DiLoCo"] <= traffic["Sync"]
    back, end = re.search(r"diloco: site 2 trained from step (\d+) to (\d+)", output).groups()
    assert 0 < int(back) < int(end), "the site should have come back in mid-run"
