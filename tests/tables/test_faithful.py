"""Tables step as PyTorch's sparse optimizers do, or as the papers say where it has none."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import stepwell
from stepwell import Normal, Rows, Table
from tests.tables.jobs import DIM, IDS, batch

STEPS = 12


def trained(client, name, optimizer, init=None):
    """The rows before and after."""
    with client.open(name, tables={"t": Table(DIM, optimizer, init)}) as model:
        before = model.lookup("t", IDS)
        for step in range(STEPS):
            places, grads = batch(step)
            model.step({"t": Rows(IDS[places], grads)})
        return before, model.get_rows("t", IDS)


def summed(step):
    places, grads = batch(step)
    total = np.zeros((len(IDS), DIM))
    np.add.at(total, places, grads)
    touched = np.unique(places)
    return touched, total[touched]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (stepwell.SGD, torch.optim.SGD, {"lr": 0.1}),
        (stepwell.Adagrad, torch.optim.Adagrad, {"lr": 0.1}),
        (stepwell.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 1}),
        (stepwell.Adam, torch.optim.SparseAdam, {"lr": 0.1}),
        (
            stepwell.Adam,
            torch.optim.SparseAdam,
            {"betas": (0.5, 0.9), "eps": 0.1, "maximize": True},
        ),
    ],
)
def test_rows_follow_pytorch(client, name, ours, theirs, options):
    before, after = trained(client, name, ours(**options), Normal(1))

    weight = torch.nn.Parameter(torch.from_numpy(before))
    optimizer = theirs([weight], **options)
    with torch.sparse.check_sparse_tensor_invariants():
        for step in range(STEPS):
            places, grads = batch(step)
            weight.grad = torch.sparse_coo_tensor(places[None], grads, weight.shape)
            optimizer.step()

    assert_allclose(after.values, weight.detach(), rtol=1e-5, atol=1e-6)
    assert after.state.keys() == optimizer.state[weight].keys() - {"step"}
    for slot, values in after.state.items():
        assert_allclose(values, optimizer.state[weight][slot], rtol=1e-5, atol=1e-6)


def test_rowwise_adagrad_keeps_one_sum_for_each_row(client, name):
    optimizer = stepwell.RowwiseAdagrad(lr=0.1, initial_accumulator_value=0.5, eps=0.01)
    before, after = trained(client, name, optimizer, Normal(1))

    values, sums = before.astype(float), np.full((len(IDS), 1), 0.5)
    for rows, grads in map(summed, range(STEPS)):
        sums[rows] += np.mean(grads**2, axis=1, keepdims=True)
        values[rows] -= 0.1 * grads / (np.sqrt(sums[rows]) + 0.01)

    assert_allclose(after.values, values, rtol=1e-5, atol=1e-6)
    assert_allclose(after.state["sum"], sums, rtol=1e-5)


def test_ftrl_follows_the_paper_and_makes_exact_zeros(client, name):
    alpha, beta, l1, l2 = 0.5, 1.0, 0.6, 0.2
    _, after = trained(client, name, stepwell.FTRL(lr=alpha, l1=l1, l2=l2, beta=beta))

    w, z, n = np.zeros((3, len(IDS), DIM))
    n += 0.1
    for rows, g in map(summed, range(STEPS)):
        z[rows] += g - (np.sqrt(n[rows] + g**2) - np.sqrt(n[rows])) / alpha * w[rows]
        n[rows] += g**2
        shrunk = np.sign(z[rows]) * np.maximum(np.abs(z[rows]) - l1, 0)
        w[rows] = -shrunk / ((beta + np.sqrt(n[rows])) / alpha + l2)

    assert_allclose(after.values, w, rtol=1e-5, atol=1e-6)
    assert 0.1 < np.mean(after.values[after.steps >= 0] == 0) < 0.9


def test_momentum_and_decay_leave_untouched_rows_alone(client, name):
    optimizer = stepwell.SGD(lr=0.1, momentum=0.9, weight_decay=0.5)
    with client.open(name, tables={"t": Table(2, optimizer, Normal(1))}) as model:
        model.step({"t": Rows([1, 2], np.ones((2, 2)))})
        before = model.lookup("t", [1, 2, 3])
        model.step({"t": Rows([1], np.zeros((1, 2)))})
        assert (model.lookup("t", [1, 2, 3]) == before).all(axis=1).tolist() == [False, True, True]


def test_adam_counts_only_the_steps_that_reach_the_table(client, name):
    tables = {table: Table(1, init=None) for table in "ab"}
    with client.open(name, optimizer=stepwell.Adam(lr=1), tables=tables) as model:
        for table in "aaab":
            model.step({table: Rows([model.global_step], [[2.0]])})
        assert model.lookup("b", 3) == model.lookup("a", 0) == pytest.approx(-1)
        assert model.lookup("a", 2) != pytest.approx(-1, abs=0.1)
