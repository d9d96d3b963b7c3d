"""Tables that are added, changed and dropped while a model trains, and edits with no seat."""

import dataclasses

import numpy as np
import pytest

import stepwell
from stepwell import Table
from tests.python.waiting import PATIENCE, in_background
from tests.tables.jobs import (
    DIM,
    bits_of_mixed,
    firsts,
    ones,
    open_counter,
    open_mixed,
    scanned,
    table_status,
    train_mixed,
)


def counter(lr=None, dim=DIM, **options):
    return Table(dim, lr and stepwell.SGD(lr=lr), init=None, **options)


def options_of(client, name):
    status = table_status(client, name)
    return status.admit_after, status.expire_after, status.max_rows, status.device


def test_an_added_table_trains_with_its_own_optimizer_or_the_models(any_client, name, device):
    with any_client.open(name, {"w": [0]}, optimizer=stepwell.SGD(lr=1), device=device) as model:
        reader = any_client.read(name)
        model.step({"w": [1]})
        model.add({"v": [0]}, tables={"t": counter(), "own": counter(lr=3)})
        model.step({"t": ones(1), "own": ones(1), "v": [1]})
        model.add(tables={"t": counter(), "own": counter(lr=5)})
        model.step({"own": ones(1)})
    assert (firsts(reader, 1), reader.lookup("own", 1)[0]) == ([-1], -6)
    assert table_status(any_client, name).device == device
    with any_client.open(name) as model:
        model.step({"own": ones(1)})
        assert model.lookup("own", 1)[0] == -9


def test_a_table_cannot_be_added_in_another_shape(any_client, name):
    with open_counter(any_client, name) as model:
        with pytest.raises(stepwell.InvalidArgument, match='"t"'):
            model.add(tables={"u": counter(), "t": counter(dim=3)})
        assert list(any_client.status(name).models[name].tables) == ["t"]


@pytest.mark.parametrize("changers", [(0,), (0, 1)])
def test_sync_workers_agree_whichever_of_them_add_and_drop(any_client, name, changers):
    def work(worker):
        with open_counter(any_client, name, mode=stepwell.Sync(2), worker=worker) as model:

            def change(call, *arguments, **options):
                if worker in changers:
                    call(*arguments, **options)
                model.step({})

            change(model.add, tables={"u": counter(lr=2)})
            model.step({"t": ones(1), "u": ones(1)})
            change(model.drop_table, "t")
            change(model.add, tables={"t": Table(DIM, stepwell.Adagrad(lr=7), init=None)})
            model.step({"t": ones(1), "u": ones(1)})
            return firsts(model, 1), model.lookup("u", 1)[0]

    for done in [in_background(work, worker) for worker in range(2)]:
        assert done.result(PATIENCE) == ([-7], -4)


def test_a_worker_trains_on_when_an_editor_drops_a_table(any_client, name, device):
    with any_client.open(name, tables={"u": counter(2), "t": counter(1)}, device=device) as model:
        model.add({"w": [0.0]})
        w = model.params["w"]
        any_client.edit(name).drop_table("u")
        model.step({"u": ones(1), "t": ones(1)})
        with pytest.raises(stepwell.InvalidArgument, match="table 'u' has been dropped"):
            model.step({"u": ones(1), "t": ones(1)})
        with pytest.raises(stepwell.InvalidArgument, match="table 'u' has been dropped"):
            model.lookup("u", [1])
        model.step({"t": ones(1), "w": [1]})
        assert (firsts(model, 1), w[0]) == ([-2], -2)
    assert list(any_client.status(name).models[name].tables) == ["t"]


def test_handles_follow_a_table_that_is_made_again_in_another_shape(any_client, name):
    with open_counter(any_client, name) as model:
        model.step({"t": ones(1)})
        reader, editor = any_client.read(name), any_client.edit(name)
        model.drop_table("t")
        model.drop_table("t")
        model.add(tables={"t": counter(dim=3)})
        assert reader.lookup("t", 1).tolist() == [0, 0, 0]
        editor.load_rows("t", [1], [[1, 2, 3]])
        assert model.lookup("t", 1).tolist() == [1, 2, 3]


def test_records_have_the_layout_of_the_table_as_it_is_now(any_client, name):
    with any_client.open(name, tables={"t": Table(2, stepwell.Adagrad())}) as model:
        editor = any_client.edit(name)
        old = editor.get_rows("t", [1])
        model.drop_table("t")
        model.add(tables={"t": counter(lr=1, dim=4)})  # Its records are as wide.
        with pytest.raises(stepwell.InvalidArgument, match="table 't' has the state"):
            editor.put_rows("t", old)
        assert editor.get_rows("t", [1]).values.shape == (1, 4)


def test_a_restore_brings_back_a_dropped_table(any_client, name, device):
    with open_counter(any_client, name, device=device) as model:
        model.step({"t": ones(1)})
    any_client.checkpoint(name, "before")
    editor = any_client.edit(name)
    editor.drop_table("t")
    any_client.restore(name, "before")
    assert firsts(editor, 1) == [-1]
    editor.drop_table("t")
    assert not any_client.status(name).models[name].tables


def test_options_are_kept_changed_and_removed(any_client, name):
    with open_counter(any_client, name, table={"expire_after": 9}) as model:
        assert options_of(any_client, name) == (1, 9, None, "cpu")
        model.alter_table("t", admit_after=2, max_rows=50, device="disk", cache_bytes=1 << 20)
        assert options_of(any_client, name) == (2, 9, 50, "disk")
        any_client.edit(name).alter_table("t", admit_after=None, expire_after=None)
        assert options_of(any_client, name) == (1, None, 50, "disk")


def test_opening_changes_the_options_that_are_not_at_their_defaults(any_client, name):
    narrow = {"dtype": "f16"}
    options = {"admit_after": 2, "expire_after": 9, "device": "disk"}
    open_counter(any_client, name, table=narrow | options).close()
    open_counter(any_client, name, table=narrow | {"expire_after": 5, "max_rows": 50}).close()
    assert options_of(any_client, name) == (2, 5, 50, "disk")
    open_counter(any_client, name, table=narrow, device="cpu").close()
    assert options_of(any_client, name) == (2, 5, 50, "cpu")

    with pytest.raises(stepwell.InvalidArgument, match=r'"t".*dtype'):
        open_counter(any_client, name, table={"dtype": "bf16", "max_rows": 1})
    assert options_of(any_client, name) == (2, 5, 50, "cpu")
    assert table_status(any_client, name).dtype == "f16"


def test_a_longer_life_brings_back_no_row(any_client, name, device):
    with open_counter(any_client, name, device=device) as model:
        for id in range(3):
            model.step({"t": ones(id)})
        model.alter_table("t", expire_after=2)
        assert firsts(model, 0, 1, 2) == [0, -1, -1]
        model.alter_table("t", expire_after=None)
        model.skip()
        assert firsts(model, 0, 1, 2) == [0, -1, -1]


def test_moving_between_devices_changes_no_bit(any_client, client, new_name):
    with (
        open_mixed(client, new_name(), "cpu") as still,
        open_mixed(any_client, new_name(), "cpu") as moved,
    ):
        for until, device in [(3, "disk"), (6, "cpu"), (9, "disk")]:
            train_mixed(moved, until)
            for table in ("shared", "rowwise", "ftrl"):
                moved.alter_table(table, device=device)
        train_mixed(still, 9)
        assert bits_of_mixed(moved) == bits_of_mixed(still)


@pytest.mark.parametrize("shards", [1, 3])
def test_changes_survive_kill(new_cluster, shards):
    cluster = new_cluster(shards).start()
    client = stepwell.connect(cluster.address, timeout=60)
    with client.open("m", tables={"old": counter(1)}) as model:
        model.add(tables={"t": counter(2)})
        model.step({"old": ones(1), "t": ones(1)})
        model.alter_table("t", device="disk", max_rows=7)
        model.drop_table("old")
        model.step({"t": ones(1)})
        cluster.kill()
        cluster.start()
        model.step({"t": ones(1)})
        assert firsts(model, 1) == [-6]
    assert list(client.status("m").models["m"].tables) == ["t"]
    assert options_of(client, "m") == (1, None, 7, "disk")


def test_an_editor_writes_rows_while_a_round_is_open_and_takes_no_seat(any_client, name, device):
    options = {"mode": stepwell.Sync(2), "device": device}
    opening = [in_background(open_counter, any_client, name, worker=w, **options) for w in (0, 1)]
    first, second = (each.result(PATIENCE) for each in opening)
    pushing = in_background(first.step, {"t": ones(1, 1)})

    editor = any_client.edit(name)
    editor.load_rows("t", [1, 2, 3], np.full((3, DIM), 5, "f"))
    editor.delete_rows("t", [2])
    editor.put_rows("t", dataclasses.replace(editor.get_rows("t", [3]), ids=[4]))
    second.step({})
    assert pushing.result(PATIENCE).global_step == 1
    assert scanned(editor)[0] == {1: 4, 3: 5, 4: 5}
    assert [worker.name for worker in any_client.status(name).models[name].workers] == ["0", "1"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.drop_table("tt"), "no table 'tt'; did you mean 't'"),
        (lambda e: e.alter_table("tt", max_rows=1), "no table 'tt'"),
        (lambda e: e.delete_rows("tt", []), "no table 'tt'"),
        (lambda e: e.alter_table("t", max_rows=0), "table 't': max_rows must be"),
        (lambda e: e.alter_table("t", max_rows=1, device="gpu"), "table 't': device must be"),
        (lambda e: e.alter_table("t", device=None), "table 't': device must be"),
        (lambda e: e.alter_table("t", max_rows=1, admit_after=2**31), '"t".*admit_after'),
        (lambda e: e.load_rows("t", [1], [[1.0]]), "table 't'.*width 1, and not 8"),
    ],
)
def test_a_bad_edit_names_its_cause_and_changes_nothing(client, name, call, message):
    open_counter(client, name).close()
    with pytest.raises(stepwell.InvalidArgument, match=message):
        call(client.edit(name))
    assert options_of(client, name) == (1, None, None, "cpu")


def test_there_is_no_editor_without_a_model(client, name):
    with pytest.raises(stepwell.NotFound, match=name):
        client.edit(name)
