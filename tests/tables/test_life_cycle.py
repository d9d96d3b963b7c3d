"""Admission, expiry, writes outside a step, and checkpoints, on both devices."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stepwell
from stepwell import Rows, Table
from tests.tables.jobs import (
    DIM,
    IDS,
    bits_of_mixed,
    firsts,
    ones,
    open_counter,
    open_mixed,
    table_status,
    train_mixed,
)


def test_the_kth_step_that_has_an_id_is_the_first_to_move_it(client, name, device):
    with open_counter(client, name, device=device, table={"admit_after": 3}) as model:
        seen = []
        for _ in range(4):
            model.step({"t": ones(1, 1)})
            seen += firsts(model, 1)
        assert seen == [0, 0, -2, -4]


def test_a_row_that_is_left_alone_is_forgotten(client, name, device):
    with open_counter(client, name, device=device, table={"expire_after": 2}) as model:
        seen = []
        for ids in ((1, 2), (2,), (2,), (1, 2)):
            model.step({"t": ones(*ids)})
            seen.append(firsts(model, 1, 2))
        assert seen == [[-1, -1], [-1, -2], [0, -3], [-1, -4]]


def test_loaded_rows_are_admitted_and_have_new_state(client, name, device):
    table = Table(DIM, stepwell.Adagrad(lr=1), init=None, admit_after=2)
    with client.open(name, tables={"t": table}, device=device) as model:
        model.step({"t": ones(1)})
        model.step({"t": ones(1)})
        model.load_rows("t", [1, 2], np.full((2, DIM), 5.0))
        model.step({"t": ones(1, 2)})
        assert firsts(model, 1, 2) == [4, 4]
        assert model.global_step == 3


def test_a_load_may_be_larger_than_one_call(client, name, device):
    values = np.random.default_rng(0).standard_normal((9000, 1024), "f")
    ids = np.arange(len(values))
    with client.open(name, tables={"t": Table(1024, stepwell.SGD())}, device=device) as model:
        model.load_rows("t", ids, values)
        assert np.array_equal(model.lookup("t", ids), values)
    status = table_status(client, name)
    assert (status.rows, status.dim, status.device) == (len(ids), 1024, device)
    client.delete(name)


def test_a_deleted_row_has_its_first_values_and_takes_no_room(client, name, device):
    with client.open(name, tables={"t": Table(DIM, stepwell.Adam())}, device=device) as model:
        first = model.lookup("t", 1)
        model.step({"t": ones(1, 2)})
        model.delete_rows("t", [1, 3])
        assert_array_equal(model.lookup("t", 1), first)
        assert model.get_rows("t", [1, 2]).steps.tolist() == [-1, 1]
        assert table_status(client, name).rows == 1


def test_rows_that_are_put_with_their_state_train_on_alike(client, new_name, device):
    tables = {"t": Table(DIM, stepwell.RowwiseAdagrad())}
    rows = Rows(IDS[:100], np.random.default_rng(0).standard_normal((100, DIM)))
    with (
        client.open(new_name(), tables=tables) as source,
        client.open(new_name(), tables=tables, device=device) as target,
    ):
        source.step({"t": rows})
        records = source.get_rows("t", IDS[:200].reshape(2, 100))
        target.put_rows("t", records)
        assert table_status(client, target.name).rows == 100
        for model in (source, target):
            model.step({"t": rows})
        assert_array_equal(target.lookup("t", IDS), source.lookup("t", IDS))

        with pytest.raises(stepwell.InvalidArgument, match=r"table 't' has the state \['sum'\]"):
            target.put_rows("t", dataclasses.replace(records, state={}))


def test_writes_survive_kill(mortal_server, device):
    server = mortal_server()
    client = stepwell.connect(server.address, timeout=60)
    with open_counter(client, "m", device=device, rows={"t": ([1, 2], np.ones((2, DIM)))}) as model:
        model.load_rows("t", [3], np.full((1, DIM), 3.0))
        model.delete_rows("t", [2])
        server.kill()
        server.start()
        assert firsts(model, 1, 2, 3) == [1, 0, 3]


def test_a_restored_table_takes_the_same_steps_again(client, name, device):
    model = open_mixed(client, name, device)
    train_mixed(model, 5)
    client.checkpoint(name, "five")
    at_five = bits_of_mixed(model)
    train_mixed(model, 10)
    at_ten = bits_of_mixed(model)

    assert bits_of_mixed(client.read(name, checkpoint="five")) == at_five != at_ten
    client.restore(name, "five")
    with pytest.raises(stepwell.RolledBack):
        model.lookup("shared", [1])
    with client.open(name) as model:
        assert bits_of_mixed(model) == at_five
        train_mixed(model, 10)
        assert bits_of_mixed(model) == at_ten
