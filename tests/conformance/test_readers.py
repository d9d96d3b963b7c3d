"""Readers, checkpoints, restoring and deleting."""

import pytest

import stepwell
from tests.conformance.actor import PLAIN
from tests.python.waiting import in_background


def test_a_reader_follows_a_job_from_before_it_exists_until_it_finishes(connect, name):
    reader = connect()
    reading = in_background(reader.read, model=name, wait=True)
    worker = connect().create(name)
    reading.result()

    pulling = in_background(reader.pull, after=1)
    worker.step({"w": [1]})
    worker.step({"w": [1]})
    pulling.result()
    assert (reader.values(), reader.view().finished) == ({"w": [-2]}, False)

    pulling = in_background(reader.pull, after=2)
    worker.close()
    pulling.result()
    assert (reader.view().global_step, reader.view().finished) == (2, True)


def test_a_checkpoint_can_be_listed_read_and_deleted(connect, name):
    worker, reader = connect().create(name), connect()
    worker.step({"w": [1]})
    kept = worker.checkpoint(model=name, name="one")
    worker.step({"w": [1]})
    assert worker.checkpoints(model=name) == [kept] == [{"name": "one", "global_step": 1}]
    with pytest.raises(stepwell.AlreadyExists, match="one"):
        worker.checkpoint(model=name, name="one")

    reader.read(model=name, checkpoint="one")
    assert (reader.view().global_step, reader.values()) == (1, {"w": [-1]})

    worker.delete_checkpoint(model=name, name="one")
    assert worker.checkpoints(model=name) == []
    with pytest.raises(stepwell.NotFound, match="one"):
        worker.delete_checkpoint(model=name, name="one")


def test_restoring_rolls_back_workers_and_carries_readers_along(connect, name):
    worker, reader = connect().create(name, optimizer=PLAIN | {"momentum": 0.5}), connect()
    worker.step({"w": [4]}, cursor="first")
    worker.checkpoint(model=name, name="one")
    worker.step({"w": [4]}, cursor="second")
    reader.read(model=name)

    restored = worker.restore(model=name, name="one")
    assert restored["global_step"] == 1
    assert restored["generation"] != worker.view().generation
    assert {"name": restored["saved_as"], "global_step": 2} in worker.checkpoints(model=name)
    with pytest.raises(stepwell.RolledBack):
        worker.step({"w": [4]})

    reader.pull(after=2)
    assert (reader.view().generation, reader.values()) == (restored["generation"], {"w": [-4]})
    worker.open(model=name)
    assert worker.view().cursor == "first"
    worker.step({"w": [0]})
    assert worker.values() == {"w": [-6]}


def test_deleting_frees_the_name(connect, name):
    worker, reader = connect().create(name), connect()
    reader.read(model=name)
    worker.delete(model=name)
    for call in (reader.pull, lambda: worker.step({"w": [1]}), lambda: worker.delete(model=name)):
        with pytest.raises(stepwell.NotFound, match=name):
            call()

    worker.create(name, {"w": [1, 2]})
    reader.pull()
    assert reader.values() == {"w": [1, 2]}


def test_a_reader_waits_for_creation_only_once(connect, name):
    worker, reader = connect().create(name), connect()
    reader.read(model=name, wait=True)
    worker.delete(model=name)
    with pytest.raises(stepwell.NotFound, match=name):
        reader.pull()
