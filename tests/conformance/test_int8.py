"""The int8 wire, which every client must encode as tensor.proto says, to the bit."""

import ml_dtypes
import numpy as np
import pytest

import stepwell

BLOCK = 256
CHUNK = 65_536


def through_int8(values):
    """What the server takes a gradient for."""
    blocks = []
    for block in np.split(values, range(BLOCK, len(values), BLOCK)):
        scale = np.abs(block).max() / np.float32(127)
        codes = np.clip(np.rint(block / scale), -127, 127) if scale else np.zeros_like(block)
        blocks.append(codes.astype(np.int8) * scale)
    return np.concatenate(blocks)


def awkward_gradient():
    """Blocks of very different sizes on every shard, and a short one at the end."""
    random = np.random.default_rng(0)
    size = 2 * CHUNK + BLOCK + 7
    magnitudes = np.repeat(10 ** random.uniform(-10, 10, size // BLOCK + 1), BLOCK)[:size]
    values = np.float32(random.normal(size=size) * magnitudes)
    tiniest = np.finfo(np.float32).smallest_subnormal
    ties, zeros, scale_underflows, code_overflows = values[: 4 * BLOCK].reshape(4, BLOCK)
    ties[:] = np.clip(np.arange(BLOCK) - 127.5, -127, 127)
    zeros[:] = 0
    scale_underflows[:] = 3 * tiniest
    code_overflows[:] = -180 * tiniest
    return values


def test_gradients_go_in_blocks_buffers_whole_and_parameters_come_as_bf16(connect, client, name):
    grads = {"short": np.float32([0.3, -1, 0.01]), "w": awkward_gradient()}
    start = {key: np.zeros_like(grad) for key, grad in grads.items()} | {"empty": []}
    worker = connect().create(name, start, buffers={"exact": [0, 0]}, wire="int8")
    exact = np.float32([1 / 3, 1e-5])
    worker.step(grads | {"empty": []}, buffers={"exact": exact})

    master, view = client.read(name).params, worker.view()
    for key, grad in grads.items():
        np.testing.assert_array_equal(master[key], -through_int8(grad))
        rounded = master[key].astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(view.params[key], rounded)
    assert view.buffers["exact"].tolist() == exact.tolist()

    reader = connect()
    reader.read(model=name, wire="int8")
    np.testing.assert_array_equal(reader.view().params["w"], view.params["w"])


def test_int8_hides_no_nan_or_infinity(connect, name):
    worker = connect().create(name, {"w": [0, 0]}, wire="int8")
    for bad in (np.nan, -np.inf):
        with pytest.raises(stepwell.NonFinite, match='"w"'):
            worker.step({"w": [1, bad]})
    assert worker.step({"w": [127, 1]})["global_step"] == 1
    assert worker.values() == {"w": [-127, -1]}
