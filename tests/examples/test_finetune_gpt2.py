"""The Hugging Face example. It downloads distilgpt2."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stepwell

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "finetune_gpt2.py"
STEPS = 5
TEXT = "A worker pushes its gradients, and the server steps the model and sends it back. " * 8


def losses(server, text_file, *flags):
    short = [f"--steps={STEPS}", "--batch-size=2", "--tokens=16"]
    output = subprocess.check_output(
        [sys.executable, EXAMPLE, text_file, *short, *flags],
        # One thread: OpenMP's threads spin while they wait, which is slow on a busy machine.
        env=os.environ | {"STEPWELL_ADDRESS": server.address, "OMP_NUM_THREADS": "1"},
        text=True,
        timeout=900,
    )
    return [float(loss) for loss in re.search(r"^losses: (.*)", output, re.MULTILINE)[1].split()]


def test_the_loss_falls_and_follows_the_local_optimizers(tmp_path):
    text_file = tmp_path / "text.txt"
    text_file.write_text(TEXT)

    with stepwell.serve(durability="snapshot") as server:
        client = stepwell.connect(server.address)
        local = losses(server, text_file, "--local")
        assert not client.status().models
        remote = losses(server, text_file)
        assert client.status().models["distilgpt2"].global_step == STEPS
        client.delete("distilgpt2")  # Or else the server saves a gigabyte as it stops.

    assert len(remote) == STEPS
    assert remote[-1] < remote[0] - 1
    assert remote == pytest.approx(local, abs=1e-3)
