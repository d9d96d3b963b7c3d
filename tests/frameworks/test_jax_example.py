"""The JAX example follows optax, and survives a kill."""

import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "jax" / "spirals.py"
EPOCHS = 4


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("spirals", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def with_optax(example):
    """The parameters that the same job ends on without Stepwell."""
    import jax
    import optax

    lr, warmup, steps = example.LR, example.WARMUP, EPOCHS * example.BATCHES
    rates = optax.join_schedules(
        [
            optax.linear_schedule(lr / warmup, lr, warmup - 1),
            optax.cosine_decay_schedule(lr, steps - warmup),
        ],
        [warmup],
    )
    params = example.make_params()
    decayed = jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    optimizer = optax.chain(
        optax.clip_by_global_norm(example.MAX_NORM),
        optax.adamw(rates, weight_decay=example.WEIGHT_DECAY, mask=decayed),
    )

    @jax.jit
    def step(params, state, points, labels):
        _, grads = example.loss_and_gradient(params, points, labels)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state, (points, labels) = optimizer.init(params), example.make_data()
    for batch in map(example.batch_at, range(steps)):
        params, state = step(params, state, points[batch], labels[batch])
    return params


def train(example, client, name, workers):
    with ThreadPoolExecutor(workers) as pool:
        ranks = range(workers)
        return list(pool.map(lambda r: example.train(client, name, EPOCHS, r, workers), ranks))


@pytest.mark.parametrize("workers", [1, 2])
def test_it_follows_optax(example, with_optax, client, name, workers):
    for params in train(example, client, name, workers):
        for layer, expected in zip(params, with_optax, strict=True):
            np.testing.assert_allclose(layer.w, expected.w, rtol=0, atol=5e-5)
            np.testing.assert_allclose(layer.b, expected.b, rtol=0, atol=5e-5)


def test_a_worker_that_is_killed_in_mid_epoch_changes_no_bit(
    example, server, client, new_name, tmp_path
):
    undisturbed, name = new_name(), new_name()
    train(example, client, undisturbed, workers=2)
    processes = []

    def start():
        folder = tmp_path / str(len(processes))
        folder.mkdir()
        settings = {"STEPWELL_ADDRESS": server.address, "WORLD_SIZE": "2", "RANK": "1"}
        command = [sys.executable, EXAMPLE, "--name", name, "--epochs", str(EPOCHS)]
        processes.append(
            subprocess.Popen(
                command, cwd=folder, env=os.environ | settings, stdout=subprocess.PIPE, text=True
            )
        )

    def replace_the_other_worker(line):
        if line.startswith("step 30:"):  # It can be no further, as this worker has yet to push.
            processes[0].kill()
            processes[0].communicate()
            start()

    try:
        start()
        example.train(client, name, EPOCHS, 0, 2, report=replace_the_other_worker)
        output, _ = processes[1].communicate(timeout=120)
    finally:
        for process in processes:
            process.kill()

    assert processes[1].returncode == 0
    assert output.startswith("step 40:")
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 95
    ours, theirs = (client.read(each).params for each in (name, undisturbed))
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}
