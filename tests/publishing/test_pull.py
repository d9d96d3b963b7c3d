"""Readers and workers get differences, and the whole on any doubt."""

import numpy as np
import pytest

import stepwell
from stepwell import _client, _receiver
from stepwell._arrays import BF16, F32, SPARSE
from stepwell._push import Packer
from stepwell._replica import Replica
from tests.publishing.versions import assert_holds, counting, nudged, scribble, size_of, weights
from tests.python.waiting import PATIENCE, in_background

COUNT = 800_000


def take_for_slow(reader):
    """It then asks for deltas wherever they are smaller, until it next times a whole transfer."""
    reader._link.note(10**9, seconds=1000)


@pytest.fixture
def following(connect, name):
    """A client that has published `weights()`, and a reader that holds them."""
    client = connect()
    client.publish(name, weights())
    return client, client.read(name)


def test_a_reader_gets_one_merged_delta(cluster, following, name):
    (client, reader), tensors = following, weights()
    arrays = dict(reader.params)
    for versions in (1, 3):
        for seed in range(versions):
            tensors = nudged(tensors, seed + versions, share=0.002)
            version = client.publish(name, tensors)
        with counting(cluster) as counts:
            reader.pull()
        assert_holds(reader, tensors, version)
        assert 0 < counts["sent"] < size_of(tensors) / 50
    assert all(reader.params[key] is array for key, array in arrays.items())


def test_a_pull_can_wait_for_the_next_version(following, name):
    client, reader = following
    pulling = in_background(reader.pull, after=1)
    client.publish(name, nudged(weights()))
    pulling.result(PATIENCE)
    reader.pull()
    assert_holds(reader, nudged(weights()), 2)


def test_thirty_two_readers_cost_as_many_encodings_as_one(cluster, connect, name):
    client, tensors = connect(), {"w": weights()["embed"][:600]}
    client.publish(name, tensors)
    readers = [client.read(name) for _ in range(32)]
    with counting(cluster) as nobody:
        client.publish(name, tensors := nudged(tensors))
    with counting(cluster) as one:
        readers[0].pull()
    for reader in readers:
        reader.pull()
    client.publish(name, tensors := nudged(tensors, seed=1))
    with counting(cluster) as many:
        for pulling in [in_background(reader.pull) for reader in readers]:
            pulling.result(PATIENCE)
    assert nobody["encodings"] == 0 < one["encodings"] == many["encodings"]
    assert many["sent"] < size_of(tensors)
    for reader in readers:
        assert_holds(reader, tensors, 3)


def test_an_edited_tensor_comes_whole_and_the_others_do_not(cluster, following, name):
    client, reader = following
    tensors = weights() | nudged({"embed": weights()["embed"]})  # The head does not even change.
    client.publish(name, tensors)
    scribble(reader.params["head"], at=140_000)
    with counting(cluster) as counts:
        reader.pull(after=1)
    assert_holds(reader, tensors, 2)
    assert tensors["head"].nbytes < counts["sent"] < tensors["embed"].nbytes / 2


@pytest.mark.parametrize("share", [0.01, 0.9])
def test_ctrl_c_while_applying_leaves_the_new_version(following, name, monkeypatch, share):
    client, reader = following
    take_for_slow(reader)
    client.publish(name, tensors := nudged(weights(), share=share))
    interrupts = [KeyboardInterrupt]

    def interrupted(store):
        def hook(*arguments):
            store(*arguments)
            if interrupts:
                raise interrupts.pop()

        return hook

    for method in ("_patch", "_put"):
        monkeypatch.setattr(Replica, method, interrupted(getattr(Replica, method)))
    with pytest.raises(KeyboardInterrupt):
        reader.pull()
    assert_holds(reader, tensors, 2)


def start_training(client, name, wire="f32"):
    values = np.random.default_rng(0).normal(size=COUNT).astype(F32)
    params, buffers = {"w": values, "b": values[:9]}, {"seen": np.arange(20_000)}
    return client.open(name, params, buffers=buffers, optimizer=stepwell.SGD(lr=1), wire=wire)


def step(model, seed):
    """Changes one weight in a hundred."""
    gradient, seen = np.zeros(COUNT, F32), model.buffers["seen"].copy()
    gradient[seed::100] = 0.5
    seen[seed] += 1
    return model.step({"w": gradient, "b": np.ones(9, F32)}, buffers={"seen": seen})


def assert_is_current(handle, client, name, wire):
    fresh = client.read(name, wire=wire)
    assert_holds(handle, fresh.params, fresh.global_step)
    assert np.array_equal(handle.buffers["seen"], fresh.buffers["seen"])


@pytest.mark.parametrize("wire", ["f32", "bf16", "f16"])
def test_a_reader_of_a_trained_model_gets_deltas(cluster, connect, name, wire):
    client = connect()
    model = start_training(client, name)
    reader = client.read(name, wire=wire)
    take_for_slow(reader)
    step(model, 0)
    with counting(cluster) as counts:
        reader.pull()
    assert 0 < counts["sent"] < COUNT / 10
    assert_is_current(reader, client, name, wire)

    step(model, 1)
    model.add({"late": np.ones(5, F32)})
    scribble(reader.params["w"], at=77)  # By less than a narrow wire can show.
    reader.pull()
    assert_is_current(reader, client, name, wire)


@pytest.fixture
def site(connect, name, monkeypatch):
    """A worker that takes its replies as a site with TopK does, and pushes plain gradients."""
    client = connect()
    with monkeypatch.context() as patch:
        patch.setattr(_client, "wire_dtype", lambda wire: SPARSE)
        model = start_training(client, name)
    model._packer = Packer(model._replica, BF16, client._connection.shards)
    return model


def test_only_a_worker_with_sparse_pushes_gets_deltas(cluster, connect, site, name, new_name):
    dense = start_training(connect(), new_name(), wire="bf16")
    for seed in range(2):
        with counting(cluster) as deltas:
            step(site, seed)
        with counting(cluster) as whole:
            step(dense, seed)
        # A buffer that was pushed comes back whole.
        assert 20 * (deltas["sent"] - site.buffers["seen"].nbytes) < 2 * COUNT <= whole["sent"]
    assert_is_current(site, connect(), name, "bf16")


def test_a_worker_recovers_from_a_failed_checksum_within_the_step(connect, site, name):
    scribble(site.params["w"], at=COUNT - 1)
    reply = step(site, 0)
    assert (reply.applied, reply.global_step) == (True, 1)
    assert_is_current(site, connect(), name, "bf16")


def test_a_worker_recovers_from_an_update_that_broke_off(connect, site, name, monkeypatch):
    put, breaks = _receiver.Receiver._put, [stepwell.Unavailable("the link broke")]

    def put_and_break(*arguments):
        put(*arguments)
        if breaks:
            raise breaks.pop()

    monkeypatch.setattr(_receiver.Receiver, "_put", put_and_break)
    reply = step(site, 0)
    assert (reply.applied, reply.global_step, breaks) == (True, 1, [])
    assert_is_current(site, connect(), name, "bf16")
