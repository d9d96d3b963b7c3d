"""What a push may say about its round: options, a veto, and edits of its gradients."""

import math

import numpy as np
import pytest

import stepwell
from stepwell._upload import Upload
from tests.python.pushing import filled, header, join, join_two, push, refusals, together, uniform
from tests.python.waiting import await_push, in_background

ONES = {"a": [1.0], "b": [1.0], "c": [1.0]}
ZEROS = dict.fromkeys(ONES, np.zeros(1))


def test_overrides_keep_the_options_that_they_leave_out_and_last_one_step(any_client, name):
    model = join(any_client, name, ONES, groups=[{"params": ["a", "b"], "weight_decay": 1}])
    model.step(ONES, lr=2, groups=[{"params": ["b", "c"], "lr": 4}])
    assert uniform(model) == {"a": -3, "b": -7, "c": -3}
    model.step(ONES)
    assert uniform(model) == {"a": -1, "b": -1, "c": -4}


def test_overrides_count_in_order(client, name):
    model = join(client, name, ZEROS)
    overrides = [
        {"params": ["a"], "options": {"lr": 8}},
        {"options": {"lr": 2}},
        {"params": ["b"], "optimizer": {"lr": 3, "sgd": {}}, "options": {"maximize": 1}},
    ]
    push(model, ONES, overrides=overrides)
    assert uniform(model) == {"a": -2, "b": 3, "c": -2}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"options": {"beta1": 0.5}}, 'no option "beta1"; it has lr, momentum'),
        ({"options": {"lr": math.nan}}, "lr"),
        ({"params": ["other"]}, '"other"'),
        ({"optimizer": {"adam": {}}}, "adam"),
    ],
)
def test_an_override_that_does_not_fit_is_refused(client, name, override, message):
    model = join(client, name, ZEROS)
    with pytest.raises(stepwell.InvalidArgument, match=f"(?i){message}"):
        push(model, ONES, overrides=[override])


def test_under_a_schedule_an_override_may_change_all_but_a_rate(client, name):
    model = join(client, name, ZEROS, schedule=stepwell.ConstantLR(0.5))
    for given in ({"lr": 2}, {"groups": [{"params": ["a"], "lr": 2}]}):
        with pytest.raises(stepwell.InvalidArgument, match="schedule"):
            model.step(ONES, **given)
    model.step(ONES, groups=[{"params": ["a"], "maximize": True}])
    assert uniform(model) == {"a": 0.5, "b": -0.5, "c": -0.5}


def test_opening_without_an_optimizer_keeps_what_is_not_given(client, name):
    join(client, name, ZEROS, groups=[{"params": ["a"], "lr": 2}], clip=stepwell.ClipValue(4))
    model = client.open(name, schedule=stepwell.ConstantLR(0.5))
    model.step(dict.fromkeys(ONES, np.full(1, 100.0)))
    assert uniform(model) == {"a": -4, "b": -2, "c": -2}


def test_options_that_differ_are_told_by_their_reason(client, name):
    a, b = join_two(client, name, ZEROS)
    pushed = in_background(a.step, ONES, lr=2)
    await_push(client, name)
    (error,) = refusals(lambda: b.step(ONES, lr=3))
    assert (error.reason, error.tensor) == ("options_differ", None)
    assert b.step(ONES, lr=2).contributors == pushed.result().contributors == ["0", "1"]


def test_a_shortage_of_memory_is_told_by_its_reason(any_client, name):
    upload = Upload({"w": [0.0]}, None, None)
    upload.specs[0].shape[0] = 2**40
    model = join(any_client, name, ZEROS)
    with pytest.raises(stepwell.ResourceExhausted) as refused:
        model._upload(upload, model._begin())
    assert refused.value.reason == "short_of_memory"


def test_a_veto_drops_every_gradient_and_keeps_the_rest(any_client, name):
    options = {"buffers": {"mean": [0.0]}, "tables": {"t": stepwell.Table(1)}}
    a, b = join_two(any_client, name, {"w": filled(0)}, optimizer=stepwell.Adam(), **options)
    rows = a.lookup("t", [7])
    grads = {"w": filled(1), "t": stepwell.Rows([7], [[1.0]])}
    replies = together(
        lambda: a.step(grads, buffers={"mean": [2.0]}, values={"w": filled(5)}, cursor=b"kept"),
        lambda: push(b, buffers={"mean": [4.0]}, veto=True),
    )
    for reply in replies:
        assert (reply.global_step, reply.vetoed, reply.applied) == (1, True, False)
        assert (reply.contributors, reply.grad_norm) == ([], 0)
    assert (uniform(a), a.optimizer_state()) == ({"w": 5, "mean": 3}, {})
    assert a.lookup("t", [7]) == rows
    assert a.cursor == join(any_client, name, worker="0", mode=stepwell.Sync(2)).cursor == b"kept"


def test_a_vetos_scalars_count(client, name):
    a, b = join_two(client, name, ZEROS)
    reply, _ = together(
        lambda: a.step(ONES, scalars={"loss": 1}),
        lambda: push(b, veto=True, weight=3, scalars={"loss": 5}),
    )
    assert reply.scalars == {"loss": 4}


def test_outside_sync_a_veto_is_only_a_skip(client, name):
    a, b = join_two(client, name, ZEROS, stepwell.Elastic(2, grace=60))
    reply, _ = together(lambda: a.step(ONES), lambda: push(b, veto=True))
    assert (reply.vetoed, reply.applied) == (False, True)


@pytest.mark.parametrize("field", ["veto", "between_steps"])
def test_only_a_skip_may_veto_or_come_between_steps(client, name, field):
    with pytest.raises(stepwell.InvalidArgument, match="only a skip"):
        push(join(client, name, ZEROS), ONES, **{field: True})


def edited(model, grads, **edits):
    return lambda: push(model, grads, gradient_edits=edits)


def test_gradients_that_are_scaled_alike_make_a_step(any_client, name):
    a, b = join_two(any_client, name, ZEROS)
    together(
        edited(a, {"a": [3.0]}, factors=[0.5, math.nan], norm=3),
        edited(b, {"a": [5.0]}, factors=[0.5, 2], norm=5),
    )
    assert uniform(a)["a"] == -4


@pytest.mark.parametrize(("factor", "tensor"), [(0.25, "b"), (0.5, None)])
def test_gradients_that_each_worker_has_clipped_are_refused(any_client, name, factor, tensor):
    a, b = join_two(any_client, name, ZEROS)
    errors = refusals(
        edited(a, {"a": [1.0]}, factors=[0.5, 0.5], norm=1),
        edited(b, {"b": [1.0]}, factors=[0.5, factor], norm=1),
    )
    assert [(e.reason, e.tensor) for e in errors] == [("gradient_edits_differ", tensor)] * 2
    together(a.skip, b.skip)
    assert uniform(a) == {"a": 0, "b": 0, "c": 0}


def touched(model):
    """The ids in the worker's last update, or None if the server could not say."""
    if not header(model).HasField("touched"):
        return None
    return {int(i) for rows in header(model).touched.tables for i in np.frombuffer(rows.ids, "i8")}


def step_rows(model, *ids):
    push(model, {"t": stepwell.Rows(ids, np.ones((len(ids), 1)))})
    return touched(model)


def test_an_update_names_every_row_that_has_changed_or_none(any_client, name):
    a, b = join_two(any_client, name, None, stepwell.Async(), tables={"t": stepwell.Table(1)})
    step_rows(a, 0)
    b.pull()
    assert step_rows(a, 1, 2) == {1, 2}
    assert step_rows(b, 3) == {1, 2, 3}

    a.load_rows("t", [4], [[1.0]])
    assert step_rows(b, 5) is None
    assert step_rows(b, 6) == {6}
