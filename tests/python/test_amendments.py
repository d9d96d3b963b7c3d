"""Pushes that rename and remove tensors."""

import pytest

import stepwell
from tests.python.pushing import (
    attachment,
    contents,
    filled,
    header,
    join,
    join_two,
    push,
    together,
    uniform,
)

REMOVE_FIRST = [{"index": 0, "remove": True}]


def test_a_renamed_parameter_keeps_its_state_and_its_group(any_client, name):
    options = {
        "optimizer": stepwell.SGD(lr=1, momentum=0.5),
        "groups": [{"params": ["w"], "lr": 2}],
    }
    model = join(any_client, name, {"w": filled(0)}, **options)
    push(model, {"w": filled(2)}, amendments=[{"index": 0, "name": "v", "aliases": ["tied"]}])
    assert uniform(model) == {"v": -4}

    model = join(any_client, name)
    model.step({"v": filled(0)})
    assert uniform(model) == {"v": -6}
    assert model._replica.by_name["v"].spec.aliases == ["tied"]


def test_a_removed_parameter_frees_its_memory_its_state_and_its_name(any_client, name):
    options = {"optimizer": stepwell.Adam(lr=1), "groups": [{"params": ["w"], "lr": 2}]}
    model = join(any_client, name, {"w": filled(0), "b": [1.0]}, **options)
    model.step({"w": filled(1)})
    before = any_client.status(name).models[name].memory_bytes
    push(model, {}, amendments=REMOVE_FIRST)
    status = any_client.status(name).models[name]
    assert status.parameters == 1
    assert status.memory_bytes < before / 10
    assert model.optimizer_state() == {}

    model = join(any_client, name)
    model.add({"w": [5.0, 5.0]})
    model.step({"w": [1.0, 1.0]})
    assert uniform(model) == {"b": 1, "w": pytest.approx(4)}


@pytest.mark.parametrize("sent", ["gradient", "value", "amendment"])
def test_what_a_stale_worker_sends_for_a_removed_tensor_is_ignored(any_client, name, sent):
    a, b = join_two(any_client, name, {"w": filled(0), "b": filled(0)}, stepwell.Async())
    push(a, {}, amendments=REMOVE_FIRST)
    reply = push(
        b,
        {"b": filled(1)} | ({"w": filled(1)} if sent == "gradient" else {}),
        values={"w": filled(1)} if sent == "value" else None,
        amendments=REMOVE_FIRST if sent == "amendment" else None,
    )
    assert reply.applied
    assert uniform(b) == {"b": -1}


def test_every_worker_may_make_the_same_removal_between_steps(any_client, name):
    a, b = join_two(any_client, name, {"w": filled(0), "b": [1.0]})
    for model in (a, b):
        push(model, amendments=REMOVE_FIRST, between_steps=True)
    together(a.skip, b.skip)
    assert uniform(a) == uniform(b) == {"b": 1}


def test_removing_a_shared_parameter_leaves_the_others_sharing(any_client, name):
    params = dict.fromkeys("abc", filled(0))
    model = join(any_client, name, params, shares={"b": "a", "c": "a"})
    push(model, {"a": filled(1)}, amendments=REMOVE_FIRST)
    model.step({"c": filled(1)})
    assert uniform(model) == {"b": -2, "c": -2}


def test_a_name_passes_from_a_tensor_to_an_attachment_and_back(any_client, name):
    model = join(any_client, name, {"w": [1.0], "b": [2.0]})
    with pytest.raises(stepwell.InvalidArgument, match='both called "w"'):
        push(model, {}, attachments=[attachment("w", b"frozen")])
    push(model, {}, attachments=[attachment("w", b"frozen")], amendments=REMOVE_FIRST)
    assert (uniform(model), contents(model, "w")) == ({"b": 2}, {"w": b"frozen"})

    model.add({"w": [3.0]})
    assert uniform(model) == {"b": 2, "w": 3}
    assert header(model).all_attachments and not header(model).attachments


def test_a_restore_brings_back_what_was_amended(any_client, name):
    model = join(any_client, name, {"w": filled(1), "b": [2.0]})
    any_client.checkpoint(name, "before")
    push(model, {}, amendments=[*REMOVE_FIRST, {"index": 1, "name": "c"}])
    saved_as = any_client.restore(name, "before").saved_as
    assert uniform(any_client.read(name)) == {"w": 1, "b": 2}
    assert uniform(any_client.read(name, checkpoint=saved_as)) == {"c": 2}


@pytest.mark.parametrize(
    ("amendment", "message"),
    [
        ({"index": 0, "name": "b"}, 'two tensors are called "b"'),
        ({"index": 0}, "cannot name a tensor"),
        ({"index": 2, "remove": True}, "no parameter or buffer to amend"),
        ({"index": 3, "remove": True}, "no parameter or buffer to amend"),
    ],
)
def test_an_amendment_that_does_not_fit_refuses_the_whole_push(client, name, amendment, message):
    model = join(client, name, {"w": [0.0], "b": [0.0]}, tables={"t": stepwell.Table(2)})
    with pytest.raises(stepwell.InvalidArgument, match=message):
        push(model, {"w": [1.0]}, amendments=[amendment])
    assert (model.skip().global_step, uniform(model)) == (1, {"w": 0, "b": 0})
