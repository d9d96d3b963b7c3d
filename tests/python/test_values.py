"""Pushes that set values, in a round or between steps. tests/conformance has the simplest cases."""

import numpy as np
import pytest

import stepwell
from tests.python.pushing import filled, header, join, join_two, push, refusals, together, uniform
from tests.python.waiting import await_push, in_background


def test_setting_a_parameter_keeps_its_optimizer_state(any_client, name):
    model = join(any_client, name, {"w": filled(0)}, optimizer=stepwell.SGD(lr=1, momentum=0.5))
    model.step({"w": filled(2)})
    model.step({"w": filled(0)}, values={"w": filled(10)})
    assert uniform(model) == {"w": 9}
    assert model.optimizer_state()["w"]["step"] == 2


def test_setting_a_parameter_leaves_a_checkpoint_as_it_was(any_client, name):
    model = join(any_client, name, {"w": filled(1)})
    any_client.checkpoint(name, "before")
    model.step({}, values={"w": filled(10)})
    assert uniform(model) == {"w": 10}
    assert uniform(any_client.read(name, checkpoint="before")) == {"w": 1}


def test_a_skip_sets_values_for_the_others_gradients(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0)})
    together(lambda: a.step({"w": filled(1)}), lambda: push(b, values={"w": filled(10)}))
    assert uniform(a) == uniform(b) == {"w": 9}


@pytest.mark.parametrize("other", ["differs", "keeps"])
def test_a_disagreement_names_the_parameter_to_every_worker(any_client, name, other):
    a, b = join_two(any_client, name, {"w": filled(0)})
    differing = filled(1)
    differing[-1] = 2  # In a cluster, only a follower can tell.
    values = {"w": differing} if other == "differs" else {}
    errors = refusals(
        lambda: push(a, {}, values={"w": filled(1)}, complete=True, cursor=b"lost"),
        lambda: push(b, {}, values=values, complete=True),
    )
    assert [(error.reason, error.tensor) for error in errors] == [("values_differ", "w")] * 2

    together(a.skip, b.skip)
    assert (a.global_step, a.cursor, uniform(a)) == (1, None, {"w": 0})


def test_a_buffer_that_the_first_worker_keeps_is_put_right_on_the_others(any_client, name):
    a, b = join_two(any_client, name, {"w": [0.0]}, buffers={"mask": filled(1)})
    b._replica.array(b._replica.by_name["mask"])[:] = 7
    together(lambda: push(a, {}, complete=True), lambda: push(b, {}, values={"mask": filled(7)}))
    assert uniform(a) == uniform(b) == {"w": 0, "mask": 1}


def test_in_elastic_the_first_worker_of_a_round_sets_a_parameter(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0)}, stepwell.Elastic(2, grace=60))
    pushed = in_background(b.step, {"w": filled(3)}, values={"w": filled(20)})
    await_push(any_client, name)
    a.step({"w": filled(1)}, values={"w": filled(10)})
    assert pushed.result().applied
    assert uniform(a) == uniform(b) == {"w": 8}


def test_in_async_a_stale_push_may_set_a_buffer_and_not_a_parameter(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0)}, stepwell.Async(), buffers={"n": [0.0]})
    a.step({"w": filled(1)})
    assert b.step({"w": filled(1)}, values={"n": [5.0]}).applied
    assert not a.step({}, values={"w": filled(10), "n": [6.0]}, cursor=b"lost").applied
    assert (a.cursor, uniform(a)) == (None, {"w": -2, "n": 5})


def test_a_buffer_may_be_infinite_and_a_parameter_may_not(any_client, name):
    a, b = join_two(any_client, name, {"w": [0.0]}, buffers={"least": [0.0], "mask": [0.0]})
    with pytest.raises(stepwell.NonFinite) as refused:
        a.step({}, values={"w": [np.inf]})
    assert refused.value.tensor == "w"
    with pytest.raises(stepwell.NonFinite) as refused:
        a.step({}, buffers={"least": [np.nan]})
    assert refused.value.tensor == "least"

    given = {"buffers": {"least": [np.inf]}, "values": {"mask": [-np.inf]}}
    together(lambda: a.step({}, **given), lambda: b.step({}, **given))
    assert uniform(a) == {"w": 0, "least": np.inf, "mask": -np.inf}
    assert not any_client.status(name).models[name].diverged


def test_a_buffer_cannot_be_both_merged_and_set(client, name):
    model = join(client, name, {"w": [0.0]}, buffers={"n": [0.0]})
    with pytest.raises(stepwell.InvalidArgument, match="both merged and set"):
        model.step({}, buffers={"n": [1.0]}, values={"n": [2.0]})


def test_shared_parameters_are_stepped_in_turn_and_set_together(any_client, name):
    decaying = stepwell.SGD(lr=1, weight_decay=0.5)
    params = {"a": filled(8), "other": filled(0), "b": filled(8)}
    model = join(any_client, name, params, shares={"b": "a"}, optimizer=decaying)
    model.step({"b": filled(1), "a": filled(2)})
    assert uniform(model) == {"a": 0, "other": 0, "b": 0}  # From 8 to 2, and then to 0.
    model.step({"a": filled(1)}, values={"b": filled(10)})
    assert uniform(model) == {"a": 4, "other": 0, "b": 4}


@pytest.mark.parametrize("shares", [{"a": "b"}, {"b": "b"}, {"c": "a"}, {"b": "none"}])
def test_only_an_earlier_parameter_of_the_same_shape_can_be_shared(client, name, shares):
    with pytest.raises(stepwell.InvalidArgument, match="cannot share"):
        join(client, name, {"a": [0.0], "b": [0.0], "c": [0.0, 0.0]}, shares=shares)


def test_between_steps_only_the_first_worker_changes_the_model(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0)})
    together(lambda: a.step({"w": filled(1)}), lambda: b.step({"w": filled(1)}))
    reader = any_client.read(name)
    for model, value in ((a, 10), (b, 20)):
        reply = push(model, values={"w": filled(value)}, between_steps=True, cursor=b"%d" % value)
        assert reply.global_step == 1
    reader.pull()
    assert (reader.global_step, uniform(reader)) == (1, {"w": 10})
    assert join(any_client, name, worker="1", mode=stepwell.Sync(2)).cursor == b"20"


def test_a_commit_between_steps_leaves_the_open_round_alone(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0)})
    pushed = in_background(b.step, {"w": filled(1)})
    await_push(any_client, name)
    push(a, values={"w": filled(10)}, between_steps=True)
    assert not pushed.done()
    a.close()
    assert pushed.result().contributors == ["1"]
    assert uniform(b) == {"w": 9}


def test_a_worker_that_is_behind_changes_nothing_between_steps(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0)}, stepwell.Async())
    a.step({"w": filled(1)})
    b.step({"w": filled(1)})
    push(a, values={"w": filled(10)}, between_steps=True)
    assert uniform(any_client.read(name)) == {"w": -2}


def test_a_client_that_holds_a_later_revision_reports_the_loss(client, name):
    model = join(client, name, {"w": [0.0]})
    header(model).version.revision += 1  # As if the server had gone back to an older directory.
    with pytest.raises(stepwell.StateLost):
        model.pull()
