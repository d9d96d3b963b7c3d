"""Draws docs/images/status.png from real jobs: `.venv/bin/python -m tests.telemetry.screenshot`."""

import math
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import stepwell
from tests.cluster import Cluster
from tests.telemetry import jobs
from tests.telemetry.tools import ROOT, chromium, until

SIZES = {"hidden": (256, 1024), "output": (1024, 10)}
STEPS = 150


def train(client, rank):
    """One of four workers that teach an MLP a random rule. Worker 2 has a slower machine."""
    shared = np.random.default_rng(0)
    rule = shared.normal(size=(16, 10))
    params = {name: shared.normal(size=size) / size[0] ** 0.5 for name, size in SIZES.items()}
    params = {name: values.astype(np.float32) for name, values in params.items()}
    options = {"optimizer": stepwell.AdamW(), "mode": stepwell.Sync(4), "worker": str(rank)}
    model = client.open("classifier", params, **options)
    random = np.random.default_rng(1 + rank)
    while True:
        x = random.normal(size=(64, 256)).astype(np.float32)
        labels = np.eye(10, dtype=np.float32)[(x[:, :16] @ rule).argmax(1)]
        hidden = np.maximum(x @ model.params["hidden"], 0)
        odds = np.exp(hidden @ model.params["output"])
        odds /= odds.sum(1, keepdims=True)
        error = (odds - labels) / len(x)
        grads = {"output": hidden.T @ error}
        grads["hidden"] = x.T @ (error @ model.params["output"].T * (hidden > 0))
        scalars = {"loss": -np.log((odds * labels).sum(1)).mean()}
        scalars["accuracy"] = np.mean(odds.argmax(1) == labels.argmax(1))
        time.sleep(0.3 if rank == 2 and model.global_step > STEPS * 0.6 else 0.05)
        lr = 1e-3 * (1 + math.cos(model.global_step / STEPS))
        try:
            model.step(grads, lr=lr, scalars=scalars)
        except stepwell.Error:
            return


def main(folder):
    os.environ.setdefault("STEPWELL_SERVER", str(ROOT / "build/bin/stepwell-server"))
    cluster = Cluster(folder, 3, memory_limit="128MiB", snapshot_every="10s").start()
    try:
        client = stepwell.connect(cluster.address)
        for rank in range(4):
            threading.Thread(target=train, args=(client, rank), daemon=True).start()
        reader = client.read("classifier", wait=True)
        for step, name in (STEPS // 5, "warmed-up"), (STEPS // 2, "epoch-1"), (STEPS, "epoch-2"):
            reader.pull(after=step - 1)
            client.checkpoint("classifier", name)
        with jobs.forming(client, "fine-tune"), chromium(folder) as browser:
            browser.open(f"http://{cluster.servers[0].admin_address}/")
            browser.resize(1280, 600)
            until(lambda: len(browser.texts(".model")) == 2)
            browser.resize(1280, browser.run("return document.body.scrollHeight"))
            (ROOT / "docs/images/status.png").write_bytes(browser.screenshot())
        client.delete("classifier")
    finally:
        cluster.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
