"""Elastic: rounds that go on without whoever is slow or gone."""

import pytest

import stepwell
from tests.conformance.actor import create_in_turn
from tests.python.waiting import await_push, eventually, in_background

#: Longer than any test, in seconds.
FOREVER = 3600


def elastic(min_workers=1, **options):
    return {"kind": "Elastic", "min_workers": min_workers, **options}


def test_the_first_to_come_creates_the_model_and_a_joiner_counts_at_once(connect, client, name):
    mode = elastic(grace=FOREVER)
    first = connect().create(name, {"w": [8]}, mode=mode, worker="z")
    assert first.step({"w": [1]})["contributors"] == ["z"]

    joiner = connect().create(name, {"w": [100]}, mode=mode, worker="a")
    pushed = in_background(first.step, {"w": [2]})
    await_push(client, name)
    assert joiner.step({"w": [4]})["contributors"] == ["a", "z"]
    assert pushed.result()["global_step"] == 2
    assert first.values() == joiner.values() == {"w": [4]}
    assert first.status(model=name)["mode"] == mode | {"lease": 10}


def test_a_round_closes_a_grace_after_its_quorum(connect, client, name):
    a, b, _idle = create_in_turn(connect, name, "abc", mode=elastic(2, grace=0.05))
    pushed = in_background(a.step, {"w": [2]})
    await_push(client, name)
    assert b.step({"w": [4]})["contributors"] == pushed.result()["contributors"] == ["a", "b"]
    assert a.values() == {"w": [-3]}


def test_a_late_push_brings_current_parameters_and_leaves_the_cursor(connect, name):
    a, b = create_in_turn(connect, name, "ab", mode=elastic(grace=0.05))
    a.step({"w": [1]})
    late = b.step({"w": [100]}, cursor="late")
    assert (late["applied"], late["global_step"], late["contributors"]) == (False, 1, [])
    assert (b.values(), b.view().global_step, b.view().cursor) == ({"w": [-1]}, 1, None)

    assert b.step({"w": [2]}, cursor="in time")["applied"]
    assert (b.values(), b.view().cursor) == ({"w": [-3]}, "in time")
    a.skip(cursor="a skip is never late")
    assert (a.values(), a.view().cursor) == ({"w": [-3]}, "a skip is never late")


@pytest.mark.parametrize(
    "mode", [elastic(grace=FOREVER), {"kind": "Async", "max_ahead": 0}], ids=["elastic", "async"]
)
def test_heartbeats_keep_a_busy_worker_live_and_end_with_its_handle(connect, name, mode):
    busy, gone = create_in_turn(connect, name, ["busy", "gone"], mode=mode | {"lease": 0.3})
    gone.drop()

    # "busy" made its last call first, so by itself it would be the first to lapse.
    def lapsed():
        return [each["name"] for each in busy.status(model=name)["workers"] if each["lapsed"]]

    eventually(lambda: lapsed() == ["gone"])
    assert busy.step({"w": [1]})["contributors"] == ["busy"]


def test_closing_does_not_wait_for_the_next_heartbeat(connect, name):
    (worker,) = create_in_turn(connect, name, "a", mode=elastic(grace=0, lease=FOREVER))
    worker.close()
    assert worker.status(model=name)["workers"][0]["finished"]


@pytest.mark.parametrize("mode", [elastic(grace=1), {"kind": "Async"}], ids=["elastic", "async"])
def test_only_sync_has_a_default_worker_name(connect, name, mode):
    with pytest.raises(stepwell.InvalidArgument, match="worker"):
        connect().create(name, mode=mode)
