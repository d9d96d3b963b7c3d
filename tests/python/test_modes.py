"""Elastic and Async, as a Python worker sees them."""

import gc
import json
import threading

import pytest

import stepwell
from tests.python.waiting import PATIENCE, await_push, eventually, in_background

FOREVER = 3600.0
BRIEF_LEASE = 0.4


@pytest.fixture
def join(client, name):
    def join(worker, mode, **options):
        options = {"optimizer": stepwell.SGD(lr=1)} | options
        return client.open(name, {"w": [0]}, mode=mode, worker=worker, **options)

    return join


@pytest.fixture
def lapsed(client, name):
    return lambda: {w.name for w in client.status(name).models[name].workers if w.lapsed}


def heartbeats():
    return {thread for thread in threading.enumerate() if thread.name == "stepwell-heartbeat"}


@pytest.mark.parametrize(
    "mode",
    [
        stepwell.Elastic(2, 0.5, lease=7),
        stepwell.Async(),
        stepwell.Async(0, 0, 3, staleness_exponent=0.5, lease=7),
    ],
    ids=repr,
)
def test_status_gives_the_mode_back(client, name, join, mode):
    assert join("a", mode).mode == mode
    assert client.status(name).models[name].mode == mode


def test_a_late_push_is_turned_away_with_current_parameters_and_its_cursor_is_not_kept(join):
    mode = stepwell.Elastic(1, grace=0)
    slow = join("slow", mode)
    slow.step({"w": [1]}, cursor=b"kept")
    join("fast", mode).step({"w": [10]})

    reply = slow.step({"w": [100]}, cursor=b"late")

    assert (reply.applied, reply.global_step, reply.contributors) == (False, 2, [])
    assert (slow.params["w"], slow.global_step, slow.cursor) == (-11, 2, b"kept")
    assert join("slow", mode).cursor == b"kept"


def test_the_status_and_the_log_name_a_worker_whose_every_push_is_late(
    server, client, cli, name, join
):
    def turned_away():
        return {w.name: w.turned_away for w in client.status(name).models[name].workers}

    def warnings():
        return server.log().count(f'pushes of worker "slow" to model "{name}" came too late')

    mode = stepwell.Elastic(1, grace=0)
    slow, fast = join("slow", mode), join("fast", mode)
    for pushes in range(1, 5):
        fast.step({"w": [1]})
        assert not slow.step({"w": [1]}).applied
        assert turned_away() == {"fast": 0, "slow": pushes}
        assert warnings() == (pushes >= 3)
    assert '(worker "slow" is too late to count)' in cli("status")
    assert "late: its last 4 pushes did not count" in cli("status", name)
    (shown,) = json.loads(cli("status", name, "--json"))["models"]
    assert [worker["turned_away"] for worker in shown["workers"]] == [0, 4]

    assert slow.step({"w": [1]}).applied
    assert turned_away() == {"fast": 0, "slow": 0}
    assert "late" not in cli("status", name)


def test_a_skip_is_never_late_and_keeps_its_cursor(join):
    mode = stepwell.Elastic(1, grace=0)
    slow = join("slow", mode)
    join("fast", mode).step({"w": [1]})
    slow.skip(cursor=b"skipped")
    assert slow.cursor == join("slow", mode).cursor == b"skipped"


def test_a_worker_that_joins_at_step_100_counts_from_the_next_round(client, name, join):
    mode = stepwell.Elastic(1, grace=FOREVER)
    first = join("first", mode)
    for _ in range(100):
        assert first.step({"w": [1]}).contributors == ["first"]

    joiner = join("joiner", mode)
    assert (joiner.global_step, joiner.params["w"]) == (100, -100)
    waiting = in_background(first.step, {"w": [1]})
    await_push(client, name)
    reply = joiner.step({"w": [3]})

    assert (reply.global_step, reply.contributors) == (101, ["first", "joiner"])
    assert waiting.result(PATIENCE) == reply
    assert joiner.params["w"] == -102


def test_heartbeats_keep_an_idle_worker_live_until_it_fails_or_is_dropped(join, lapsed):
    mode = stepwell.Elastic(1, grace=FOREVER, lease=BRIEF_LEASE)
    idle, dropped = join("idle", mode), join("dropped", mode)
    with pytest.raises(ZeroDivisionError), join("failed", mode) as failed:
        raise ZeroDivisionError
    # Without heartbeats, the two that opened earlier would have lapsed first.
    eventually(lambda: lapsed() == {"failed"})
    del dropped
    gc.collect()
    eventually(lambda: lapsed() == {"failed", "dropped"})

    assert idle.step({"w": [1]}).contributors == ["idle"]
    failed.pull()
    assert failed.global_step == 1


def test_only_an_open_handle_has_a_heartbeat(join):
    before = heartbeats()
    model = join("a", stepwell.Async())
    eventually(lambda: heartbeats() - before)
    (thread,) = heartbeats() - before
    model.close()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_a_worker_whose_every_push_is_late_is_told_once(join, caplog):
    quick, slow = (join(worker, stepwell.Async(max_staleness=0)) for worker in "ab")
    for _ in range(5):
        quick.step({"w": [1]})
        assert not slow.step({"w": [1]}).applied
        quick.pull()
    assert caplog.text.count('pushes of worker "b"') == 1


def test_a_push_is_applied_up_to_max_staleness_and_no_further(join):
    mode = stepwell.Async(max_staleness=2)
    slow, fast = join("slow", mode), join("fast", mode)
    for lag in range(5):
        for _ in range(lag):
            fast.step({"w": [0]})
        before = slow.params["w"].item()
        reply = slow.step({"w": [1]})
        assert (reply.staleness, reply.applied) == (lag, lag <= 2)
        assert slow.params["w"] == before - reply.applied
        fast.pull()


def test_max_ahead_holds_the_fast_worker_until_the_slow_one_pushes(client, name, join):
    mode = stepwell.Async(max_ahead=2)
    slow, fast = join("slow", mode), join("fast", mode)
    reader = client.read(name)
    run = in_background(lambda: [fast.step({"w": [1]}) for _ in range(6)])
    for slow_pushes in range(4):
        # The push that takes it past the bound is applied, and it is the reply that waits.
        allowed = slow_pushes + 3
        eventually(lambda n=allowed: reader.pull() or -reader.params["w"] >= n)
        assert reader.params["w"] == -allowed
        assert not run.done()
        slow.step({"w": [0]})
    assert len(run.result(PATIENCE)) == 6


def test_the_bounds_hold_while_workers_race(join):
    mode = stepwell.Async(max_staleness=1, max_ahead=2)
    models = [join(rank, mode) for rank in range(4)]

    def race(model):
        with model:
            return [model.step({"w": [1]}) for _ in range(40)]

    runs = [in_background(race, model) for model in models]
    replies = [reply for run in runs for reply in run.result(PATIENCE)]

    assert all(reply.applied == (reply.staleness <= 1) for reply in replies)
    steps = sorted(reply.global_step for reply in replies if reply.applied)
    assert steps == list(range(1, len(steps) + 1))
    assert join(0, mode).params["w"] == -len(steps)


def test_staleness_scales_a_push_down(join):
    mode = stepwell.Async(staleness_exponent=1)
    slow, fast = join("slow", mode), join("fast", mode)
    for _ in range(3):
        fast.step({"w": [0]})
    slow.step({"w": [8]})
    assert slow.params["w"] == -2


def test_several_pushes_make_one_step(join):
    mode = stepwell.Async(pushes_per_step=2)
    a, b, _idle = (join(worker, mode) for worker in "abc")
    other = in_background(a.step, {"w": [1]}, weight=3)
    assert b.step({"w": [5]}).contributors == other.result(PATIENCE).contributors == ["a", "b"]
    assert (b.global_step, b.params["w"]) == (1, -2)


def test_the_options_of_the_latest_worker_to_open_count_for_all(join):
    earlier = join("earlier", stepwell.Async())
    join("later", stepwell.Async(), optimizer=stepwell.SGD(lr=4))
    earlier.step({"w": [1]})
    assert earlier.params["w"] == -4


def test_a_reader_follows_a_job_to_its_end(client, name, join):
    model = join("a", stepwell.Async())
    reader = client.read(name)

    def follow():
        while not reader.finished:
            reader.pull(after=reader.global_step)
            assert reader.params["w"] == -reader.global_step

    following = in_background(follow)
    with model:
        for _ in range(20):
            model.step({"w": [1]})
    following.result(PATIENCE)
    assert reader.global_step == 20
