"""The example of three sites, one of which is killed and restarted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "compare_modes.sh"


def compare(*modes):
    return subprocess.check_output(
        [EXAMPLE, "--modes", *modes, "--rate", "1gbit"],
        env=os.environ | {"PYTHON": sys.executable},
        text=True,
        timeout=600,
    )


def test_diloco_is_within_a_point_of_sync_on_a_fiftieth_of_the_bytes():
    output = compare("sync", "diloco")
    rows = re.findall(r"\| (\w+) \| ([\d.]+)% \| [\d.]+ \| ([\d.]+) \|", output)
    accuracy = {mode: float(percent) for mode, percent, _ in rows}
    traffic = {mode: float(megabytes) for mode, _, megabytes in rows}

    assert accuracy["Sync"] > 85
    assert accuracy["DiLoCo"] >= accuracy["Sync"] - 1
    assert 0 < 50 * traffic["DiLoCo"] <= traffic["Sync"]
    back, end = re.search(r"diloco: site 2 trained from step (\d+) to (\d+)", output).groups()
    assert 0 < int(back) < int(end), "the site should have come back in mid-run"


@pytest.mark.release
def test_top_k_is_within_a_point_of_float32_on_an_eightieth_of_the_upload():
    output = compare("float32", "topk")
    rows = re.findall(r"\| ([\d.]+)% \| [\d.]+ \| [\d.]+ \| ([\d.]+) \| ([\d.]+) \|", output)
    (dense_accuracy, dense_up, dense_down), (accuracy, up, down) = (map(float, r) for r in rows)
    initial = float(re.search(r"([\d.]+) MB are the initial values", output)[1])

    assert dense_accuracy > 85
    assert accuracy >= dense_accuracy - 1
    assert 0 < 80 * (up - initial) <= dense_up - initial
    assert 0 < 15 * down <= dense_down
    back, end = re.search(r"topk: site 2 trained from step (\d+) to (\d+)", output).groups()
    assert 0 < int(back) < int(end), "the site should have come back in mid-run"
