"""Timeouts, and servers that die."""

import pytest

import stepwell
from tests.conformance.actor import create_together
from tests.python.waiting import await_push, despite_timeouts, in_background

SHORT = 1.0


def test_a_timeout_names_who_was_awaited_and_the_next_call_settles_the_push(connect, name):
    _, slow = create_together([connect(), connect()], name)
    hasty = connect(timeout=SHORT)
    despite_timeouts(lambda: hasty.open(model=name, workers=2))

    with pytest.raises(stepwell.Timeout, match='worker "1" to push'):
        hasty.step({"w": [2]}, cursor="in doubt")
    assert hasty.view().cursor is None
    with pytest.raises(stepwell.Timeout):
        hasty.step({"w": [100]}, cursor="never sent")

    assert slow.step({"w": [4]})["contributors"] == ["0", "1"]
    slow.close()  # From here on, a push that counted twice would make a step by itself.
    despite_timeouts(hasty.pull)
    view = hasty.view()
    assert (view.global_step, view.cursor, hasty.values()) == (1, "in doubt", {"w": [-3]})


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
    despite_timeouts(worker.pull)
    worker.pull()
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
