"""Where rows are kept, and what is killed on the way, changes no bit."""

import random
import threading

import numpy as np
import pytest

import stepwell
from tests.faults.job import ending
from tests.python.waiting import PATIENCE, in_background, timing_out
from tests.tables.jobs import (
    bits_of_mixed,
    ones,
    open_counter,
    open_mixed,
    table_status,
    train_mixed,
)

STEPS = 40


def run_job(client, name, device, before_push=lambda step: None):
    """Two workers. The first calls `before_push`."""

    def work(worker, *hooks):
        with open_mixed(client, name, device, mode=stepwell.Sync(2), worker=worker) as model:
            train_mixed(model, STEPS, *hooks)

    for done in [in_background(work, 0, before_push), in_background(work, 1)]:
        done.result(PATIENCE)
    return bits_of_mixed(client.read(name))


@pytest.fixture(scope="module")
def expected(client, new_name):
    return run_job(client, new_name(), "cpu")


def test_disk_ends_on_the_bits_of_cpu(client, name, expected):
    assert run_job(client, name, "disk") == expected
    status = table_status(client, name, "shared")
    assert status.cache_misses > 2 * status.rows, "rows should have left the cache, and come back"


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_three_shards_end_on_the_bits_of_one(three_shards, name, expected, device):
    assert run_job(stepwell.connect(three_shards.address, timeout=60), name, device) == expected


def killed_job(address, seed, restart):
    """Calls `restart` at seeded moments. Each step writes rows back, since few fit in the cache."""
    chance = random.Random(seed)
    delays = {step: chance.uniform(0, 0.005) for step in chance.sample(range(5, STEPS - 5), 3)}
    kills = []

    def before_push(step):
        if step in delays:
            for kill in kills:
                kill.join()
            kills.append(threading.Timer(delays.pop(step), restart, [chance]))
            kills[-1].start()

    bits = run_job(stepwell.connect(address, timeout=60), "m", "disk", before_push)
    kills[-1].join()
    assert len(kills) == 3
    return bits


@pytest.mark.parametrize(("seed", "snapshot_every"), [(1, "60s"), (2, "10ms")])
def test_kills_during_write_back_change_nothing(mortal_server, expected, seed, snapshot_every):
    server = mortal_server(snapshot_every=snapshot_every)
    assert killed_job(server.address, seed, lambda _: (server.kill(), server.start())) == expected


def test_killed_shards_change_nothing(new_cluster, expected):
    cluster = new_cluster(3, snapshot_every="50ms").start()
    order = [0, 1, 2]

    def restart(chance):
        cluster.kill(order.pop(chance.randrange(len(order))))
        cluster.start()

    assert killed_job(cluster.address, 3, restart) == expected


def test_a_capture_that_is_never_saved_holds_up_no_step(new_cluster, expected):
    cluster = new_cluster(3).start(0, fail_at="captured:2").start()

    def before_push(step):
        if step == STEPS // 2:
            other = stepwell.connect(cluster.address)
            with timing_out(other, once=lambda: ending(cluster.servers[0].pid)):
                other.checkpoint("m", "half")
            cluster.kill(0)
            cluster.start()

    # A follower lets a capture go by itself only after 30 s.
    client = stepwell.connect(cluster.address, timeout=25)
    assert run_job(client, "m", "disk", before_push) == expected


@pytest.mark.parametrize("stride", [1, 3, 3 << 32])
def test_shards_hold_equal_shares_of_regular_ids(three_shards, name, stride):
    client = stepwell.connect(three_shards.address, timeout=60)
    with open_counter(client, name) as model:
        model.step({"t": ones(*np.arange(9000) * stride)})
    assert table_status(client, name).shard_rows == pytest.approx([3000] * 3, rel=0.06)
