"""What a server has run within its memory limit, it recovers within the same limit."""

import numpy as np
import pytest

import stepwell
from tests.python.waiting import eventually
from tests.sharding import job

FLOATS_PER_MIB = 2**18
#: This leaves 64 MiB for tensors.
LIMIT = "128MiB"
ON_DISK = {"t": stepwell.Table(256, device="disk")}


def rows(first, count):
    """A gradient for the table "t", in which a row takes 1 KiB."""
    return {"t": stepwell.Rows(first + np.arange(count), np.ones((count, 256), np.float32))}


@pytest.mark.parametrize("shards", [1, 2])
def test_state_that_one_small_group_has_is_not_asked_for_the_rest(new_cluster, shards):
    cluster = new_cluster(shards, memory_limit=LIMIT).start()
    client = job.connect(cluster)
    ones = {"w": np.ones(shards * 24 * FLOATS_PER_MIB, np.float32), "b": np.ones(4, np.float32)}
    client.open("m", ones, optimizer=stepwell.SGD(lr=1))
    groups = [{"params": ["b"], "momentum": 0.5}]
    model = client.open("m", optimizer=stepwell.SGD(lr=1), groups=groups)
    model.step(ones)
    client.checkpoint("m", "first")

    cluster.stop()
    cluster.start()
    assert model.step(ones).global_step == 2
    assert (model.params["w"][-1], model.params["b"][-1]) == (-1, -1.5)
    client.restore("m", "first")
    assert client.read("m").global_step == 1


def test_a_tables_cache_gives_way_to_a_tensor_in_the_journal(mortal_server):
    server = mortal_server(memory_limit=LIMIT)
    client = stepwell.connect(server.address, timeout=120)
    sgd = stepwell.SGD(lr=1)
    # This keeps the cache small until the tensor comes. In recovery, nothing does.
    client.open("idle", {"x": np.zeros(20 * FLOATS_PER_MIB, np.float32)}, optimizer=sgd).close()
    ids = np.arange(30 * FLOATS_PER_MIB // 256)
    model = client.open(
        "m",
        {"b": [0.0]},
        optimizer=sgd,
        tables=ON_DISK,
        rows={"t": (ids, np.ones((len(ids), 256), np.float32))},
    )
    ones = {"w": np.ones(16 * FLOATS_PER_MIB, np.float32)}
    model.add(ones)
    model.step(ones)

    server.kill()
    server.start()
    assert model.step(ones).global_step == 2
    assert model.params["w"][-1] == -1
    assert model.lookup("t", ids[::1000]).min() == 1


def test_a_cache_that_recovery_filled_gives_way_to_a_large_step(mortal_server):
    server = mortal_server(memory_limit=LIMIT)
    client = stepwell.connect(server.address, timeout=120)
    params = {"w": np.zeros(8 * FLOATS_PER_MIB, np.float32)}
    model = client.open("m", params, optimizer=stepwell.SGD(lr=1), tables=ON_DISK)
    for part in range(3):
        model.step(rows(15_000 * part, 15_000))
    before = model.lookup("t", [0])

    server.kill()
    server.start()
    assert model.lookup("t", np.arange(15_000))[0].tolist() == before[0].tolist()
    assert model.step(rows(0, 15_000)).global_step == 4


@pytest.mark.parametrize("shards", [1, 2])
def test_a_cache_gives_way_to_another_model(new_cluster, shards):
    client = job.connect(new_cluster(shards, memory_limit=LIMIT).start())
    sparse = client.open("sparse", {"b": [0.0]}, optimizer=stepwell.SGD(lr=1), tables=ON_DISK)
    for part in range(30 * shards):
        sparse.step(rows(1000 * part, 1000))
    before = sparse.lookup("t", np.arange(0, 30_000, 100))

    ones = {"w": np.ones(shards * 18 * FLOATS_PER_MIB, np.float32)}
    assert client.open("dense", ones, optimizer=stepwell.SGD(lr=1)).step(ones).global_step == 1
    assert not client.status().models["sparse"].unloaded
    assert sparse.lookup("t", np.arange(0, 30_000, 100)).tolist() == before.tolist()


def test_replay_finds_the_expired_rows_that_the_run_had_freed(mortal_server):
    server = mortal_server(memory_limit=LIMIT, snapshot_every="3s")
    # The table is to fill the limit, of which shared memory would take a part.
    client = stepwell.connect(server.address, timeout=120, transport="tcp")
    tables = {"t": stepwell.Table(256, expire_after=20)}
    model = client.open("m", {"b": [0.0]}, optimizer=stepwell.SGD(lr=1), tables=tables)
    in_use = [(5000 * part, 5000) for part in range(10)]
    seen_once = [(10**6, 4500), (10**6 + 4500, 4500)]
    for first, count in [*in_use, *seen_once, *in_use, *in_use[:2], (10_000, 3700)]:
        model.step(rows(first, count))
    while model.global_step < 30:
        model.step({"b": [1.0]})
    eventually(lambda: client.status().models["m"].snapshot_step == 30)
    model.step({"b": [1.0]})
    model.step({"b": [1.0]})
    model.step(rows(2 * 10**6, 4000))

    server.kill()
    server.start()
    assert client.read("m").global_step == 33


def test_models_that_fitted_together_all_come_back_though_each_refills_a_cache(mortal_server):
    server = mortal_server(memory_limit=LIMIT)
    client = stepwell.connect(server.address, timeout=120)
    params = {"w": np.zeros(7 * FLOATS_PER_MIB, np.float32)}
    sgd = stepwell.SGD(lr=1)
    models = [client.open(name, params, optimizer=sgd, tables=ON_DISK) for name in "abc"]
    for part in range(60):
        for model in models:
            model.step(rows(400 * part, 400))
    before = [model.lookup("t", [0]).tolist() for model in models]

    server.kill()
    server.start()
    assert [model.lookup("t", [0]).tolist() for model in models] == before
    assert [model.step(params).global_step for model in models] == [61] * 3
