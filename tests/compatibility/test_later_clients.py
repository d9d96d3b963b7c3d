"""A client of a later release asks for an option that this server does not have."""

from functools import reduce

import grpc
import pytest

import stepwell
from stepwell import _connection
from stepwell.v1 import service_pb2 as pb
from tests.python.waiting import PATIENCE
from tests.soak.clients import Raw

UNKNOWN_FIELD = b"\xa0\x06\x01"  # Number 100.
HYPERPARAMETERS = {"optimizer": {"lr": 1, "sgd": {}}}
TENSOR = {"name": "w", "shape": [1]}


def call(server, method, request, response_type):
    with Raw(server.address) as raw:
        return list(raw.start(method, [request], response_type, PATIENCE))


def with_unknown_field(request, path):
    part = reduce(
        lambda at, key: at[0] if key == "0" else getattr(at, key), path.split("."), request
    )
    part.MergeFromString(UNKNOWN_FIELD)
    return request


def expect_refusal(*arguments):
    with pytest.raises(grpc.RpcError) as refusal:
        call(*arguments)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "this server does not know; upgrade it" in refusal.value.details()


@pytest.mark.parametrize(
    "path", ["mode", "hyperparameters.clip", "hyperparameters.optimizer.sgd", "tensors.0"]
)
def test_opening_with_it_is_refused(server, name, path):
    request = pb.OpenRequest(
        model=name, worker="0", hyperparameters=HYPERPARAMETERS, tensors=[TENSOR]
    )
    expect_refusal(server, "Open", with_unknown_field(request, path), pb.OpenResponse)


@pytest.mark.parametrize("path", ["job.mode", "job.hyperparameters.optimizer", "tensors.0"])
def test_importing_with_it_is_refused(server, name, path):
    job = {"hyperparameters": HYPERPARAMETERS}
    request = pb.ImportRequest(model=name, job=job, tensors=[TENSOR])
    expect_refusal(server, "Import", with_unknown_field(request, path), pb.ImportResponse)


def test_a_push_with_it_is_refused_but_other_new_fields_are_ignored(server, client, name):
    client.open(name, {"w": [0]}, optimizer=stepwell.SGD(lr=1))
    [opened] = call(server, "Open", pb.OpenRequest(model=name, worker="0"), pb.OpenResponse)

    def push(path):
        request = pb.StepRequest(
            session=opened.opened.session,
            slices=[{"floats": [1]}],
            push={"sequence": 1, "hyperparameters": HYPERPARAMETERS},
        )
        return with_unknown_field(request, path)

    expect_refusal(server, "Step", push("push.hyperparameters.optimizer.sgd"), pb.Update)
    call(server, "Step", push("push"), pb.Update)
    assert client.read(name).params["w"] == -1


def test_a_client_refuses_a_server_of_an_earlier_edition(server, monkeypatch):
    monkeypatch.setattr(_connection, "_EDITION", _connection._EDITION + 1)
    with pytest.raises(stepwell.InvalidArgument, match="older than this client; upgrade it"):
        stepwell.connect(server.address)
