"""Each side's deltas, seen raw: the server's by a bare call, and the client's by a mock."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from stepwell.v1 import tensor_pb2
from tests.publishing import reference
from tests.publishing.versions import assert_holds, noise, nudged
from tests.python.waiting import PATIENCE

SPAN = 2**19
OLD = noise("u2", reference.COUNT)
NEW = nudged({"w": OLD})["w"]
SPEC = tensor_pb2.Tensor(
    name="w",
    shape=OLD.shape,
    dtype=tensor_pb2.DTYPE_BITS16,
    role=tensor_pb2.ROLE_PUBLISHED,
    file_dtype="U16",
)


def plain(values, start=0, stop=reference.COUNT, index=0):
    part = tensor_pb2.Slice(index=index, offset=start, count=stop - start, dtype=SPEC.dtype)
    return {"slices": [part], "data": values[start:stop].tobytes()}


def delta(data, count=SPAN):
    part = tensor_pb2.Slice(count=count, dtype=SPEC.dtype, encoded_bytes=len(data))
    return {"slices": [part], "data": data}


def call_raw(client, method, requests, response, is_last):
    def converse(call):
        call.send([request.SerializeToString() for request in requests])
        call.end()
        answers = [response.FromString(call.read(wait))]
        while not is_last(answers[-1]):
            answers.append(response.FromString(call.read(wait)))
        return answers

    wait = client._connection.start_wait()
    return client._connection.exchange(method, wait, converse)


def publish_raw(client, name, data, count=SPAN):
    requests = [pb.PublishRequest(model=name, tensors=[SPEC], request_id=7, **delta(data, count))]
    edges = sorted({count, max(count, SPAN), reference.COUNT})
    requests += [pb.PublishRequest(**plain(NEW, *pair)) for pair in itertools.pairwise(edges)]
    return call_raw(client, "Publish", requests, pb.PublishResponse, lambda a: a.version)[
        -1
    ].version


def test_the_server_reads_a_delta_made_by_the_book(connect, name):
    client = connect()
    client.publish(name, {"w": OLD})
    assert publish_raw(client, name, reference.encode(OLD[:SPAN], NEW[:SPAN])) == 2
    assert_holds(client.read(name), {"w": NEW}, 2)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_the_servers_deltas_follow_the_book(client, name, width):
    held = noise(f"u{width}", 200_000)
    new = held.copy()
    new[[0, 1, 300, 5000, 100_000]] += noise(held.dtype, 5, seed=1)
    new[150_000::500] -= 1
    client.publish(name, {"w": held})
    version = client.read(name)._replica.held
    client.publish(name, {"w": new})

    request = pb.PullRequest(model=name, held=version, encoding={"changes_per_byte": 1})
    for frame in call_raw(client, "Pull", [request], pb.Update, lambda update: update.last):
        data = frame.data
        for part in frame.slices:
            span = slice(part.offset, part.offset + part.count)
            assert part.encoded_bytes
            held[span] = reference.decode(data[: part.encoded_bytes], held[span])
            assert int.from_bytes(data[:8], "little") == reference.checksum(held[span])
            data = data[part.encoded_bytes :]
    assert np.array_equal(held, new)


def test_the_server_refuses_malformed_deltas_and_keeps_its_version(connect, name):
    client = connect()
    client.publish(name, {"w": OLD})
    for flaw, (data, count) in reference.MALFORMED.items():
        with pytest.raises(stepwell.InvalidArgument) as refusal:
            publish_raw(client, name, data, count)
        assert refusal.value.reason is None, flaw
    with pytest.raises(stepwell.InvalidArgument) as refusal:
        publish_raw(client, name, reference.encode(NEW[:SPAN], OLD[:SPAN]))
    assert refusal.value.reason == "wrong_base"
    assert_holds(client.read(name), {"w": OLD}, 1)


class Mock:
    """Answers each pull with the next of `answers`: frames, or a status code in place of one."""

    def __init__(self):
        self.answers, self.requests = [], []
        layout = pb.GetClusterResponse(edition=2**20).SerializeToString()
        methods = {
            "GetCluster": grpc.unary_unary_rpc_method_handler(lambda *_: layout),
            "Pull": grpc.unary_stream_rpc_method_handler(self._pull, pb.PullRequest.FromString),
        }
        handler = grpc.method_handlers_generic_handler("stepwell.v1.ParameterServer", methods)
        self.server = grpc.server(ThreadPoolExecutor(2), [handler])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def will_send(self, step, *frames, tensors=()):
        version = pb.Version(generation=1, step=step, tensors=len(tensors) or 1)
        header = pb.Update(header={"version": version, "tensors": tensors})
        self.answers.append([header, *frames, pb.Update(last=True)])

    def _pull(self, request, context):
        self.requests.append(request)
        for frame in self.answers.pop(0):
            if isinstance(frame, grpc.StatusCode):
                context.abort(frame, "the mock gives up")
            yield (pb.Update(**frame) if isinstance(frame, dict) else frame).SerializeToString()


@pytest.fixture
def mock():
    """With a `reader` that holds OLD."""
    mock = Mock()
    mock.will_send(1, plain(OLD), tensors=[SPEC])
    mock.reader = stepwell.connect(mock.address, timeout=PATIENCE).read("m")
    yield mock
    mock.server.stop(None).wait()


SOUND = delta(reference.encode(OLD[:SPAN], NEW[:SPAN]))
UNSOUND = delta(reference.encode(NEW[:SPAN], OLD[:SPAN]))


def test_a_reader_refuses_malformed_frames_and_keeps_its_version(mock):
    wide = tensor_pb2.Slice(count=1, dtype=tensor_pb2.DTYPE_F32)
    frames = [delta(*each) for each in reference.MALFORMED.values()]
    frames += [SOUND | {"data": b"short"}, plain(NEW, 0, 9, index=1), delta(SOUND["data"], 2**40)]
    frames += [{"slices": [wide], "data": bytes(4)}]
    for frame in frames:
        mock.will_send(2, plain(NEW, SPAN), frame, plain(NEW, SPAN))
        with pytest.raises(stepwell.Error, match=r"malformed|the server sent"):
            mock.reader.pull()
        assert_holds(mock.reader, {"w": OLD}, 1)
    mock.will_send(2, SOUND, plain(NEW, SPAN))
    mock.reader.pull()
    assert_holds(mock.reader, {"w": NEW}, 2)
    assert all(request.encoding.changes_per_byte for request in mock.requests)


def test_a_pull_that_fails_late_changes_neither_values_nor_list(mock):
    other = tensor_pb2.Tensor.FromString(SPEC.SerializeToString())
    other.name = "other"
    mock.will_send(2, SOUND, plain(NEW, SPAN), grpc.StatusCode.PERMISSION_DENIED)
    mock.will_send(2, plain(NEW), grpc.StatusCode.PERMISSION_DENIED, tensors=[other])
    for _ in range(2):
        with pytest.raises(stepwell.PermissionDenied):
            mock.reader.pull()
        assert_holds(mock.reader, {"w": OLD}, 1)


def test_a_failed_checksum_and_then_a_failed_resend_leave_the_old_version(mock):
    mock.will_send(2, plain(NEW, SPAN), UNSOUND)
    mock.will_send(2, grpc.StatusCode.PERMISSION_DENIED)
    with pytest.raises(stepwell.PermissionDenied):
        mock.reader.pull()
    assert_holds(mock.reader, {"w": OLD}, 1)
    assert (mock.requests[-1].resend, mock.requests[-1].held.step) == ([0], 1)


def test_a_reader_does_not_ask_for_the_whole_for_ever(mock):
    for _ in range(2):
        mock.will_send(2, UNSOUND)
    with pytest.raises(stepwell.Error, match="checksum"):
        mock.reader.pull()
    assert_holds(mock.reader, {"w": OLD}, 1)
