"""FTRL keeps the values that it is given, however they come."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stepwell
from stepwell import FTRL, Normal, Rows, Table

GIVEN = np.array([5, -5], np.float32)
TINY = np.full(2, 1e-9, np.float32)
RULES = [FTRL(lr=0.1), FTRL(lr=0.1, l1=0.5, l2=2, beta=1), FTRL(initial_accumulator_value=0)]


@pytest.mark.parametrize("rule", RULES[:2])
def test_a_parameter_keeps_its_first_values_and_those_set_later(client, name, rule):
    with client.open(name, {"w": GIVEN}, optimizer=rule) as model:
        for _ in range(2):
            model.step({"w": TINY})
            assert_allclose(model.params["w"], GIVEN, rtol=1e-6)
        model.step({"w": TINY}, values={"w": [1, 0]})
        assert_allclose(model.params["w"], [1, 0], atol=1e-6)
        model.step({}, values={"w": [0.5, 7]})
        model.step({"w": TINY})
        assert_allclose(model.params["w"], [0.5, 7], rtol=1e-6)


def test_setting_a_value_to_itself_changes_nothing(client, new_name):
    def train(sets):
        with client.open(new_name(), {"w": [0.0, 0.0]}, optimizer=FTRL(lr=1, l1=2)) as model:
            for _ in range(3):  # The first value leaves 0 only on the sum of all three gradients.
                model.step({"w": [0.9, 3]}, values={"w": model.params["w"]} if sets else None)
            return model.params["w"].copy()

    assert train(sets=False).all()
    assert_array_equal(train(sets=True), train(sets=False))


@pytest.mark.parametrize("rule", RULES)
def test_rows_keep_their_initial_and_written_values(client, name, rule):
    ids = [1, 2, 3]
    with client.open(name, tables={"t": Table(2, rule, Normal(1))}) as model:
        model.step({"t": Rows([2, 3], np.ones((2, 2)))})
        model.load_rows("t", [2], [GIVEN])
        model.put_rows("t", dataclasses.replace(model.get_rows("t", [3]), values=GIVEN[None]))
        before = model.lookup("t", ids)
        for _ in range(2):
            model.step({"t": Rows(ids, np.zeros((3, 2)))})
        assert_allclose(model.lookup("t", ids), before, rtol=1e-5)


def test_every_shard_keeps_them_and_replays_to_the_same_bits(new_cluster):
    cluster = new_cluster(2).start()
    first = np.tile(GIVEN, 100_000)
    client = stepwell.connect(cluster.address, timeout=60)
    with client.open("m", {"w": first}, optimizer=RULES[1]) as model:
        model.step({"w": first * 1e-9})
        assert_allclose(model.params["w"], first, rtol=1e-6)
        model.step({"w": first * 1e-9}, values={"w": first / 5})
        assert_allclose(model.params["w"], first / 5, rtol=1e-6)
        acknowledged = model.params["w"].copy()

    cluster.kill()
    cluster.start()
    assert_array_equal(client.read("m").params["w"], acknowledged)
