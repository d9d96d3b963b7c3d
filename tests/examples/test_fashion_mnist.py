"""The CNN example, under torchrun with two workers."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stepwell

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "fashion_mnist.py"
STEPS = 150
PATIENCE = 600  # Seconds. Only a hang takes this long.
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


class Job:
    """One run of the example."""

    def __init__(self, client, name, log):
        self._client = client
        self._name = name
        self._log = log
        with log.open("w") as file:
            self._torchrun = subprocess.Popen(
                [*TORCHRUN, EXAMPLE, f"--name={name}", f"--steps={STEPS}"],
                env=os.environ | {"STEPWELL_ADDRESS": client.address},
                stdout=file,
                stderr=file,
            )

    def step(self):
        model = self._client.status().models.get(self._name)
        return model.global_step if model else 0

    def wait_for_step(self, step):
        deadline = time.monotonic() + PATIENCE
        while self.step() < step:
            assert self._torchrun.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.01)

    def kill_a_worker(self):
        import psutil

        children = psutil.Process(self._torchrun.pid).children()
        (worker,) = (child for child in children if child.environ().get("RANK") == "1")
        worker.kill()

    def finish(self):
        """Waits for a clean end, and returns all that was printed."""
        assert self._torchrun.wait(PATIENCE) == 0, self._log.read_text()
        return self._log.read_text()

    def close(self):
        self._torchrun.terminate()  # And not kill(), so that it takes its workers with it.
        self._torchrun.wait()


def hashes(output):
    return dict(re.findall(r"worker (\d): hash ([0-9a-f]{16})", output))


def test_killing_the_server_and_a_worker_changes_no_bit(mortal_server, tmp_path):
    server = mortal_server()
    client = stepwell.connect(server.address)

    with contextlib.closing(Job(client, "calm", tmp_path / "calm.log")) as job:
        calm = job.finish()
    assert float(re.search(r"test accuracy ([\d.]+)%", calm)[1]) > 80
    assert hashes(calm)["0"] == hashes(calm)["1"]

    with contextlib.closing(Job(client, "stormy", tmp_path / "stormy.log")) as job:
        job.wait_for_step(STEPS // 5)
        server.kill()
        server.start()
        job.wait_for_step(job.step() + STEPS // 5)
        job.kill_a_worker()
        stormy = job.finish()

    resumed_at = [int(step) for step in re.findall(r"resumed stormy at step (\d+)", stormy)]
    assert len(resumed_at) == 2, "torchrun should have restarted both workers"
    assert max(resumed_at) < STEPS, "the kills should have come in mid-run"
    assert hashes(stormy) == hashes(calm)
