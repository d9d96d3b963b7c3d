"""`Client.publish` stores exactly what it is given, as whole versions that only rise."""

import gc
import weakref
from unittest import mock

import grpc
import numpy as np
import pytest
import torch

import stepwell
from stepwell import _publishing
from stepwell._published_types import NUMPY_TYPES, TYPE_NAMES
from stepwell.v1 import service_pb2 as pb
from tests.publishing.versions import (
    assert_holds,
    counting,
    every_type,
    noise,
    nudged,
    size_of,
    weights,
)
from tests.python.waiting import PATIENCE, eventually, in_background, timing_out

SMALL = {"w": np.arange(100.0)}


def test_every_type_keeps_every_bit(connect, name):
    client, tensors = connect(), every_type()
    assert set(tensors) == set(TYPE_NAMES)
    assert client.publish(name, tensors) == 1
    reader = client.read(name, wire="bf16")  # That is for trained parameters alone.
    assert_holds(reader, tensors, 1)
    assert not reader.buffers and not any(a.flags.writeable for a in reader.params.values())
    tensors = nudged(tensors)
    assert client.publish(name, tensors) == 2
    reader.pull()
    assert_holds(reader, tensors, 2)


def test_any_layout_and_byte_order_will_do(connect, name):
    client, grid = connect(), noise("f4", (6, 50))
    tensors = {
        "transposed": grid.T,
        "strided": grid[::-2, ::3],
        "column": grid[:, 0],
        "broadcast": np.broadcast_to(grid[0, 0], (40,)),
        "unaligned": np.frombuffer(b"." + grid.tobytes(), "f4", offset=1),
        "0-d": np.array(1.5, "f2"),
        "empty": np.zeros((3, 0), "i2"),
        "é/名 %s": grid,
    }
    others = {"swapped": grid.astype(">f4"), "scalar": np.int8(3), "list": [[1, 2]]}
    read_as = {"swapped": grid, "scalar": np.array(3, "i1"), "list": np.array([[1, 2]])}
    for version in (1, 2):
        client.publish(name, tensors | others)
        assert_holds(client.read(name), tensors | read_as, version)


def test_pytorch_tensors_keep_their_types(client, name):
    arrays = every_type(count=60)
    tensors = {
        key: torch.from_numpy(array.view("u1")).view(getattr(torch, TYPE_NAMES[key]))
        for key, array in arrays.items()
    }
    tensors["parameter"] = torch.nn.Parameter(tensors["BF16"].view(6, 10).T)
    arrays["parameter"] = arrays["BF16"].reshape(6, 10).T
    tensors |= {"conjugate": torch.tensor(1 + 2j).conj(), "empty": torch.empty(0, 2).bfloat16()}
    arrays |= {"conjugate": np.array(1 - 2j, "c8"), "empty": np.empty((0, 2), NUMPY_TYPES["BF16"])}
    client.publish(name, tensors)
    assert_holds(client.read(name), arrays)


@pytest.mark.parametrize(
    ("tensors", "options", "match"),
    [
        (None, {}, "dict"),
        ([np.zeros(1)], {}, "dict"),
        ({1: np.zeros(1)}, {}, "strings"),
        ({"\ud800": np.zeros(1)}, {}, "Unicode"),
        ({"w": None}, {}, "'w' is None"),
        ({"w": np.zeros(1, "c16")}, {}, "'w' has dtype complex128"),
        ({"w": "text"}, {}, "'w' has dtype str"),
        ({"w": [[1], [1, 2]]}, {}, "'w' cannot be read"),
        ({"w": np.ma.masked_equal([1, 2], 1)}, {}, "mask"),
        ({"w": torch.zeros(1, dtype=torch.complex128)}, {}, "complex128"),
        ({"w": torch.eye(2).to_sparse()}, {}, "dense"),
        ({"w": torch.zeros(1, device="meta")}, {}, "dense"),
        (SMALL, {"part": 1}, "pair"),
        (SMALL, {"part": (2, 2)}, "below"),
        (SMALL, {"part": (0, 0)}, "count"),
        (SMALL, {"version": 0}, "version"),
        (SMALL, {"version": 1.5}, "version"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(client, name, tensors, options, match):
    with pytest.raises(stepwell.InvalidArgument, match=match):
        client.publish(name, tensors, **options)
    assert name not in client.status().models


def test_a_model_is_published_or_trained_and_never_both(client, new_name):
    published, trained = new_name(), new_name()
    client.publish(published, SMALL, version=5)
    client.open(trained, {"w": [1.0]}, optimizer=stepwell.SGD(lr=1)).close()
    with pytest.raises(stepwell.AlreadyExists, match="is published"):
        client.open(published, {"w": [1.0]}, optimizer=stepwell.SGD(lr=1))
    with pytest.raises(stepwell.AlreadyExists, match="is trained"):
        client.publish(trained, SMALL)
    models = client.status().models
    assert (models[published].published, models[published].global_step) == (True, 5)
    assert not models[trained].published


def test_versions_only_rise(connect, name):
    client, first = connect(), weights()
    assert client.publish(name, first, version=10) == 10
    client.checkpoint(name, "ten")
    assert client.publish(name, nudged(first)) == 11
    reader = client.read(name)
    for version in (3, 11):
        with pytest.raises(stepwell.AlreadyExists, match="11"):
            client.publish(name, SMALL, version=version)
    client.restore(name, "ten")
    reader.pull(after=11)
    assert_holds(reader, first, 10)
    with pytest.raises(stepwell.AlreadyExists):
        client.publish(name, SMALL, version=11)
    assert client.publish(name, SMALL) == 12
    assert_holds(client.read(name, checkpoint="ten"), first, 10)


def test_a_version_has_only_its_own_tensors(connect, name):
    client, (a, b, c) = connect(), (noise("f4", 50_000, seed) for seed in range(3))
    client.publish(name, {"a": a, "b": b, "c": c})
    reader = client.read(name)
    kept = reader.params["c"]
    for tensors in ({"c": a, "b": b}, {"c": b}, {"b": b.view("i4"), "c": c, "d": a.reshape(5, -1)}):
        version = client.publish(name, tensors)
        reader.pull()
        assert_holds(reader, tensors, version)
        assert reader.params["c"] is kept


def test_an_upload_is_a_delta(cluster, connect, name):
    client, tensors = connect(), weights()
    with counting(cluster) as whole:
        client.publish(name, tensors)
    tensors["embed"].view("u2")[::10, ::10] += 1  # In place, so the client must have a copy.
    with counting(cluster) as delta:
        client.publish(name, tensors)
    assert whole["received"] >= size_of(tensors) > 50 * delta["received"]
    assert_holds(client.read(name), tensors, 2)


def test_a_publisher_whose_base_is_gone_sends_the_whole(connect, name):
    client, other, tensors = connect(), connect(), weights()
    client.publish(name, tensors)
    upsets = [
        lambda: other.publish(name, nudged(tensors, seed=9)),
        lambda: other.publish(name, SMALL),
        lambda: other.delete(name),
    ]
    for upset, version in zip(upsets, (3, 5, 1), strict=True):
        upset()
        tensors = nudged(tensors)
        assert client.publish(name, tensors) == version
        assert_holds(other.read(name), tensors, version)


def test_an_interrupted_publish_makes_no_version_and_spoils_no_other(client, name, monkeypatch):
    first, encode, calls = weights(), _publishing.encode_delta, iter(range(2))
    client.publish(name, first)

    def encode_two(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return encode(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_publishing, "encode_delta", encode_two)
        client.publish(name, nudged(first))
    third = nudged(first, seed=1)
    client.publish(name, third)
    assert_holds(client.read(name), third, 2)


def test_deleting_a_model_frees_the_copy(client, name):
    client.publish(name, SMALL)
    copy = weakref.ref(client._publications[name][0, 1]._kept[0][0].elements)
    client.delete(name)
    eventually(lambda: gc.collect() is not None and copy() is None)


def start_part(client, *arguments, **options):
    """A future of `publish`, once the server has said that it waits for another part."""
    wait = client._connection.start_wait()
    with mock.patch.object(client._connection, "start_wait", lambda: wait):
        call = in_background(client.publish, *arguments, **options)
        eventually(lambda: "to be published" in wait.reason)
    return call


def publish_parts(clients, name, parts):
    calls = [
        in_background(client.publish, name, part, part=(index, len(parts)))
        for index, (client, part) in enumerate(zip(clients, parts, strict=True))
    ]
    return [call.result(PATIENCE) for call in calls]


def test_a_version_appears_only_with_its_last_part(connect, name):
    client, other = connect(), connect()
    a, b = {"a": noise("f2", 700_000)}, {"b": noise("i1", 9000)}
    early = in_background(client.read, name, wait=True)
    assert publish_parts([client, other, other], name, [a, b, {}]) == [1, 1, 1]
    reader = early.result(PATIENCE)
    assert_holds(reader, a | b, 1)

    first = start_part(client, name, nudged(a), part=(0, 2))
    reader.pull()
    assert_holds(reader, a | b, 1)
    assert other.publish(name, nudged(b), part=(1, 2)) == first.result(PATIENCE) == 2
    reader.pull()
    assert_holds(reader, nudged(a) | nudged(b), 2)


def test_one_parts_wrong_base_costs_no_version(connect, name):
    clients, a, b = [connect(), connect()], {"a": noise("f2", 9000)}, {"b": noise("i1", 9000)}
    publish_parts(clients, name, [a, b])
    connect().publish(name, a | nudged(b, seed=1))
    assert publish_parts(clients, name, [nudged(a), nudged(b)]) == [3, 3]
    assert_holds(clients[0].read(name), nudged(a) | nudged(b), 3)


def test_an_abandoned_part_is_in_no_version(connect, name):
    client, other = connect(), connect()
    client.publish(name, SMALL)
    with timing_out(other):
        other.publish(name, {"abandoned": [1]}, part=(1, 2))

    def publishes():
        """It is refused for as long as the server has not noticed that the other call has gone."""
        try:
            return client.publish(name, nudged(SMALL))
        except stepwell.InvalidArgument as error:
            assert "is waiting" in str(error)
            return None

    eventually(publishes)
    assert_holds(client.read(name), nudged(SMALL), 2)


def test_a_part_whose_process_has_died_completes_no_version(new_cluster):
    cluster = new_cluster(1).start()
    client = stepwell.connect(cluster.address)
    request = pb.PublishRequest(model="m", part=1, parts=2, request_id=7)
    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:
        publish = channel.stream_stream("/stepwell.v1.ParameterServer/Publish")
        call = publish(iter([request.SerializeToString()]))
        for _ in range(
            6
        ):  # By now its reports, at which it looks at its stream, are a second apart.
            assert pb.PublishResponse.FromString(next(call)).waiting.reason
        call.cancel()
        # A later call on the same connection shows that the server has had the cancellation.
        channel.unary_unary("/stepwell.v1.ParameterServer/GetCluster")(b"", timeout=PATIENCE)

    first = start_part(client, "m", {"a": [1]}, part=(0, 2))
    assert stepwell.connect(cluster.address).publish("m", {"b": [2]}, part=(1, 2)) == 1
    assert first.result(PATIENCE) == 1
    assert_holds(client.read("m"), {"a": np.array([1]), "b": np.array([2])}, 1)


def test_a_part_may_be_replaced(connect, name):
    client, other = connect(), connect()
    client.publish(name, SMALL)
    replaced = start_part(other, name, {"replaced": [1]}, part=(0, 2))
    successor = in_background(client.publish, name, {"a": [2]}, part=(0, 2))
    with pytest.raises(stepwell.Fenced):
        replaced.result(PATIENCE)
    assert other.publish(name, {"b": [3]}, part=(1, 2)) == successor.result(PATIENCE) == 2
    assert_holds(client.read(name), {"a": np.array([2]), "b": np.array([3])}, 2)


def test_parts_may_not_share_a_tensor(client, name):
    client.publish(name, SMALL)
    calls = [in_background(client.publish, name, SMALL, part=(index, 2)) for index in range(2)]
    for call in calls:
        with pytest.raises(stepwell.InvalidArgument, match='"w"'):
            call.result(PATIENCE)
    assert client.read(name).global_step == 1
