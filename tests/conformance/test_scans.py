"""Scans of a table, whole or of what has changed."""

import numpy as np
import pytest

import stepwell
from stepwell import Rows
from tests.conformance.actor import ZEROS
from tests.conformance.drivers import DRIVERS


@pytest.fixture(params=DRIVERS)
def language(request):
    """The Rust crate has no tables."""
    return request.param


def touch(worker, *ids):
    worker.step({"t": Rows(ids, np.ones((len(ids), 2)))})


def test_every_handle_scans_the_rows_of_one_step(create, connect, name):
    worker, reader, kept, editor = create(), connect(), connect(), connect()
    empty = worker.scan("t")
    assert (empty.rows, empty.global_step, empty.generation) == ({}, 0, worker.view().generation)

    touch(worker, -(2**63), 1)
    worker.checkpoint(model=name, name="first")
    touch(worker, 1, 2)
    reader.read(model=name)
    editor.edit(model=name)
    for handle in (worker, reader, editor):
        scan = handle.scan("t")
        assert scan.rows == {-(2**63): [-1, -1], 1: [-2, -2], 2: [-1, -1]}
        assert (scan.global_step, scan.deleted) == (2, set())
    kept.read(model=name, checkpoint="first")
    scan = kept.scan("t")
    assert (scan.rows, scan.global_step) == ({-(2**63): [-1, -1], 1: [-1, -1]}, 1)
    for wrong in ("absent", "w"):
        with pytest.raises(stepwell.InvalidArgument, match=f"""["']{wrong}["']"""):
            reader.scan(wrong)


def test_a_large_table_comes_in_several_batches(create):
    worker = create({"t": ZEROS | {"dim": 500}})
    ids = np.arange(2500) * -3
    values = np.arange(ids.size * 500, dtype=np.float32).reshape(-1, 500)
    worker.load_rows(table="t", ids=ids, values=values)
    scan = worker.scan("t")
    assert scan.rows == dict(zip(ids.tolist(), values.tolist(), strict=True))
    assert scan.batches > 1


def test_a_feed_has_what_was_stepped_written_deleted_and_expired(create, connect, name):
    worker, reader = create({"t": ZEROS | {"expire_after": 3}}), connect()
    touch(worker, 1)
    touch(worker, 2, 3, 4)
    touch(worker, 2, 3, 4)
    reader.read(model=name)
    served = reader.scan("t")
    assert served.rows.keys() == {1, 2, 3, 4}
    idle = reader.scan("t", since=served.global_step)
    assert (idle.rows, idle.deleted, idle.global_step) == ({}, set(), 3)

    worker.delete_rows(table="t", ids=[2])
    worker.load_rows(table="t", ids=[5], values=[[7, 8]])
    touch(worker, 3)
    touch(worker, 3)
    changes = reader.scan("t", since=served.global_step)
    assert (changes.rows, changes.deleted) == ({3: [-4, -4], 5: [7, 8]}, {1, 2})
    assert worker.table_status(name, "t", "earliest_since")[0] <= served.global_step


def test_a_feed_is_broken_by_a_restore_and_starts_again(create, connect, name):
    worker, reader = create(), connect()
    touch(worker, 1)
    worker.checkpoint(model=name, name="first")
    touch(worker, 2)
    reader.read(model=name)
    before = reader.scan("t")
    with pytest.raises(stepwell.FeedBroken):
        reader.scan("t", since=3)

    worker.restore(model=name, name="first")
    worker.open(model=name)
    touch(worker, 3)
    for options in ({}, {"generation": before.generation}):
        with pytest.raises(stepwell.FeedBroken):
            reader.scan("t", since=2, **options)
    after = reader.scan("t")
    assert (after.rows.keys(), after.global_step) == ({1, 3}, 2)

    touch(worker, 4)
    assert reader.scan("t", since=2).rows.keys() == {4}  # It remembers the generation.
    assert worker.scan("t", since=2, generation=after.generation).rows.keys() == {4}
    with pytest.raises(stepwell.FeedBroken):
        worker.scan("t", since=2)


def test_a_feed_goes_on_across_a_restart(connect, new_servers, name):
    servers = new_servers()
    worker = connect(servers.address).create(name, tables={"t": ZEROS})
    touch(worker, 1, 2, 3)
    assert worker.scan("t").global_step == 1
    worker.delete_rows(table="t", ids=[1])
    touch(worker, 2)
    servers.kill()
    servers.start()
    changes = worker.scan("t", since=1)
    assert (changes.rows, changes.deleted) == ({2: [-2, -2]}, {1})
