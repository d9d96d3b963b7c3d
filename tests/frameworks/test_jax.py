"""stepwell.jax takes any pytree, and gives back arrays like those that it was given."""

import collections
import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepwell

slow = pytest.mark.slow

PLAIN = stepwell.SGD(lr=1)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Layer:
    kernel: object
    title: str


@pytest.fixture(scope="module")
def jax():
    """Only the environment of the slow tests has it."""
    import jax

    import stepwell.jax  # noqa: F401

    jax.tree_util.register_dataclass(Layer, data_fields=["kernel"], meta_fields=["title"])
    return jax


@pytest.fixture
def open_model(jax, client, name):
    def open_model(params, **options):
        return stepwell.jax.open(client, name, params, **{"optimizer": PLAIN} | options)

    return open_model


def floats(*values):
    return np.array(values, np.float32)


def refused(remedy):
    return pytest.raises(stepwell.InvalidArgument, match=re.escape(remedy))


def test_stepwell_alone_does_not_import_jax(tmp_path):
    (tmp_path / "jax.py").write_text("raise SystemExit('JAX was imported')")
    subprocess.run([sys.executable, "-c", "from stepwell import *"], cwd=tmp_path, check=True)


@slow
def test_any_tree_comes_back_with_its_structure_and_types(jax, open_model, client, name):
    jnp = jax.numpy
    params = {
        "layers": [Layer(jnp.ones((2, 3), jnp.bfloat16), "first"), None, ()],
        "pair": Pair(jnp.ones(2, jnp.float16), (1.0, np.ones(0), np.ones(2))),
        "ids": jnp.array([2**32 - 1, 0], jnp.uint32),
        "mask": np.array([True, False]),
    }

    def loss(tree):
        return sum(x.sum() for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating))

    with open_model(params) as model:
        stepped = model.step(jax.jit(jax.grad(loss, allow_int=True))(model.params), lr=0.25)

    assert jax.tree.structure(stepped) == jax.tree.structure(params)
    leaves = stepwell.jax.named(stepped)
    assert all(isinstance(leaf, jax.Array) for leaf in leaves.values())
    assert {key: (leaf.dtype.name, leaf.tolist()) for key, leaf in leaves.items()} == {
        "ids": ("uint32", [2**32 - 1, 0]),
        "layers/0/kernel": ("bfloat16", [[0.75] * 3] * 2),
        "mask": ("bool", [True, False]),
        "pair/left": ("float16", [0.75] * 2),
        "pair/right/0": ("float32", 0.75),
        "pair/right/1": ("float32", []),
        "pair/right/2": ("float32", [0.75] * 2),
    }
    reader = client.read(name)
    assert {*reader.params, *reader.buffers} == leaves.keys()


@slow
def test_paths_that_read_alike_get_names_of_their_own(jax, open_model):
    keys = ["a/b", "a\\/b", "", "value", 1, "1", "1\\2", "line\n", "line\\n", "buffers/x"]
    params = collections.OrderedDict({key: float(at) for at, key in enumerate(keys)})
    params |= {"a": {"b": 20.0}, "a\\": {"b": 21.0}, "buffers": {"x": 22.0}}
    with open_model(params, buffers={"x": 23.0}) as model:
        assert jax.tree.map(float, model.params) == params
        assert model.buffers == {"x": 23}
        assert model.flat.params.keys() == stepwell.jax.named(params).keys()
        assert (model.flat.params["a/b"], model.flat.params["a\\/b"]) == (20, 0)


@slow
def test_a_lone_array_is_a_tree(open_model):
    with open_model(floats(1, 2)) as model:
        assert model.step(floats(1, 1)).tolist() == [0, 1]


@slow
def test_no_step_changes_an_earlier_result_and_results_may_be_donated(jax, open_model):
    # Of many sizes, since JAX shares only memory that is aligned.
    params = [np.zeros(size, np.float32) for size in range(1000, 1032)]
    ones = jax.tree.map(np.ones_like, params)
    with open_model(params) as model:
        results = [model.params, model.step(ones), model.step(ones)]
        jax.jit(lambda leaf: leaf + 1, donate_argnums=0)(results.pop()[0])
        results.append(model.params)
        model.step(ones)
    assert [set(np.concatenate(tree).tolist()) for tree in results] == [{0}, {-1}, {-2}]


@slow
def test_small_steps_add_up_behind_a_bf16_leaf(jax, open_model):
    one = jax.numpy.ones((), jax.numpy.bfloat16)
    with open_model(one, optimizer=stepwell.SGD(lr=2**-12)) as model:
        seen = [float(model.step(one)) for _ in range(16)]
    assert (seen[0], seen[-1]) == (1, 1 - 2**-8)


PLACEMENT = """
import jax, numpy as np, stepwell, stepwell.jax, sys
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ones, (first, second) = np.ones(4, np.float32), jax.devices()
split = NamedSharding(Mesh([first, second], "x"), PartitionSpec("x"))
params = [jax.device_put(ones, split), jax.device_put(ones, second), jax.device_put(ones)]
with jax.default_device(second):
    params.append(jax.device_put(ones))
client = stepwell.connect()
with stepwell.jax.open(client, sys.argv[1], params, optimizer=stepwell.SGD(lr=0.5)) as model:
    for before, after in zip(params, model.step(params), strict=True):
        assert (after.sharding, after.committed) == (before.sharding, before.committed)
        assert after.tolist() == [0.5] * 4
"""


@slow
def test_each_leaf_stays_on_its_devices(server, name):
    settings = {"STEPWELL_ADDRESS": server.address, "JAX_NUM_CPU_DEVICES": "2"}
    settings["JAX_PLATFORMS"] = "cpu"
    subprocess.run([sys.executable, "-c", PLACEMENT, name], env=os.environ | settings, check=True)


@slow
def test_none_leaves_a_leaf_or_a_node_alone(jax, open_model):
    params = {"a": 1.0, "b": 1.0, "frozen": {"c": 1.0}, "count": 0}
    with open_model(params, optimizer=stepwell.SGD(lr=0.5, weight_decay=1)) as model:
        values = {"a": None, "b": 7.0, "frozen": None, "count": 5}
        stepped = model.step({"a": 1.0, "b": None, "frozen": None, "count": 0}, values=values)
    assert stepped == {"a": 0, "b": 7, "frozen": {"c": 1}, "count": 5}


@slow
def test_the_options_of_open_and_step_reach_the_server(jax, open_model):
    with open_model(
        {"w": [0.0], "b": 0.0},
        groups=[{"params": ["b"], "lr": 4}],
        clip=stepwell.ClipValue(2),
        schedule=stepwell.ConstantLR(0.5),
        mode=stepwell.Async(),
        worker="a",
    ) as model:
        scalars = {"loss": jax.numpy.asarray(3, jax.numpy.bfloat16)}
        groups = [{"params": ["w/0"], "maximize": True}]
        stepped = model.step({"w": [9.0], "b": 1.0}, groups=groups, scalars=scalars)
        assert stepped == {"w": [1], "b": -2}
        assert model.last_reply.scalars == {"loss": 3}
        assert (model.mode, model.worker) == (stepwell.Async(), "a")
        assert model.skip() == model.pull() == stepped
        assert not model.last_reply.applied


@slow
def test_workers_gradients_and_buffers_are_averaged_by_weight(jax, open_model):
    def work(rank):
        seat = {"mode": stepwell.Sync(2), "worker": rank}
        with open_model([0.0], buffers={"mean": 0.0}, **seat) as model:
            weight = jax.numpy.asarray(1 + 2 * rank)
            return model.step(
                [4.0 * rank], buffers={"mean": 8.0 * rank}, weight=weight
            ), model.buffers

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [([-3], {"mean": 6})] * 2


@slow
def test_a_worker_that_failed_resumes_with_its_step_values_and_cursor(open_model, client, name):
    with contextlib.suppress(ZeroDivisionError), open_model({"w": 1.0}) as model:
        assert (model.resumed, model.cursor) == (False, None)
        model.step({"w": 3.0}, cursor=b"batch 1")
        raise ZeroDivisionError
    assert not client.read(name).finished
    with open_model({"w": 1.0}) as model:
        assert (model.resumed, model.global_step, model.cursor) == (True, 1, b"batch 1")
        assert model.params == {"w": -2}
    assert client.read(name).finished


@slow
@pytest.mark.parametrize(
    "other",
    [{"w": 1.0}, {"w": 1.0, "b": 1.0, "c": 1.0}, {"w": floats(1, 1), "b": 1.0}, {"w": 1.0, "b": 1}],
    ids=str,
)
def test_resuming_with_another_tree_is_refused(open_model, other):
    open_model({"w": 1.0, "b": 1.0}).close()
    with pytest.raises(stepwell.InvalidArgument, match=r'"[wbc]"'):
        open_model(other)


@slow
@pytest.mark.parametrize(
    ("grads", "remedy"),
    [
        ({"w": [1.0]}, "has nothing at 'n', not even None"),
        ({"w": [1.0, 1.0], "n": None}, "a leaf at 'w/1', and params has none"),
        ({"w": 1.0, "n": None}, "a leaf at 'w', and params has none"),
        ((0.5, {"w": [1.0], "n": None}), "must have the structure of params"),
        ({"w": [floats(1, 1)], "n": None}, "'w/0' has shape (2,)"),
        ({"w": [1.0], "n": 1.0}, "set it with values="),
        (None, "the gradient is None"),
    ],
    ids=str,
)
def test_a_gradient_of_another_form_is_refused(open_model, grads, remedy):
    with open_model({"w": [1.0], "n": 1}) as model:
        with refused(remedy):
            model.step(grads)
        assert model.step({"w": [1.0], "n": None}) == {"w": [0], "n": 1}
        assert model.global_step == 1


@slow
def test_every_call_under_a_transformation_is_refused(jax, open_model):
    one = jax.numpy.ones(())
    with open_model(one) as model:
        for call in (
            lambda: jax.jit(model.step)(one),
            lambda: jax.grad(model.step)(one),
            lambda: jax.vmap(model.step)(floats(1, 1)),
            jax.jit(lambda: model.step(one)),
            jax.jit(lambda: model.params),
            jax.jit(model.skip),
            jax.jit(model.pull),
            jax.jit(lambda: open_model(one)),
        ):
            with refused("call the model outside it"):
                call()
        assert model.pull() == 1
        assert model.global_step == 0


@slow
def test_what_the_server_cannot_hold_or_run_is_refused(jax, open_model):
    import optax

    for params, options, remedy in [
        ({"act": jax.nn.relu}, {}, "leaf 'act' is a"),
        ({"key": jax.random.key(0)}, {}, "fold_in"),
        ({"z": np.ones(1, np.complex64)}, {}, "split a complex array"),
        ({"w": 1.0}, {"optimizer": optax.adam(0.1)}, "give optimizer=stepwell.AdamW()"),
        ({"w": 1.0}, {"tables": {"t": stepwell.Table(2)}}, "client.open"),
    ]:
        with refused(remedy):
            open_model(params, **options)
