"""A table of ten times the server's memory limit, from loading to recovery."""

import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import stepwell
from stepwell import Rows, Table
from tests.python.waiting import in_background
from tests.soak import usage

pytestmark = [pytest.mark.slow, pytest.mark.release]

LIMIT = 128 << 20
DIM = 512
ROWS = 10 * LIMIT // (4 * DIM)
PERIOD = 320  # Step s takes 1 from the rows whose ids are s modulo this.
BATCH = ROWS // PERIOD
NOISE = np.random.default_rng(0).integers(1 << 20, size=(BATCH, DIM)).astype("f")
CLI = Path(os.environ["STEPWELL_SERVER"]).with_name("stepwell")


def ids_of(step):
    return np.arange(step % PERIOD, ROWS, PERIOD)


def rows_after(steps, ids):
    touches = (steps - ids % PERIOD + PERIOD - 1) // PERIOD
    return NOISE[ids // PERIOD] - touches[:, None].astype("f")


class Trainer:
    """Checks what it looks up, and notes the disk use as it goes."""

    def __init__(self, server, model):
        self.disk_uses = []
        self._server, self._model = server, model
        self._grads = np.ones((BATCH, DIM), "f")

    def train(self, done):
        while not done(step := self._model.global_step):
            ids = ids_of(step)
            assert np.array_equal(self._model.lookup("t", ids), rows_after(step, ids))
            self._model.step({"t": Rows(ids, self._grads)})
            if step % 10 == 0:
                self.disk_uses.append(usage.disk(self._server.process))


def exported_step(path):
    """Fails unless the file has every row, as one step left it."""
    with safe_open(path, "numpy") as file:
        ids, weight = file.get_tensor("t.ids"), file.get_slice("t.weight")
        step = int(file.get_tensor("t.steps").max())
        assert np.array_equal(np.sort(ids), np.arange(ROWS))
        for start in range(0, ROWS, BATCH):
            part = slice(start, start + BATCH)
            assert np.array_equal(weight[part], rows_after(step, ids[part]))
    return step


def test_it_trains_exports_one_step_and_recovers_within_the_limit(mortal_server, tmp_path):
    server = mortal_server(memory_limit=LIMIT, snapshot_every="5s")
    client = stepwell.connect(server.address, timeout=600)
    model = client.open("m", tables={"t": Table(DIM, stepwell.SGD(lr=1), device="disk")})
    for step in range(PERIOD):
        model.load_rows("t", ids_of(step), NOISE)
    trainer = Trainer(server, model)
    trainer.train(lambda step: step == PERIOD // 4)

    exported, file = threading.Event(), tmp_path / "m.safetensors"
    training = in_background(trainer.train, lambda step: exported.is_set())
    try:
        subprocess.run([CLI, "--address", server.address, "export", "m", file], check=True)
    finally:
        exported.set()
        training.result(600)
    assert PERIOD // 4 <= exported_step(file) < model.global_step - 1
    file.unlink()

    # Each pass writes the table's size to the journal and to the working copy.
    trainer.train(lambda step: step >= 2 * PERIOD)
    settled, last = max(trainer.disk_uses), model.global_step + PERIOD
    trainer.train(lambda step: step == last)
    training_peak = usage.peak_memory(server.process)

    server.kill()
    server.start()
    trainer.train(lambda step: step == last + 5)
    for step in range(0, PERIOD, 7):
        assert np.array_equal(model.lookup("t", ids_of(step)), rows_after(last + 5, ids_of(step)))
    assert client.status("m").models["m"].tables["t"].rows == ROWS
    print("MiB of memory:", training_peak >> 20, usage.peak_memory(server.process) >> 20)
    print("MiB of disk:", [use >> 20 for use in trainer.disk_uses])
    assert max(training_peak, usage.peak_memory(server.process)) < LIMIT
    client.delete("m")
    assert max(trainer.disk_uses) < min(settled + 5 * LIMIT, 60 * LIMIT)
