"""Timeouts, and servers that die."""

import pytest

import stepwell
from tests.conformance.actor import create_together
from tests.conformance.drivers import DRIVERS
from tests.python.waiting import await_push, await_timeout, despite_timeouts, in_background

SHORT = 1.0


def holds_a_push(actor, name):
    return any(worker["pushed"] for worker in actor.status(model=name)["workers"])


def test_a_timeout_names_who_was_awaited_and_the_next_call_settles_the_push(connect, name):
    _, slow = create_together([connect(), connect()], name)
    hasty = connect(timeout=SHORT)
    despite_timeouts(lambda: hasty.open(model=name, workers=2, takeover=True))

    await_timeout(lambda: hasty.step({"w": [2]}, cursor="in doubt"), 'worker "1" to push')
    assert hasty.view().cursor is None
    with pytest.raises(stepwell.Timeout):
        hasty.step({"w": [100]}, cursor="never sent")

    assert slow.step({"w": [4]})["contributors"] == ["0", "1"]
    slow.close()  # From here on, a push that counted twice would make a step by itself.
    despite_timeouts(hasty.pull)
    view = hasty.view()
    assert (view.global_step, view.cursor, hasty.values()) == (1, "in doubt", {"w": [-3]})


def leave_in_doubt(connect, name, push, **options):
    """Returns a worker whose `push(worker)` timed out, and has since become step 1."""
    params = {"w": [0], "b": [0]}
    _, slow = create_together([connect(), connect()], name, params, **options)
    hasty = connect(timeout=SHORT)
    despite_timeouts(lambda: hasty.open(model=name, workers=2, takeover=True))
    for _ in range(2):
        await_timeout(lambda: push(hasty), until=lambda: holds_a_push(slow, name))
    slow.step({"w": [4], "b": [4]})
    slow.close()  # From here on, a push that counted twice would make a step by itself.
    return hasty


def usual_step(worker, **changes):
    return worker.step(**{"grads": {"w": [2], "b": [4]}, "cursor": "first"} | changes)


def test_a_step_repeated_after_a_timeout_is_applied_once(connect, name):
    worker = leave_in_doubt(connect, name, usual_step)
    same = {"grads": {"b": [4], "w": [2]}, "scalars": {"loss": 1}}
    reply = despite_timeouts(lambda: usual_step(worker, **same))
    assert (reply["global_step"], reply["contributors"]) == (1, ["0", "1"])
    assert (worker.view().cursor, worker.values()) == ("first", {"w": [-3], "b": [-4]})

    assert despite_timeouts(lambda: usual_step(worker))["global_step"] == 2
    assert worker.values() == {"w": [-5], "b": [-8]}


def test_a_skip_repeated_after_a_timeout_sits_out_one_round(connect, name):
    worker = leave_in_doubt(connect, name, lambda worker: worker.skip(cursor="first"))
    assert despite_timeouts(lambda: worker.skip(cursor="first"))["global_step"] == 1
    assert (worker.view().cursor, worker.values()) == ("first", {"w": [-4], "b": [-4]})


OTHER_PUSHES = {
    "gradient": lambda worker: usual_step(worker, grads={"w": [3], "b": [4]}),
    "fewer": lambda worker: usual_step(worker, grads={"w": [2]}),
    "values": lambda worker: usual_step(worker, values={"w": [2]}),
    "cursor": lambda worker: usual_step(worker, cursor="second"),
    "weight": lambda worker: usual_step(worker, weight=2),
    "lr": lambda worker: usual_step(worker, lr=2),
    "skip": lambda worker: worker.skip(cursor="first"),
}


@pytest.mark.parametrize("shards", [1])
@pytest.mark.parametrize("other", OTHER_PUSHES)
def test_another_push_settles_the_one_in_doubt_and_is_refused(connect, name, other):
    worker = leave_in_doubt(connect, name, usual_step)
    with pytest.raises(stepwell.InvalidArgument, match="in doubt"):
        despite_timeouts(lambda: OTHER_PUSHES[other](worker))
    view = worker.view()
    assert (view.global_step, view.cursor, worker.values()) == (1, "first", {"w": [-3], "b": [-4]})
    assert despite_timeouts(lambda: usual_step(worker))["global_step"] == 2


def test_after_a_pull_the_same_step_is_a_new_one(connect, name):
    worker = leave_in_doubt(connect, name, usual_step)
    despite_timeouts(worker.pull)
    assert despite_timeouts(lambda: usual_step(worker))["global_step"] == 2
    assert worker.values() == {"w": [-5], "b": [-8]}


def test_closing_settles_the_push_in_doubt(connect, name):
    worker = leave_in_doubt(connect, name, usual_step)
    despite_timeouts(worker.close)
    assert (worker.view().cursor, worker.values()) == ("first", {"w": [-3], "b": [-4]})


@pytest.mark.parametrize("language", DRIVERS)  # The Rust crate has no tables.
def test_a_lookup_keeps_the_reply_for_the_repeated_step(connect, name):
    def push(worker):
        return worker.step({"t": stepwell.Rows([7], [[2.0]])})

    worker = leave_in_doubt(connect, name, push, tables={"t": {"dim": 1, "init": None}})
    assert despite_timeouts(lambda: worker.lookup("t", [7])).tolist() == [[-1]]
    assert push(worker)["global_step"] == 1
    assert despite_timeouts(lambda: worker.lookup("t", [7])).tolist() == [[-1]]


def test_a_round_in_progress_rides_out_a_kill(connect, new_servers, name):
    server = new_servers()
    a, b = create_together([connect(server.address), connect(server.address)], name)
    reader = connect(server.address)
    reader.read(model=name)
    skipped = in_background(a.skip)
    b.step({"w": [1]})
    skipped.result()

    pulling = in_background(reader.pull, after=1)
    pushed = in_background(a.step, {"w": [2]})
    await_push(stepwell.connect(server.address, connect_timeout=60), name)
    server.kill()
    late = in_background(b.step, {"w": [4]})
    server.start()

    assert pushed.result()["global_step"] == late.result()["global_step"] == 2
    pulling.result()
    assert a.values() == b.values() == reader.values() == {"w": [-4]}


def test_a_push_that_timed_out_on_a_dead_server_is_applied_once(connect, new_servers, name):
    server = new_servers()
    worker = connect(server.address, timeout=SHORT)
    despite_timeouts(lambda: worker.create(name))
    server.kill()
    with pytest.raises(stepwell.Timeout, match="|".join(server.addresses)):
        worker.step({"w": [1]})

    server.start()
    for _ in range(2):
        despite_timeouts(worker.pull)
    assert (worker.view().global_step, worker.values()) == (1, {"w": [-1]})


def test_steps_lost_under_snapshot_durability_are_a_rollback(connect, new_servers, name):
    server = new_servers(durability="snapshot", snapshot_every="1h")
    worker = connect(server.address).create(name)
    worker.step({"w": [1]})
    server.kill()
    server.start()

    with pytest.raises(stepwell.RolledBack):
        worker.step({"w": [1]})
    worker.open(model=name)
    assert (worker.view().global_step, worker.values()) == (0, {"w": [0]})


def test_a_server_that_comes_back_empty_has_lost_state(connect, new_servers, name):
    server = new_servers()
    worker = connect(server.address).create(name)
    worker.step({"w": [1]})
    server.kill()
    server.wipe()
    server.start()

    with pytest.raises(stepwell.StateLost):
        worker.step({"w": [1]})
