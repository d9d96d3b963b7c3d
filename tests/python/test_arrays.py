"""The client takes the arrays that people hold."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import stepwell
from stepwell._frames import FRAME_BYTES

PLAIN = stepwell.SGD(lr=1)
GRID = np.arange(12, dtype=np.float32).reshape(3, 4) / 4
HELD = {
    "float64": GRID.astype(np.float64) / 3,
    "longdouble": GRID.astype(np.longdouble),
    "float16": GRID.astype(np.float16),
    "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    "float8": GRID.astype(ml_dtypes.float8_e4m3fn),
    "big-endian": GRID.astype(">f4"),
    "big-endian-float16": GRID.astype(">f2"),
    "fortran": np.asfortranarray(GRID),
    "strided": GRID[::-1, ::2],
    "broadcast": np.broadcast_to(GRID[1], (2, 4)),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
    "list": [[1, 2], [3, 4]],
    "python-float": 2.5,
    "numpy-scalar": np.float32(2.5),
    "zero-dimensional": np.array(2.5, np.float32),
    "zero-dimensional-bfloat16": np.array(2.5, ml_dtypes.bfloat16),
    "empty": np.zeros((3, 0), np.float32),
    "empty-bfloat16": np.zeros((0, 2), ml_dtypes.bfloat16),
}


def assert_same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def check_round_trips(client, name, value):
    expected = np.asarray(value).astype(np.float32)
    with client.open(name, {"w": value}, buffers={"b": expected * 0}, optimizer=PLAIN) as model:
        assert_same(model.params["w"], expected)
        model.step({"w": value}, buffers={"b": value}, lr=4)
        assert_same(model.params["w"], expected - 4 * expected)
        assert_same(model.buffers["b"], expected)


@pytest.mark.parametrize("kind", HELD)
def test_any_array_serves_as_value_gradient_and_buffer(client, name, kind):
    check_round_trips(client, name, HELD[kind])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_serve_too(client, name, dtype):
    import jax.numpy as jnp

    check_round_trips(client, name, jnp.asarray(GRID, dtype).T)


def test_a_gradient_may_change_type_and_order_between_steps(client, name):
    model = client.open(name, {"a": 0 * GRID, "b": 0 * GRID}, optimizer=PLAIN)
    kinds = [GRID, HELD["bfloat16"], HELD["float16"], HELD["fortran"], GRID]
    for gradient in kinds:
        model.step({"a": gradient, "b": -GRID})
        model.step({"b": -GRID, "a": gradient})
    assert_same(model.params["a"], -10 * GRID)
    assert_same(model.params["b"], 10 * GRID)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, ">i8", np.uint64])
def test_integer_buffers_are_held_as_int64(client, name, dtype):
    model = client.open(name, {"w": 0.0}, buffers={"n": np.array([1, 0], dtype)}, optimizer=PLAIN)
    model.step({"w": 0.0}, buffers={"n": np.array([1, 1], dtype)})
    assert_same(model.buffers["n"], np.int64([1, 1]))


@pytest.mark.parametrize(("wire", "value"), [("f32", 1e39), ("f16", 1e5)])
def test_a_gradient_too_large_for_the_wire_is_not_finite(client, name, wire, value):
    model = client.open(name, {"w": 0.0}, optimizer=PLAIN, wire=wire)
    with pytest.raises(stepwell.NonFinite, match='"w"'):
        model.step({"w": value})


FRAME = FRAME_BYTES // 4
SHAPES = st.one_of(
    st.lists(st.integers(0, 5), max_size=4).map(tuple),
    st.tuples(st.integers(1, 2), st.integers(FRAME - 2, FRAME + 2)),
)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@given(
    shapes=st.lists(SHAPES, min_size=1, max_size=4), wire=st.sampled_from(["f32", "bf16", "f16"])
)
@example(shapes=[(FRAME,), (0,), ()], wire="f32")
@example(shapes=[(2 * FRAME - 1,), (3,)], wire="bf16")
def test_tensors_of_any_shape_cross_frame_boundaries(server, new_name, transport, shapes, wire):
    client = stepwell.connect(server.address, transport=transport)
    random = np.random.default_rng(0)

    def draw(dtype):
        """Small integers, which are exact on every wire."""
        return {str(i): random.integers(-60, 60, s).astype(dtype) for i, s in enumerate(shapes)}

    name, expected = new_name(), draw(np.float32)
    counts = {"counts": random.integers(2**62, size=3)}
    model = client.open(name, expected, buffers=counts, optimizer=PLAIN, wire=wire)
    for sent in (slice(None), slice(None, None, -2), slice(None)):
        grads = dict(list(draw(np.float32).items())[sent])
        model.step(grads, buffers=counts)
        expected = {key: value - grads.get(key, 0) for key, value in expected.items()}
        for key, value in expected.items():
            assert_same(model.params[key], value)
        assert_same(model.buffers["counts"], counts["counts"])
    client.delete(name)
