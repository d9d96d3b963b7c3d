"""Pushes that set parameters and buffers."""

import numpy as np
import pytest

import stepwell
from tests.conformance.actor import create_in_turn, create_together
from tests.python.waiting import await_push, in_background

#: Enough elements for every shard to hold some.
SPREAD = 3 * 2**16 + 5


def test_values_replace_the_old_ones_before_the_step(connect, name):
    buffers = {"mean": [1], "count": np.int64(9)}
    worker = connect().create(name, {"w": [0], "b": [0]}, buffers=buffers)
    values = {"w": [10], "b": [20], "mean": [30], "count": np.int64(2)}
    assert worker.step({"w": [1]}, values=values)["applied"]
    assert worker.values() == {"w": [9], "b": [20], "mean": [30], "count": 2}


@pytest.mark.parametrize("wire", ["f32", "bf16", "int8"])
def test_values_arrive_exactly_whatever_the_wire(connect, client, name, wire):
    zeros = np.zeros(SPREAD, np.float32)
    values = np.random.default_rng(0).standard_normal(SPREAD, np.float32)
    connect().create(name, {"w": zeros}, wire=wire).step({"w": zeros}, values={"w": values})
    assert client.read(name).params["w"].tobytes() == values.tobytes()


def test_workers_that_agree_set_a_parameter_and_the_first_sets_a_buffer(connect, name):
    a, b = create_together([connect(), connect()], name, buffers={"mean": [0]})
    pushed = in_background(b.step, {"w": [3]}, values={"w": [10], "mean": [7]})
    a.step({"w": [1]}, values={"w": [10], "mean": [5]})
    pushed.result()
    assert a.values() == b.values() == {"w": [8], "mean": [5]}


@pytest.mark.parametrize("element", [0, -1])
def test_workers_that_disagree_are_refused_and_change_nothing(connect, client, name, element):
    zeros, ones = np.zeros(SPREAD, np.float32), np.ones(SPREAD, np.float32)
    other = ones.copy()
    other[element] = 2
    a, b = create_together([connect(), connect()], name, {"w": zeros})

    def push(worker, values):
        """Whichever worker is refused pushes again, with the first worker's values."""
        try:
            worker.step({"w": zeros}, values={"w": values})
        except stepwell.InvalidArgument as error:
            reader = client.read(name)
            seen = (str(error), reader.global_step, reader.params["w"].any())
            worker.step({"w": zeros}, values={"w": ones})
            return [seen]
        return []

    pushed = in_background(push, a, ones)
    await_push(client, name)
    refusals = push(b, other) + pushed.result()
    assert refusals
    for message, step, changed in refusals:
        assert '"w"' in message
        assert (step, changed) == (0, False)
    for worker in (a, b):
        assert worker.view().params["w"].tobytes() == ones.tobytes()


def test_a_stale_push_that_sets_a_parameter_is_turned_away(connect, name):
    fast, slow = create_in_turn(connect, name, ["fast", "slow"], mode={"kind": "Async"})
    fast.step({"w": [1]})
    assert not slow.step({"w": [1]}, values={"w": [10]})["applied"]
    assert slow.values() == {"w": [-1]}
    assert slow.step({"w": [1]}, values={"w": [10]})["applied"]
    assert slow.values() == {"w": [9]}


def test_values_are_as_durable_as_their_step(connect, new_servers, name):
    servers = new_servers()
    worker = connect(servers.address).create(name)
    worker.step({"w": [1]}, values={"w": [10]})
    servers.kill()
    resumed = connect(servers.start().address)
    resumed.open(model=name, takeover=True)
    assert resumed.values() == {"w": [9]}


def test_values_that_do_not_fit_refuse_the_whole_push(connect, name):
    worker = connect().create(name)
    for values in ({"w": [1, 2]}, {"other": [1]}):
        with pytest.raises(stepwell.InvalidArgument, match=next(iter(values))):
            worker.step({"w": [1]}, values=values)
    with pytest.raises(stepwell.NonFinite):
        worker.step({"w": [1]}, values={"w": [np.nan]})
    assert worker.step({"w": [1]})["global_step"] == 1
