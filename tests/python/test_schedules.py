"""The rates that the server steps with, against PyTorch's schedulers and Burn's formulas."""

import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as theirs

import stepwell

LR = 0.5
STEPS = 12


@pytest.fixture
def rates(client, name):
    """Measures the rate of each step, by how far it moves a parameter of its own from 0."""

    def rates(schedule):
        params = {str(step): [0] for step in range(STEPS)}
        model = client.open(name, params, optimizer=stepwell.SGD(lr=LR), schedule=schedule)
        scales = [model.step({param: [-1]}).lr_scale for param in params]
        moved = [model.params[param].item() for param in params]
        np.testing.assert_allclose(moved, LR * np.array(scales), rtol=1e-6)
        return LR * np.array(scales)

    return rates


def torch_rates(make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=LR)
    scheduler = make_scheduler(optimizer)
    for _ in range(STEPS):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


PYTORCH = [
    (stepwell.ConstantLR(0.3), lambda o: theirs.ConstantLR(o, 0.3, total_iters=STEPS)),
    (stepwell.LinearLR(8, 0.25, 1), lambda o: theirs.LinearLR(o, 0.25, 1, total_iters=8)),
    (stepwell.CosineLR(STEPS, 0.1), lambda o: theirs.CosineAnnealingLR(o, STEPS, 0.1 * LR)),
    (stepwell.ExponentialLR(0.9), lambda o: theirs.ExponentialLR(o, 0.9)),
    (stepwell.StepLR(5), lambda o: theirs.StepLR(o, 5)),
    (
        stepwell.CosineLR(8, warmup=4),
        lambda o: theirs.SequentialLR(
            o, [theirs.LinearLR(o, 1 / 4, total_iters=3), theirs.CosineAnnealingLR(o, 8)], [4]
        ),
    ),
    (
        stepwell.SequentialLR([stepwell.StepLR(2, 0.5), stepwell.ExponentialLR(0.8)], [5]),
        lambda o: theirs.SequentialLR(
            o, [theirs.StepLR(o, 2, 0.5), theirs.ExponentialLR(o, 0.8)], [5]
        ),
    ),
]

# The rate at call k. Burn's cosine starts over after its last step, so it is compared up to there.
BURN = [
    (stepwell.ConstantLR(), lambda k: LR),
    (stepwell.LinearLR(8, end_factor=0.2), lambda k: LR + (0.1 - LR) * min(k, 8) / 8),
    (stepwell.ExponentialLR(0.7), lambda k: LR * 0.7**k),
    (stepwell.StepLR(3, 0.5), lambda k: LR * 0.5 ** (k // 3)),
    (
        stepwell.CosineLR(8, 0.2),
        lambda k: 0.1 + (LR - 0.1) * (1 + math.cos(math.pi * min(k, 8) / 8)) / 2,
    ),
    (
        stepwell.NoamLR(512, 4),
        lambda k: LR * 512**-0.5 * min((k + 1) ** -0.5, (k + 1) * 4**-1.5),
    ),
]


def kinds(cases):
    return [type(schedule).__name__ for schedule, _ in cases]


@pytest.mark.parametrize(("schedule", "make_scheduler"), PYTORCH, ids=kinds(PYTORCH))
def test_a_schedule_follows_pytorch(rates, schedule, make_scheduler):
    np.testing.assert_allclose(rates(schedule), list(torch_rates(make_scheduler)), rtol=1e-12)


@pytest.mark.parametrize(("schedule", "formula"), BURN, ids=kinds(BURN))
def test_a_schedule_follows_burn(rates, schedule, formula):
    np.testing.assert_allclose(rates(schedule), [formula(k) for k in range(STEPS)], rtol=1e-12)


def test_a_worker_that_rejoins_gets_the_rate_of_the_global_step_in_every_group(client, name):
    client.open(
        name,
        {"w": [0], "b": [0]},
        optimizer=stepwell.SGD(lr=1),
        groups=[{"params": ["b"], "lr": 8}],
        schedule=stepwell.ExponentialLR(0.5),
    ).step({"w": [0]})
    model = client.open(name)
    model.step({"w": [1], "b": [1]})
    assert (model.params["w"], model.params["b"]) == (-0.5, -4)


@pytest.mark.parametrize("rate", [{"lr": 1}, {"groups": [{"params": ["w"], "lr": 2}]}], ids=str)
def test_a_rate_of_the_workers_own_is_refused_under_a_schedule(client, name, rate):
    schedule = stepwell.ConstantLR()
    model = client.open(name, {"w": [0]}, optimizer=stepwell.SGD(lr=1), schedule=schedule)
    with pytest.raises(stepwell.InvalidArgument, match="schedule"):
        model.step({"w": [1]}, **rate)
    assert model.step({"w": [1]}).global_step == 1


def test_there_is_no_scale_without_a_schedule(client, name):
    assert client.open(name, {"w": [0]}, optimizer=stepwell.SGD()).step({"w": [1]}).lr_scale is None
