"""A write of rows that is too large for one frame of the log is still all or nothing."""

import numpy as np
import pytest

import stepwell
from tests.faults.job import ending
from tests.python.waiting import in_background, timing_out

DIM = 256
#: With this limit, a write of over 8 MiB is committed by a snapshot.
MEMORY = "160MiB"
IDS = np.arange(20 << 10)  # 20 MiB of rows.


def open_table(address):
    tables = {"t": stepwell.Table(DIM, stepwell.SGD(lr=1), init=None)}
    return stepwell.connect(address).open("m", tables=tables, takeover=True)


def filled(value, ids=IDS):
    return np.full((len(ids), DIM), value, "f")


def step(model):
    """Takes 1 from the first row, in a change that only the log has."""
    model.step({"t": stepwell.Rows(IDS[:1], filled(1, IDS[:1]))})


def firsts(model):
    return np.concatenate([model.lookup("t", ids)[:, 0] for ids in np.split(IDS, 10)]).tolist()


@pytest.mark.parametrize("durability", ["journal", "snapshot"])
@pytest.mark.parametrize("shards", [1, 2])
def test_one_that_does_not_fit_changes_nothing(new_cluster, shards, durability):
    cluster = new_cluster(shards, memory_limit=MEMORY, durability=durability).start()
    model = open_table(cluster.address)
    step(model)
    too_many = np.arange(shards * 100 << 10)
    with pytest.raises(stepwell.ResourceExhausted):
        model.load_rows("t", too_many, filled(7, too_many))
    step(model)
    assert firsts(model) == [-2] + [0] * (len(IDS) - 1)


@pytest.mark.parametrize(("shards", "victim"), [(1, 0), (2, 0), (2, 1)])
def test_a_crash_before_its_commit_leaves_none_of_it(new_cluster, shards, victim):
    cluster = new_cluster(shards, memory_limit=MEMORY).start(victim, fail_at="saved:2").start()
    model = open_table(cluster.address)
    step(model)
    with timing_out(model, once=lambda: ending(cluster.servers[victim].pid)):
        model.load_rows("t", IDS, filled(7))
    cluster.kill(victim)
    cluster.start()
    assert firsts(open_table(cluster.address)) == [-1] + [0] * (len(IDS) - 1)


@pytest.mark.parametrize("shards", [1, 2])
def test_readers_see_all_or_none_and_a_crash_loses_none(new_cluster, shards):
    cluster = new_cluster(shards, memory_limit=MEMORY).start()
    model = open_table(cluster.address)
    reader = stepwell.connect(cluster.address).read("m")
    writing = in_background(model.load_rows, "t", IDS, filled(7))
    seen = set()
    while not writing.done():
        seen.add(tuple(reader.lookup("t", IDS[[0, -1]])[:, 0]))
    writing.result()
    assert seen <= {(0, 0), (7, 7)}

    step(model)
    cluster.kill()
    cluster.start()
    assert firsts(model) == [6] + [7] * (len(IDS) - 1)
