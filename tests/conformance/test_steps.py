"""Opening a model and stepping it."""

import numpy as np
import pytest

import stepwell
from tests.conformance.actor import PLAIN, create_together
from tests.python.waiting import await_push, in_background


def test_a_new_model_shows_its_initial_values(connect, name):
    params = {"w": [[1, 2, 3], [4, 5, 6]], "scalar": 7, "empty": []}
    worker = connect().create(name, params, buffers={"count": np.int64([2**60 + 1])})

    assert worker.values() == params | {"count": [2**60 + 1]}
    view = worker.view()
    assert (view.global_step, view.resumed, view.cursor, view.worker) == (0, False, None, "0")


def test_reopening_resumes_the_values_and_the_last_cursor(connect, name):
    first = connect().create(name)
    first.step({"w": [1]}, cursor="batch 1")
    first.step({"w": [1]})
    assert first.view().cursor == "batch 1"

    first.drop()
    second = connect()
    second.open(model=name)
    view = second.view()
    assert (view.global_step, view.resumed, view.cursor) == (2, True, "batch 1")
    assert second.values() == {"w": [-2]}


def test_resuming_ignores_new_values_and_takes_new_hyperparameters(connect, name):
    connect().create(name).close()
    worker = connect().create(name, {"w": [100]}, optimizer=PLAIN | {"lr": 4})
    worker.step({"w": [1]})
    assert worker.values() == {"w": [-4]}


def test_a_round_takes_the_weighted_mean(connect, name):
    buffers = {"mean": [0], "count": np.int64(0)}
    a, b = create_together([connect(), connect()], name, buffers=buffers)

    def push(worker, value, weight):
        buffers = {"mean": [value], "count": np.int64(value)}
        return worker.step({"w": [value]}, weight=weight, buffers=buffers, scalars={"loss": value})

    pushed = in_background(push, a, 8, weight=1)
    reply = push(b, 4, weight=3)
    assert reply == pushed.result()
    assert reply == {
        "global_step": 1,
        "applied": True,
        "contributors": ["0", "1"],
        "staleness": 0,
        "grad_norm": 5,
        "scalars": {"loss": 5},
        "lr_scale": None,
        "vetoed": False,
    }
    assert a.values() == b.values() == {"w": [-5], "mean": [5], "count": 8}


def test_a_skip_follows_the_round_without_counting_in_it(connect, name):
    a, b = create_together([connect(), connect()], name)
    pushed = in_background(a.step, {"w": [2]})
    reply = b.skip(cursor="skipped")
    pushed.result()

    assert (reply["global_step"], reply["applied"], reply["contributors"]) == (1, False, ["0"])
    assert (b.values(), b.view().cursor) == ({"w": [-2]}, "skipped")


def test_skips_are_answered_on_streams_that_have_had_a_step(connect, name):
    """Only on those may a follower send its part of the update before it is asked."""
    size = 100_000  # Enough for every shard to have a part.
    a, b = create_together([connect(), connect()], name, {"w": np.zeros(size)})
    ones = {"w": np.ones(size)}
    for first, second in [(ones, ones), (ones, None), (None, None), (None, ones), (ones, ones)]:
        pushed = in_background(a.step, first) if first else in_background(a.skip)
        reply = b.step(second) if second else b.skip()
        assert pushed.result()["global_step"] == reply["global_step"]
    assert a.values() == b.values() == {"w": [-4] * size}


def test_closing_releases_the_round_and_ends_the_handle(connect, client, name):
    a, b = create_together([connect(), connect()], name, run_id="first")
    pushed = in_background(a.step, {"w": [2]})
    await_push(client, name)
    assert b.status(model=name)["waiting_for"] == 'worker "1" to push'
    b.close()
    b.close()

    assert pushed.result()["contributors"] == ["0"]
    status = b.status(model=name)
    assert (status["run_id"], status["optimizer"], status["parameters"]) == ("first", "sgd", 1)
    assert [worker["finished"] for worker in status["workers"]] == [False, True]
    assert b.values() == {"w": [0]}
    with pytest.raises(stepwell.InvalidArgument, match="closed"):
        b.step({"w": [1]})


def test_a_parameter_without_a_gradient_does_not_even_decay(connect, name):
    optimizer = PLAIN | {"weight_decay": 0.5}
    worker = connect().create(name, {"w": [2], "b": [2]}, optimizer=optimizer)
    worker.step({"w": [0]})
    assert worker.values() == {"w": [1], "b": [2]}


def test_options_of_a_step_beat_those_of_groups_and_last_one_step(connect, name):
    def group(param, lr):
        return [{"params": [param], "optimizer": PLAIN | {"lr": lr}}]

    ones = {"a": [1], "b": [1], "c": [1]}
    worker = connect().create(name, dict.fromkeys(ones, (0,)), groups=group("b", 2))
    worker.step(ones, lr=10, groups=group("c", 100))
    assert worker.values() == {"a": [-10], "b": [-10], "c": [-100]}
    worker.step(ones)
    assert worker.values() == {"a": [-11], "b": [-12], "c": [-101]}


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        ({"max_norm": 2.5}, [-1.5, 2]),
        ({"max_norm": 3.5, "per_tensor": True}, [-3, 3.5]),
        ({"limit": 1}, [-1, 1]),
    ],
)
def test_clipping_limits_the_step_and_not_the_reported_norm(connect, name, clip, expected):
    worker = connect().create(name, {"a": 0, "b": 0}, clip=clip)
    assert worker.step({"a": 3, "b": -4})["grad_norm"] == 5
    assert list(worker.values().values()) == pytest.approx(expected, rel=1e-5)


def test_every_worker_may_add_a_tensor_and_the_first_counts(connect, name):
    a, b = create_together([connect(), connect()], name)
    a.add(params={"head": [5]}, buffers={"seen": np.int64(1)})
    b.add(params={"head": [9]})
    assert b.values() == {"w": [0], "head": [5], "seen": 1}

    pushed = in_background(a.step, {"head": [1]})
    b.step({"head": [3]})
    pushed.result()
    assert a.values() == {"w": [0], "head": [3], "seen": 1}
