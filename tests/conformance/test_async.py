"""Async: steps from pushes of any age, within the bounds that the model sets."""

from tests.conformance.actor import create_in_turn
from tests.python.waiting import await_push, eventually, in_background


def pair(connect, name, **options):
    return create_in_turn(connect, name, ["fast", "slow"], mode={"kind": "Async", **options})


def test_each_push_is_a_step_and_says_how_stale_it_was(connect, name):
    fast, slow = pair(connect, name)
    replies = [fast.step({"w": [1]}), fast.step({"w": [2]}), slow.step({"w": [4]})]
    assert [(r["global_step"], r["staleness"], r["contributors"]) for r in replies] == [
        (1, 0, ["fast"]),
        (2, 0, ["fast"]),
        (3, 2, ["slow"]),
    ]
    assert slow.values() == {"w": [-7]}
    assert slow.status(model=name)["mode"] == {
        "kind": "Async",
        "max_staleness": None,
        "max_ahead": None,
        "pushes_per_step": 1,
        "staleness_exponent": 0,
        "lease": 10,
    }


def test_a_push_beyond_max_staleness_is_turned_away(connect, name):
    fast, slow = pair(connect, name, max_staleness=1)
    fast.step({"w": [1]})
    assert slow.step({"w": [2]}, cursor="one behind")["applied"]

    fast.step({"w": [4]})
    fast.step({"w": [8]})
    reply = slow.step({"w": [100]}, cursor="two behind")
    assert (reply["applied"], reply["staleness"], reply["global_step"]) == (False, 2, 4)
    assert (slow.values(), slow.view().cursor) == ({"w": [-15]}, "one behind")
    assert slow.step({"w": [16]})["applied"]


def test_max_ahead_holds_the_fast_worker_until_the_slow_one_pushes(connect, name):
    fast, slow = pair(connect, name, max_ahead=1)
    fast.step({"w": [1]})
    held = in_background(fast.step, {"w": [2]})
    eventually(lambda: slow.status(model=name)["global_step"] == 2)
    assert not held.done()

    slow.step({"w": [4]})
    assert held.result()["global_step"] == 2
    assert (fast.view().global_step, fast.values()) == (3, {"w": [-7]})


def test_pushes_per_step_are_averaged_and_a_finished_worker_is_not_awaited(connect, client, name):
    a, b, c = create_in_turn(connect, name, "abc", mode={"kind": "Async", "pushes_per_step": 2})
    pushed = in_background(c.step, {"w": [8]})
    await_push(client, name)
    reply = a.step({"w": [4]}, weight=3)
    assert reply == pushed.result()
    assert (reply["global_step"], reply["contributors"]) == (1, ["a", "c"])

    a.close()
    c.close()
    assert b.step({"w": [1]})["contributors"] == ["b"]
    assert b.values() == {"w": [-6]}


def test_staleness_scales_a_gradient_down_and_leaves_buffers_alone(connect, name):
    mode = {"kind": "Async", "staleness_exponent": 0.5}
    fast, slow = create_in_turn(connect, name, "ab", mode=mode, buffers={"mean": [0]})
    for _ in range(3):
        fast.step({"w": [1]})
    assert slow.step({"w": [10]}, buffers={"mean": [6]})["staleness"] == 3
    assert slow.values() == {"w": [-8], "mean": [6]}
