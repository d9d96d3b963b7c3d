"""Refusals: each has its kind, and changes nothing."""

import math
import socket

import numpy as np
import pytest

import stepwell
from tests.conformance.actor import create_together
from tests.python.waiting import await_push, in_background


@pytest.mark.parametrize(
    ("grads", "options", "kind", "says"),
    [
        ({"nope": [1]}, {}, stepwell.InvalidArgument, "nope"),
        ({"w": [1, 2]}, {}, stepwell.InvalidArgument, "w.*shape"),
        ({"w": [1]}, {"weight": 0}, stepwell.InvalidArgument, "weight"),
        ({"w": [1]}, {"lr": -1}, stepwell.InvalidArgument, "lr"),
        ({"w": [math.nan]}, {}, stepwell.NonFinite, '"w"'),
        ({"w": [-math.inf]}, {}, stepwell.NonFinite, '"w"'),
    ],
)
def test_a_refused_push_leaves_the_round_open(connect, name, grads, options, kind, says):
    worker = connect().create(name)
    with pytest.raises(kind, match=f'worker "0".*{says}'):
        worker.step(grads, cursor="refused", **options)

    assert worker.step({"w": [1]})["global_step"] == 1
    assert (worker.values(), worker.view().cursor) == ({"w": [-1]}, None)


def test_the_clients_own_refusals_name_the_model(connect, name):
    with pytest.raises(stepwell.InvalidArgument, match=f'model "{name}", worker "0"'):
        connect().create(name).step({"nope": [1]})


def test_pushes_that_disagree_on_the_learning_rate_are_refused(connect, client, name):
    a, b = create_together([connect(), connect()], name)
    pushed = in_background(a.step, {"w": [1]}, lr=2)
    await_push(client, name)
    with pytest.raises(stepwell.InvalidArgument, match="lr"):
        b.step({"w": [1]}, lr=3)
    assert b.step({"w": [1]}, lr=2) == pushed.result()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"run_id": "second"}, stepwell.AlreadyExists),
        ({"params": {"w": [0, 0]}}, stepwell.InvalidArgument),
        ({"optimizer": {"kind": "Adam"}}, stepwell.InvalidArgument),
    ],
)
def test_resuming_a_different_run_is_refused_and_fences_nobody(connect, name, change, kind):
    worker = connect().create(name, run_id="first")
    with pytest.raises(kind, match=name):
        connect().create(name, **{"run_id": "first", "takeover": True} | change)
    assert worker.step({"w": [1]})["applied"]


@pytest.mark.parametrize("call", ["open", "read", "status", "checkpoints"])
def test_a_missing_model_is_not_found(connect, name, call):
    with pytest.raises(stepwell.NotFound, match=name):
        getattr(connect(), call)(model=name)


def test_reopening_fences_the_earlier_handle_for_good_and_drops_its_push(connect, client, name):
    old, other = create_together([connect(), connect()], name)
    pushed = in_background(old.step, {"w": [100]})
    await_push(client, name)
    new = connect().create(name, workers=2, takeover=True)
    for call in (pushed.result, old.skip, old.pull, old.close):
        with pytest.raises(stepwell.Fenced):
            call()

    other.close()
    new.step({"w": [1]})
    assert new.values() == {"w": [-1]}


def test_a_cursor_may_have_one_mebibyte(connect, name):
    worker = connect().create(name)
    with pytest.raises(stepwell.InvalidArgument, match="cursor"):
        worker.step({"w": [1]}, cursor="x" * (2**20 + 1))
    assert worker.step({"w": [1]}, cursor="x" * 2**20)["global_step"] == 1


def test_a_model_beyond_the_memory_limit_is_resource_exhausted(connect, new_servers, shards, name):
    address = new_servers(memory_limit="64MiB").address
    other = stepwell.connect(address, connect_timeout=60)
    # Plain SGD takes 8 bytes for an element and its gradient. This leaves less than 2 MiB each.
    elements = (other.status().memory_limit_bytes - 2**21) // 8 * shards
    other.open("ballast", {"w": np.zeros(elements, np.float32)}, optimizer=stepwell.SGD())

    worker = connect(address)
    with pytest.raises(stepwell.ResourceExhausted, match="--memory-limit"):
        worker.create(name, {"w": np.zeros(2**18 * shards + 1)})
    worker.create(name)


def test_no_server_is_unavailable(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(stepwell.Unavailable, match=f"server at {address}"):
            connect(address, connect_timeout=0.2)
