"""The Hugging Face example, with two workers. It downloads distilgpt2."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stepwell

pytestmark = [pytest.mark.slow, pytest.mark.release]

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "finetune_gpt2.py"
STEPS = 6
PATIENCE = 900  # Seconds. Only a hang takes this long.
TEXT = "A worker pushes its gradients, and the server steps the model and sends it back. " * 16
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def finetune(client, folder, *flags, kill_at=None):
    """Returns the losses, and a digest of the weights. After a kill, torchrun restarts both."""
    import psutil

    text, log = folder / "text.txt", folder / "log"
    text.write_text(TEXT)
    short = [f"--steps={STEPS}", "--batch-size=1", "--tokens=16"]
    # One thread: OpenMP's threads spin while they wait, which is slow on a busy machine.
    env = {"STEPWELL_ADDRESS": client.address, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # Or else restarted workers may find their old addresses in torchrun's store.
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with log.open("w") as file:
        torchrun = subprocess.Popen(
            [*TORCHRUN, EXAMPLE, text, *short, *flags],
            env=os.environ | env,
            stdout=file,
            stderr=file,
        )
    try:
        if kill_at:
            while step_of(client) < kill_at:
                assert torchrun.poll() is None, log.read_text()
                time.sleep(0.02)
            psutil.Process(torchrun.pid).children()[0].kill()
        assert torchrun.wait(PATIENCE) == 0, log.read_text()
    finally:
        torchrun.terminate()
    output = log.read_text()
    if kill_at:
        assert int(re.search(r"resumed distilgpt2 at step (\d+)", output)[1]) < STEPS
    losses = [float(loss) for loss in re.search(r"losses: (.*)", output)[1].split()]
    return losses, re.search(r"weights: (\w+)", output)[1]


def step_of(client):
    model = client.status().models.get("distilgpt2")
    return model.global_step if model else 0


@pytest.mark.parametrize("flags", [["--lora"], []], ids=["lora", "whole"])
def test_it_follows_the_stock_trainer_and_survives_a_kill(tmp_path, flags):
    with stepwell.serve(durability="snapshot") as server:
        client = stepwell.connect(server.address)
        local, _ = finetune(client, tmp_path, "--local", *flags)
        assert not client.status().models
        results = []
        for kill_at in (None, 2):
            results.append(finetune(client, tmp_path, *flags, kill_at=kill_at))
            assert step_of(client) == STEPS
            client.delete("distilgpt2")

    undisturbed, killed = results
    assert killed == undisturbed
    assert undisturbed[0] == pytest.approx(local, abs=1e-3)
    assert len(local) == STEPS
