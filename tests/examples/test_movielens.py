"""The recommender example, with two workers and without a server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "movielens.py"


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, EXAMPLE, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_two_workers_match_the_model_that_is_trained_locally(client, name):
    job = {"STEPWELL_ADDRESS": client.address, "WORLD_SIZE": "2"}
    runs = [start("--local"), *(start(f"--name={name}", RANK=rank, **job) for rank in "01")]
    try:
        outputs = [run.communicate(timeout=600)[0] for run in runs]
    finally:
        for run in runs:
            run.kill()
    assert [run.returncode for run in runs] == [0, 0, 0]

    (local, guessing), (served, _) = (
        map(float, re.findall(r"\d\.\d+", output)) for output in outputs[:2]
    )
    assert local < 0.85 * guessing
    assert served == pytest.approx(local, abs=0.005)
    assert client.status(name).models[name].last_step.contributors == ["0", "1"]
