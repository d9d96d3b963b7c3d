"""Trains an MLP in plain JAX to tell three spirals apart.

    python examples/jax/spirals.py
    WORLD_SIZE=2 RANK=0 python examples/jax/spirals.py     # and RANK=1, on any machine

Kill any worker at any moment and start it again: the job ends on the same bits.
"""

import argparse
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import stepwell
import stepwell.jax

CLASSES = 3
POINTS = 1200
BATCH = 60  # Over all workers.
BATCHES = POINTS // BATCH  # In an epoch.
WARMUP = 10
LR = 0.02
WEIGHT_DECAY = 0.01
MAX_NORM = 1.0


class Dense(NamedTuple):
    w: jax.Array
    b: jax.Array


def make_data() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    labels, radii = random.integers(CLASSES, size=POINTS), random.uniform(0.1, 1, POINTS)
    angles = 2 * np.pi * labels / CLASSES + 4 * radii + random.normal(0, 0.15, POINTS)
    points = 2 * radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return points.astype(np.float32), labels


def make_params() -> list[Dense]:
    random = np.random.default_rng(1)
    return [
        Dense(jnp.asarray(random.normal(0, m**-0.5, (m, n))), jnp.asarray(np.zeros(n)))
        for m, n in itertools.pairwise([2, 32, 32, CLASSES])
    ]


@jax.jit
def predict(params: list[Dense], points: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        points = jnp.tanh(points @ layer.w + layer.b)
    return points @ params[-1].w + params[-1].b


@jax.jit
@jax.value_and_grad
def loss_and_gradient(params: list[Dense], points: jax.Array, labels: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(predict(params, points))
    return -jnp.take_along_axis(logs, labels[:, None], axis=1).mean()


def batch_at(step: int) -> np.ndarray:
    """The positions of a step's points. They depend on nothing that a restart would lose."""
    epoch, number = divmod(step, BATCHES)
    return np.random.default_rng(epoch).permutation(POINTS)[number * BATCH : (number + 1) * BATCH]


def train(
    client: stepwell.Client,
    name: str,
    epochs: int,
    rank: int = 0,
    workers: int = 1,
    report: Callable[[str], None] = print,
) -> list[Dense]:
    points, labels = make_data()
    params, steps = make_params(), epochs * BATCHES
    biases = [key for key, leaf in stepwell.jax.named(params).items() if leaf.ndim == 1]
    with stepwell.jax.open(
        client,
        name,
        params,
        optimizer=stepwell.AdamW(lr=LR, weight_decay=WEIGHT_DECAY),
        groups=[{"params": biases, "weight_decay": 0}],
        clip=stepwell.ClipNorm(MAX_NORM),
        schedule=stepwell.CosineLR(steps - WARMUP, warmup=WARMUP),
        mode=stepwell.Sync(workers),
        worker=rank,
    ) as model:
        params = model.params  # The server's, if the job is being resumed.
        while model.global_step < steps:
            mine = batch_at(model.global_step)[rank::workers]
            loss, grads = loss_and_gradient(params, points[mine], labels[mine])
            params = model.step(grads, weight=len(mine), scalars={"loss": loss})
            if model.last_reply and model.global_step % 10 == 0:
                report(f"step {model.global_step}: loss {model.last_reply.scalars['loss']:.4f}")
    report(f"accuracy {np.mean(np.argmax(np.asarray(predict(params, points)), 1) == labels):.1%}")
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains an MLP as one worker of a job.")
    parser.add_argument("--name", default="spirals", help="the model's name on the server")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    train(stepwell.connect(), args.name, args.epochs, rank, workers)


if __name__ == "__main__":
    main()
