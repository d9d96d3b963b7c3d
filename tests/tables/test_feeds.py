"""Scans: all of a table's rows, and those that have changed since a step."""

import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stepwell
from stepwell import Rows, Table
from tests.python.waiting import eventually
from tests.tables.jobs import DIM, IDS, ones, open_counter, scanned, table_status

WIDE = 1024
MANY = np.arange(12 << 10)  # 48 MiB of wide rows, which is more than gRPC holds back.


def open_large(client, name, device="cpu"):
    model = client.open(name, tables={"t": Table(WIDE, stepwell.SGD(lr=1), device=device)})
    for ids in np.split(MANY, 12):
        model.load_rows("t", ids, np.broadcast_to(ids[:, None].astype("f"), (len(ids), WIDE)))
    return model


def test_every_handle_scans_the_rows_that_take_room(any_client, name, device):
    tables = {"t": Table(DIM, stepwell.Adagrad(), device=device, admit_after=2), "u": Table(1)}
    with any_client.open(name, tables=tables, optimizer=stepwell.SGD()) as model:
        for ids in (IDS, IDS[:500]):
            model.step({"t": ones(*ids), "u": ones(1, dim=1)})
        for view in (model, any_client.read(name), any_client.edit(name)):
            batches = list(view.scan("t"))
            ids = np.concatenate([batch.ids for batch in batches])
            assert sorted(ids) == sorted(IDS[:500])
            assert_array_equal(np.concatenate([b.values for b in batches]), model.lookup("t", ids))
            assert {(b.global_step, b.generation, len(b.deleted)) for b in batches} == {
                (2, model.generation, 0)
            }


def test_a_scan_of_nothing_has_one_batch(any_client, name):
    with open_counter(any_client, name) as model:
        model.skip()
        (batch,) = model.scan("t")
    assert (batch.global_step, batch.ids.shape, batch.values.shape) == (1, (0,), (0, DIM))


def test_rows_come_as_float32_in_the_wires_precision(any_client, name):
    open_counter(any_client, name, rows={"t": ([1], [[1 + 2**-10] * DIM])}).close()
    (batch,) = any_client.read(name, wire="bf16").scan("t")
    assert (batch.values.dtype, batch.values[0, 0]) == (np.float32, 1)


def test_a_feed_has_what_was_stepped_written_deleted_and_forgotten(any_client, name, device):
    with open_counter(any_client, name, device=device, table={"expire_after": 3}) as model:
        reader = any_client.read(name)
        model.step({"t": ones(1)})
        model.step({"t": ones(2, 3, 4)})
        assert scanned(reader) == ({1: -1, 2: -1, 3: -1, 4: -1}, set(), 2)
        assert scanned(reader, since=2) == ({}, set(), 2)

        model.step({"t": ones(2)})
        model.delete_rows("t", [3, 99])
        model.load_rows("t", [5], np.full((1, DIM), 7, "f"))
        model.skip()
        assert scanned(reader, since=2) == ({2: -2, 5: 7}, {1, 3}, 4)
        assert scanned(reader, since=4) == ({}, set(), 4)


def test_a_write_after_a_scan_is_in_the_next_though_no_step_follows(any_client, name):
    with open_counter(any_client, name) as model:
        model.step({"t": ones(1, 2)})
        _, _, step = scanned(model)
        any_client.edit(name).delete_rows("t", [1])
        assert scanned(model, since=step) == ({}, {1}, step)


def test_a_checkpoint_is_scanned_as_it_was(any_client, name, device):
    with open_counter(any_client, name, device=device) as model:
        model.step({"t": ones(1, 2)})
        model.step({"t": ones(2)})
        any_client.checkpoint(name, "two")
        model.step({"t": ones(1, 3)})
    kept = any_client.read(name, checkpoint="two")
    assert scanned(kept) == ({1: -1, 2: -2}, set(), 2)
    assert scanned(kept, since=1) == ({2: -2}, set(), 2)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_feed_goes_on_across_restarts(new_cluster, shards, device):
    cluster = new_cluster(shards).start()
    client = stepwell.connect(cluster.address, timeout=60)
    with open_counter(client, "m", device=device) as model:
        reader = client.read("m")
        model.step({"t": ones(*range(30))})
        assert scanned(reader)[2] == 1
        for step, end in enumerate((cluster.kill, cluster.stop), 1):
            model.delete_rows("t", range(10 * step, 10 * step + 10))
            model.step({"t": ones(0)})
            end()
            cluster.start()
            gone = set(range(10 * step, 10 * step + 10))
            assert scanned(reader, since=step) == ({0: -1 - step}, gone, step + 1)


def test_a_restore_breaks_the_feed_even_once_its_step_is_reached_again(any_client, name):
    model = open_counter(any_client, name)
    any_client.checkpoint(name, "start")
    model.step({"t": ones(1)})
    reader = any_client.read(name)
    (old,) = reader.scan("t")
    any_client.restore(name, "start")
    with any_client.open(name) as model:
        model.step({"t": ones(2)})
        model.step({"t": ones(3)})
        stranger = any_client.edit(name)
        for view, options in [
            (reader, {}),
            (stranger, {}),
            (stranger, {"generation": old.generation}),
        ]:
            with pytest.raises(stepwell.FeedBroken, match=r"restored.*scan the whole") as raised:
                next(view.scan("t", since=1, **options))
            assert isinstance(raised.value, stepwell.RolledBack)

        assert scanned(stranger, since=1, generation=model.generation) == ({3: -1}, set(), 2)
        assert scanned(reader) == ({2: -1, 3: -1}, set(), 2)
        model.step({"t": ones(4)})
        assert scanned(reader, since=2) == ({4: -1}, set(), 3)


def test_a_handle_remembers_the_generation_of_its_last_scan(any_client, name):
    with open_counter(any_client, name) as model:
        model.step({"t": ones(1)})
    any_client.checkpoint(name, "one")
    any_client.restore(name, "one")
    reader = any_client.read(name)
    with pytest.raises(stepwell.FeedBroken):
        scanned(reader, since=1)
    assert scanned(reader) == ({1: -1}, set(), 1)
    assert scanned(reader, since=1) == ({}, set(), 1)


@pytest.mark.parametrize("steps_between", [0, 1])
def test_a_feed_does_not_run_on_into_another_table_of_the_same_name(
    any_client, name, steps_between
):
    with open_counter(any_client, name) as model:
        model.step({"t": ones(1)})
        reader = any_client.read(name)
        assert scanned(reader)[2] == 1
        for _ in range(steps_between):
            model.skip()
        model.drop_table("t")
        with pytest.raises(stepwell.InvalidArgument, match='"t"'):
            scanned(reader, since=1)
        model.add(tables={"t": Table(DIM, stepwell.SGD(lr=1), init=None)})
        model.step({"t": ones(2)})
        assert table_status(any_client, name).earliest_since > 1
        with pytest.raises(stepwell.FeedBroken):
            scanned(reader, since=1)
        assert scanned(reader)[0] == {2: -1}


def test_a_bad_scan_names_its_cause(any_client, name):
    with open_counter(any_client, name) as model:
        with pytest.raises(stepwell.FeedBroken):
            scanned(model, since=1)
        with pytest.raises(stepwell.InvalidArgument, match="since must be a whole number"):
            model.scan("t", since=-1)
        with pytest.raises(stepwell.InvalidArgument, match='"u"'):
            scanned(model, "u")
        assert model.step({"t": ones(1)}).global_step == 1


def test_a_scan_shows_one_step_in_bounded_memory_while_training_goes_on(any_client, name, device):
    with open_large(any_client, name, device) as model:
        everywhere, seen = Rows(MANY[::64], np.ones((len(MANY) // 64, WIDE), "f")), []
        tracemalloc.start()
        try:
            for number, batch in enumerate(any_client.read(name).scan("t")):
                assert (batch.values == batch.ids[:, None]).all()
                seen += batch.ids.tolist()
                if number < 3:
                    model.step({"t": everywhere})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    any_client.delete(name)
    assert sorted(seen) == MANY.tolist()
    assert peak < len(MANY) * WIDE * 4 / 2


def test_a_scan_that_is_dropped_ends_its_calls(any_client, name):
    def calls():
        return {thread for thread in threading.enumerate() if thread.name == "stepwell-call"}

    open_large(any_client, name).close()
    reader, before = any_client.read(name), calls()
    scan = reader.scan("t")
    next(scan)
    assert calls() - before
    del scan
    eventually(lambda: not calls() - before)
    any_client.delete(name)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_scan_that_is_cut_short_raises(new_cluster, shards):
    cluster = new_cluster(shards).start()
    model = open_large(stepwell.connect(cluster.address, timeout=60), "m")
    scan = model.scan("t")
    next(scan)
    cluster.kill(shards - 1)
    cluster.start()
    with pytest.raises(stepwell.Unavailable, match="scan of table 't' was cut short"):
        list(scan)
    assert len(scanned(model)[0]) == len(MANY)
