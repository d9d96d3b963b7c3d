"""Versions to publish, and ways to check what a reader holds and what was moved."""

import contextlib

import numpy as np

from stepwell._arrays import BF16
from stepwell._published_types import NUMPY_TYPES
from tests.telemetry.tools import get


def noise(dtype, shape, seed=0):
    """Any bits, NaNs of every kind among them."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    size = int(np.prod(shape)) * dtype.itemsize
    return (
        random.integers(0, 2 if dtype.kind == "b" else 256, size, "u1").view(dtype).reshape(shape)
    )


def weights(seed=0):
    """Over 3 MiB, which a cluster divides. The large tensor ends within a span."""
    return {
        "embed": noise(BF16, (1300, 1000), seed),
        "head": noise(np.float32, (300, 500), seed + 1),
        "count": noise(np.int64, (), seed + 2),
    }


def every_type(seed=0, count=40_000):
    return {name: noise(dtype, count, seed) for name, dtype in NUMPY_TYPES.items()}


def nudged(tensors, seed=0, share=0.01):
    """A copy in which that share of the elements, and at least one of each, differ by a bit."""
    random, result = np.random.default_rng(seed), {}
    for name, tensor in tensors.items():
        result[name] = tensor.copy()
        bits = result[name].reshape(-1).view(f"u{tensor.itemsize}")
        if bits.size:
            bits[random.integers(0, bits.size, max(1, int(share * bits.size)))] ^= 1
    return result


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def assert_holds(reader, tensors, version=None):
    assert sorted(reader.params) == sorted(tensors)
    for name, tensor in tensors.items():
        held = reader.params[name]
        assert (held.dtype, held.shape) == (tensor.dtype, tensor.shape), name
        is_same = held.tobytes() == tensor.tobytes()  # Explaining a difference would take minutes.
        assert is_same, name
    assert version is None or reader.global_step == version


def scribble(array, at=0):
    """Changes a bit of a reader's array, as a careless user might."""
    array.flags.writeable = True
    array.reshape(-1)[at:].view("u1")[0] ^= 1


def total(cluster, counter):
    """Over all shards."""
    pages = (get(server.admin_address, "/metrics") for server in cluster.servers)
    lines = (line.split() for page in pages for line in page.splitlines())
    return sum(float(line[1]) for line in lines if line[:1] == [f"stepwell_{counter}_total"])


@contextlib.contextmanager
def counting(cluster):
    """Gives a dict, which afterwards has the bytes that servers "sent" and "received" in the block,
    and their "encodings".
    """
    names = {"sent": "sent_bytes", "received": "received_bytes", "encodings": "delta_encodings"}
    before = {key: total(cluster, name) for key, name in names.items()}
    counts = {}
    yield counts
    counts |= {key: total(cluster, name) - before[key] for key, name in names.items()}
