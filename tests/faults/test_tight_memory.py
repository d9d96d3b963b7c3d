"""What a server has run within its memory limit, it recovers within the same limit."""

import numpy as np
import pytest

import stepwell
from tests.sharding import job

FLOATS_PER_MIB = 2**18
#: This leaves 64 MiB for tensors.
LIMIT = "128MiB"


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
        tables={"t": stepwell.Table(256, device="disk")},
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
