"""Every change reaches all shards or none, under both durability settings."""

import grpc
import numpy as np
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.python.waiting import PATIENCE, await_timeout, eventually, in_background
from tests.sharding import job

pytestmark = pytest.mark.slow

ONES = np.ones(job.SPREAD, np.float32)


@pytest.fixture(params=["journal", "snapshot"])
def cluster(request, new_cluster):
    return new_cluster(3, durability=request.param, snapshot_every="1h").start()


@pytest.fixture
def forgetful(new_cluster):
    """Its steps are in memory only."""
    return new_cluster(3, durability="snapshot", snapshot_every="1h").start()


def reserved(client):
    return [shard.memory_reserved_bytes for shard in client.status().shards]


def test_a_fault_in_any_part_of_a_push_changes_no_shard(cluster, name):
    client = job.connect(cluster)
    model = job.join(client, name)
    job.advance(model, 1)
    for shard in range(3):
        grads = job.noise(1)
        grads["spread"][shard * job.CHUNK] = np.nan
        with pytest.raises(stepwell.NonFinite, match=r'worker "0".*"spread"'):
            model.step(grads, cursor=b"99")
    for size in (job.SPREAD - 1, job.SPREAD + 1):
        with pytest.raises(stepwell.InvalidArgument, match="spread"):
            model.step(job.noise(1) | {"spread": np.ones(size)}, cursor=b"99")

    assert job.digest(client.read(name)) == job.expected(1)
    job.advance(model, 3)
    assert job.digest(model) == job.expected(3)


@pytest.mark.parametrize("excess", [-1, 1])
def test_a_follower_refuses_a_part_of_the_wrong_size(three_shards, name, excess):
    """Both clients check sizes before they send, so this speaks the protocol itself."""
    client = job.connect(three_shards)
    model = client.open(name, {"w": ONES}, optimizer=stepwell.SGD(lr=1))
    count = job.CHUNK + excess
    request = pb.StepRequest(
        session=model._seat.session,
        slices=[{"name": "w", "offset": job.CHUNK, "count": count}],
        data=(9 * ONES[:count]).tobytes(),
        push={"sequence": 1},
    )
    with grpc.insecure_channel(three_shards.addresses[1], [("grpc.enable_http_proxy", 0)]) as to:
        step = to.stream_stream("/stepwell.v1.ParameterServer/Step")
        with pytest.raises(grpc.RpcError, match=r'(?s)INVALID_ARGUMENT.*"w".*were sent'):
            next(step(iter([request.SerializeToString()]), timeout=PATIENCE))

    assert model.step({"w": ONES}).global_step == 1
    assert not client.read(name).params["w"].any()


def test_a_push_that_the_lead_refuses_leaves_nothing_on_the_followers(cluster, name):
    model = job.join(job.connect(cluster), name)
    with pytest.raises(stepwell.InvalidArgument, match="lr"):
        model.step(job.noise(9), lr=-1)
    job.advance(model, 3)
    assert job.digest(model) == job.expected(3)


def test_an_add_waits_for_a_follower_and_outlasts_a_restart(cluster, name):
    client = job.connect(cluster)
    model = client.open(name, {"w": ONES}, optimizer=stepwell.SGD(lr=1))
    cluster.stop(1)
    adding = in_background(model.add, {"head": 5 * ONES})
    assert client.status(name).models[name].tensors == 1
    cluster.start()
    adding.result()
    model.step({"w": ONES, "head": ONES})
    cluster.stop()
    cluster.start()

    np.testing.assert_equal(dict(client.read(name).params), {"w": 0 * ONES, "head": 4 * ONES})


def test_a_restore_returns_every_shard_and_outlasts_a_kill(cluster, name):
    client = job.connect(cluster)
    model = job.join(client, name)
    job.advance(model, 1)
    client.checkpoint(name, "one")
    job.advance(model, 2)
    model.add({"head": ONES})
    restored = client.restore(name, "one")
    with pytest.raises(stepwell.RolledBack):
        job.advance(model, 3)
    cluster.kill()
    cluster.start()

    assert client.read(name, checkpoint=restored.saved_as).params["head"].all()
    model = client.open(name)
    assert job.digest(model) == job.expected(1)
    job.advance(model, 3)
    assert job.digest(model) == job.expected(3)


def test_a_checkpoint_and_a_restore_wait_for_a_follower(cluster, name, request):
    client = job.connect(cluster)
    model = job.join(client, name)
    job.advance(model, 1)
    cluster.stop(1)
    saving = in_background(client.checkpoint, name, "one")
    # Without a journal the follower took a snapshot as it stopped, which the checkpoint just names.
    if request.node.callspec.params["cluster"] == "journal":
        assert client.checkpoints(name) == []
    cluster.start()
    assert saving.result().global_step == 1
    assert job.digest(client.read(name, checkpoint="one")) == job.expected(1)

    job.advance(model, 2)
    cluster.stop(2)
    restoring = in_background(client.restore, name, "one")
    cluster.start()
    assert job.digest(client.read(name, checkpoint=restoring.result().saved_as)) == job.expected(2)
    assert job.digest(client.read(name)) == job.expected(1)


def test_a_restore_that_has_to_be_retried_leaves_no_checkpoints_behind(cluster, name):
    client = job.connect(cluster)
    job.advance(job.join(client, name), 1)
    client.checkpoint(name, "one")
    first = client.restore(name, "one")  # Now the lead can save its part with no follower's help.
    hasty = stepwell.connect(cluster.address, timeout=1, connect_timeout=PATIENCE)
    cluster.stop(2)
    await_timeout(lambda: hasty.restore(name, "one"), "shard 2")
    eventually(lambda: {each.name for each in client.checkpoints(name)} == {"one", first.saved_as})
    cluster.start()


@pytest.mark.parametrize("down", [[], [1]], ids=["all up", "a follower down"])
def test_deleting_frees_every_shard_and_the_name(cluster, name, down):
    client = job.connect(cluster)
    job.await_health(cluster)
    idle = reserved(client)
    job.join(client, name).close()
    client.checkpoint(name, "kept")
    assert all(np.greater(reserved(client), idle))
    for shard in down:
        cluster.kill(shard)
    client.delete(name)
    cluster.start()

    job.await_health(cluster)
    eventually(lambda: reserved(client) == idle)
    assert not client.open(name, {"w": ONES}, optimizer=stepwell.SGD()).resumed
    assert client.checkpoints(name) == []
    np.testing.assert_equal(dict(client.read(name).params), {"w": ONES})


@pytest.mark.parametrize("victim", [0, 1], ids=["lead", "follower"])
def test_a_kill_under_snapshot_durability_rolls_every_shard_back(forgetful, name, victim):
    client = job.connect(forgetful)
    model = job.join(client, name)
    job.advance(model, 1)
    forgetful.stop()  # Which takes a snapshot.
    forgetful.start()
    job.advance(model, 3)
    forgetful.kill(victim)
    forgetful.start()

    with pytest.raises(stepwell.RolledBack):
        job.advance(model, 4)
    again = client.open(name)
    assert again.generation != model.generation
    assert (again.global_step, again.cursor, job.digest(again)) == (1, b"1", job.expected(1))
    job.advance(again, 3)
    assert job.digest(again) == job.expected(3)


@pytest.mark.parametrize(
    "waves",
    [[[1]], [[0]], [[0, 1, 2]], [[0], [1], [2]], [[2], [1], [0]]],
    ids=["follower", "lead", "all at once", "lead first", "lead last"],
)
def test_a_clean_stop_under_snapshot_durability_loses_nothing(forgetful, name, waves):
    model = job.join(job.connect(forgetful), name)
    job.advance(model, 2)
    for shards in waves:
        forgetful.stop(*shards)
    forgetful.start()
    job.advance(model, 3)
    assert job.digest(model) == job.expected(3)


def test_a_clean_stop_just_after_the_cluster_forms_loses_nothing(forgetful, name):
    """So soon that the lead has given orders, and has not yet greeted its followers again."""
    client, ones = job.connect(forgetful), {"a": [1], "b": [1], "c": [1]}
    model = client.open(name, ones, optimizer=stepwell.SGD(lr=1))
    for step in range(1, 4):
        assert model.step(ones).global_step == step
        forgetful.stop()
        forgetful.start()
        job.await_health(forgetful)
    assert client.read(name).global_step == 3
