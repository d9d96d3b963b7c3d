"""A mistake in a call is an InvalidArgument that says what to do."""

import re

import numpy as np
import pytest

import stepwell

PLAIN = stepwell.SGD(lr=1)


def refused(remedy):
    return pytest.raises(stepwell.InvalidArgument, match=re.escape(remedy))


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ({"address": "127.0.0.1"}, "HOST:PORT"),
        ({"address": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"address": ("127.0.0.1", 1)}, "HOST:PORT"),
        ({"timeout": None}, "timeout must be a number"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"connect_timeout": float("nan")}, "positive number of seconds"),
    ],
)
def test_connect_explains_a_mistake(server, mistake, remedy):
    with refused(remedy):
        stepwell.connect(**{"address": server.address} | mistake)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ({"name": {"w": [0]}}, "name must be a string"),
        ({"params": [np.zeros(2)]}, "dict by name"),
        ({"params": {0: [0]}}, "named by strings"),
        ({"params": {"w": np.arange(2)}}, "convert it to floats"),
        ({"params": {"w": [1j]}}, "convert it to floats"),
        ({"params": {"w": [[1], [1, 2]]}}, "cannot be read as an array"),
        ({"buffers": {"n": np.uint64(2**63)}}, "does not fit in int64"),
        ({"optimizer": "adam"}, "use stepwell.SGD"),
        ({"optimizer": stepwell.Adam}, "call it: Adam("),
        ({"optimizer": stepwell.Adam(betas=0.9)}, "two numbers"),
        ({"optimizer": stepwell.SGD(lr="fast")}, "lr must be a number"),
        ({"optimizer": None, "clip": stepwell.ClipNorm(1)}, "give that too"),
        ({"groups": {"params": ["w"]}}, "list of dicts"),
        ({"groups": [{"params": [np.zeros(2)]}]}, "name parameters"),
        ({"groups": [{"params": 3}]}, "name parameters"),
        ({"groups": [{"params": ["w"], "betas": (0, 0)}]}, "sgd has no option 'betas'"),
        ({"clip": 1.0}, "ClipNorm"),
        ({"mode": 2}, "stepwell.Sync("),
        ({"mode": stepwell.Sync("2")}, "whole number"),
        ({"mode": stepwell.Sync(0)}, "from 1 up"),
        ({"mode": stepwell.Elastic(1, 1)}, "Elastic needs worker="),
        ({"mode": stepwell.Elastic(0, 1), "worker": "a"}, "min_workers must be"),
        ({"mode": stepwell.Elastic(1, -1), "worker": "a"}, "grace"),
        ({"mode": stepwell.Async(lease=0), "worker": "a"}, "lease must be a positive"),
        ({"mode": stepwell.Async(max_ahead=-1), "worker": "a"}, "max_ahead must be"),
        ({"schedule": stepwell.CosineLR}, "like stepwell.CosineLR("),
        ({"schedule": stepwell.CosineLR(0)}, "steps must be a whole number"),
        ({"schedule": stepwell.ExponentialLR(2)}, "gamma"),
        ({"schedule": stepwell.SequentialLR([stepwell.ConstantLR()], 5)}, "must be a list"),
        ({"schedule": stepwell.SequentialLR([stepwell.ConstantLR()], [5])}, "milestone"),
        ({"optimizer": None, "schedule": stepwell.ConstantLR()}, "give that too"),
        ({"wire": np.float16}, '"bf16"'),
        ({"run_id": 7}, "run_id must be a string"),
        ({"optimizer_state": {"w": {"step": -1, "momentum_buffer": [0]}}}, "number of steps"),
    ],
)
def test_open_explains_a_mistake(client, name, mistake, remedy):
    with refused(remedy):
        client.open(**{"name": name, "params": {"w": [0]}, "optimizer": PLAIN} | mistake)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ({"grads": np.zeros((2, 3))}, "dicts, by name"),
        ({"grads": {"wieght": 0}}, "did you mean 'weight'?"),
        ({"grads": {"weight": None}}, "leave it out"),
        ({"grads": {"weight": np.zeros((3, 2), np.float32)}}, "it must be (2, 3)"),
        ({"grads": {"count": 1}}, "send its value in buffers="),
        ({"buffers": {"weight": np.zeros((2, 3))}}, "send its gradient"),
        ({"buffers": {"count": 1.5}}, "convert it to integers"),
        ({"buffers": np.zeros(2)}, "dicts, by name"),
        ({"lr": [0.1]}, "lr must be a number"),
        ({"weight": None}, "weight must be a number"),
        ({"cursor": "epoch 1"}, "encode it"),
        ({"scalars": 0.3}, "dict by name"),
        ({"scalars": {"loss": np.zeros(2)}}, "loss must be a number"),
    ],
)
def test_step_explains_a_mistake_and_pushes_nothing(client, name, mistake, remedy):
    zeros = {"weight": np.zeros((2, 3))}
    model = client.open(name, zeros, buffers={"count": 0}, optimizer=PLAIN)
    with refused(remedy):
        model.step(**{"grads": zeros} | mistake)
    assert model.step(zeros).global_step == 1


def test_the_other_calls_explain_a_mistake(client, name):
    model = client.open(name, {"w": [0]}, optimizer=PLAIN)
    for call in (client.status, client.read, client.checkpoints, client.delete):
        with refused("must be a string, not a Model"):
            call(model)
    for call in (client.checkpoint, client.restore, client.delete_checkpoint):
        with refused("the checkpoint's name must be a string"):
            call(name, 100)
    with refused("after must be a whole number"):
        client.read(name).pull(after=1.5)
