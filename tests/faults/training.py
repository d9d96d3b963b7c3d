"""The seeded job that every fault test runs, and what it gives when nothing goes wrong."""

import hashlib

import numpy as np

import stepwell
from tests.python.waiting import PATIENCE, in_background

MODEL = "job"
WORKERS = 2
SIZES = {"spanning": 200_000, "small": 7}
LR = 0.01
MAX_NORM = 1.0  # Far below the norm of any gradient, so that every step needs every shard's sums.


def _noise(*seed):
    random = np.random.default_rng(seed)
    return {name: random.random(size, np.float32) - 0.5 for name, size in SIZES.items()}


def initial():
    return _noise(1)


def gradients(params, step, rank):
    """They depend on the parameters, so that one wrong download spoils every later step."""
    return {name: noise + params[name] for name, noise in _noise(2, step, rank).items()}


def digest(params):
    return hashlib.sha256(b"".join(params[name].tobytes() for name in SIZES)).hexdigest()[:16]


def take_seat(client, rank):
    return client.open(
        MODEL,
        initial(),
        optimizer=stepwell.AdamW(lr=LR),
        clip=stepwell.ClipNorm(MAX_NORM),
        mode=stepwell.Sync(WORKERS),
        worker=rank,
    )


def take_step(model, rank):
    return model.step(gradients(model.params, model.global_step, rank))


class Undisturbed:
    """The job on one server. It runs as far as it is asked about."""

    def __init__(self, address):
        client = stepwell.connect(address, timeout=PATIENCE)
        other = in_background(take_seat, client, 1)
        self._models = take_seat(client, 0), other.result()
        self._digests = [digest(self._models[0].params)]

    def digest(self, step):
        while len(self._digests) <= step:
            other = in_background(take_step, self._models[1], 1)
            assert take_step(self._models[0], 0).grad_norm > MAX_NORM
            other.result()
            self._digests.append(digest(self._models[0].params))
        return self._digests[step]
