"""wire="int8": gradients go in blocks with a scale each, and parameters come back as bf16."""

import ml_dtypes
import numpy as np
import pytest

import stepwell

PLAIN = stepwell.SGD(lr=1)
# Around the end of a block, and past those of a chunk and of a frame.
SIZES = [0, 1, 255, 256, 257, 1_200_003]


def as_the_protocol_rounds(values):
    rounded = np.zeros_like(values)
    for start in range(0, values.size, 256):
        block = values[start : start + 256]
        if (scale := np.abs(block).max() / np.float32(127)) > 0:
            rounded[start : start + 256] = np.clip(np.rint(block / scale), -127, 127) * scale
    return rounded


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("servers", ["server", "three_shards"])
def test_gradients_are_rounded_by_block_and_buffers_are_not(request, name, servers, transport):
    client = stepwell.connect(request.getfixturevalue(servers).address, transport=transport)
    random = np.random.default_rng(0)
    grads = {str(size): random.standard_normal(size, np.float32) for size in SIZES}
    grads["257"][:256] = 0
    grads["ties"] = np.float32([127, 0.5, 1.5, -2.5])
    zeros = {key: np.zeros_like(grad) for key, grad in grads.items()}
    model = client.open(name, zeros, buffers={"mean": [0.0], "n": 0}, optimizer=PLAIN, wire="int8")

    model.step(grads, buffers={"mean": [0.1], "n": 1001})

    exact = client.read(name).params
    assert exact["ties"].tolist() == [-127, 0, -2, 2]
    for key, grad in grads.items():
        np.testing.assert_array_equal(exact[key], -as_the_protocol_rounds(grad))
        in_bf16 = exact[key].astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(model.params[key], in_bf16)
    assert (model.buffers["mean"], model.buffers["n"]) == (np.float32(0.1), 1001)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_gradient_that_is_not_finite_is_refused(client, name, value):
    model = client.open(name, {"w": [0, 0]}, optimizer=PLAIN, wire="int8")
    with pytest.raises(stepwell.NonFinite, match='"w"'):
        model.step({"w": [1, value]})
    assert model.step({"w": [1, 1]}).global_step == 1
