"""Values that the server keeps and never computes with."""

import pytest

import stepwell
from stepwell._attachments import Outgoing
from stepwell._upload import Upload
from stepwell.v1 import tensor_pb2
from tests.python.pushing import (
    attachment,
    contents,
    header,
    join,
    join_two,
    noise,
    push,
    refusals,
    removal,
    together,
)

W = {"w": [0.0]}


def listed(model):
    return {each.name: each for each in header(model).attachments}


def test_contents_of_any_size_come_back_in_any_selection(any_client, name):
    sizes = (0, 1, 2**18 - 1, 2**18 + 1, 5, 2**21 + 3, 7)
    given = {f"a{seed}": noise(size, seed) for seed, size in enumerate(sizes)}
    attachments = [attachment(*each, inline=len(each[1]) in (0, 5)) for each in given.items()]
    join(any_client, name, W, attachments=attachments)
    reader = any_client.read(name)
    assert contents(reader, *reversed(given)) == given
    for key in given:
        assert contents(reader, key) == {key: given[key]}
    with pytest.raises(stepwell.NotFound, match='no attachment "other"'):
        contents(reader, "other")


def test_an_update_lists_only_what_has_changed(any_client, name):
    model = join(any_client, name, W, attachments=[attachment(key, b"old") for key in "abc"])
    assert (header(model).all_attachments, set(listed(model))) == (True, {"a", "b", "c"})
    push(model, {}, attachments=[attachment("a", b"new"), removal("b")])
    changes = {key: (each.step, each.removed) for key, each in listed(model).items()}
    assert changes == {"a": (1, False), "b": (1, True)}
    model.skip()
    assert listed(model) == {}
    assert contents(model, *"abc") == {"a": b"new", "c": b"old"}


def test_the_first_worker_sets_the_models_and_each_keeps_its_own(any_client, name):
    def attach(model):
        said = model.worker.encode()
        own = attachment("own", said, worker=model.worker)
        return lambda: push(model, {}, attachments=[attachment("buffer", said), own])

    together(*map(attach, join_two(any_client, name, W)))
    for worker in "01":
        model = join(any_client, name, worker=worker, mode=stepwell.Sync(2))
        assert [(each.name, each.step) for each in model._seat.attachments] == [("own", 1)]
        assert contents(model, "buffer", own=["own"]) == {"buffer": b"0", "own": worker.encode()}


def test_a_change_that_does_not_count_is_answered_with_the_models(client, name):
    kept = attachment("buffer", b"kept", inline=True)
    a, b = join_two(client, name, W, attachments=[kept])
    changed = [attachment("buffer", b"changed")]
    together(lambda: push(a, {}, complete=True), lambda: push(b, {}, attachments=changed))
    assert listed(b)["buffer"].data == b"kept"


@pytest.mark.parametrize("other", [[attachment("frozen", b"b", parameter=True)], []])
def test_workers_must_agree_on_a_frozen_parameter(client, name, other):
    a, b = join_two(client, name, W)
    first = [attachment("frozen", b"a", parameter=True)]
    errors = refusals(
        lambda: push(a, {}, attachments=first, complete=True),
        lambda: push(b, {}, attachments=other, complete=True),
    )
    assert [(error.reason, error.tensor) for error in errors] == [("values_differ", "frozen")] * 2


def test_a_stale_push_cannot_change_a_frozen_parameter(client, name):
    a, b = join_two(client, name, W, stepwell.Async(), attachments=[attachment("frozen", b"old")])
    a.step(W)
    assert not push(b, {}, attachments=[attachment("frozen", b"new", parameter=True)]).applied
    assert contents(b, "frozen") == {"frozen": b"old"}


def test_a_checkpoint_keeps_the_contents_that_it_had(any_client, name):
    def attach(said):
        own = attachment("own", said, worker="0")
        push(model, {}, attachments=[attachment("a", said), own])

    model = join(any_client, name, W)
    attach(b"early")
    any_client.checkpoint(name, "early")
    attach(b"late")
    assert contents(any_client.read(name, checkpoint="early"), "a") == {"a": b"early"}

    late = any_client.restore(name, "early").saved_as
    any_client.delete_checkpoint(name, "early")
    assert contents(join(any_client, name), "a", own=["own"]) == {"a": b"early", "own": b"early"}
    any_client.restore(name, late)
    assert contents(join(any_client, name), "a", own=["own"]) == {"a": b"late", "own": b"late"}


def test_a_copy_has_its_own_contents_and_knows_when_they_changed(client, cli, name, new_name):
    model = join(client, name, W, attachments=[attachment("first", b"1")])
    push(model, {}, attachments=[attachment("later", b"2")])
    cli("copy", name, "--to", client.address, "--as", copy := new_name())
    client.delete(name)
    model = join(client, copy)
    assert {key: each.step for key, each in listed(model).items()} == {"first": 0, "later": 1}
    assert contents(model, "first", "later") == {"first": b"1", "later": b"2"}


@pytest.mark.parametrize("uploaded", [None, b"short", b"OTHER ONE"])
def test_a_push_needs_the_very_contents_that_it_describes(client, name, uploaded):
    model = join(client, name, W)
    if uploaded:
        upload = Upload(None, None, None, attachments=[attachment("a", uploaded)])
        model._send_upload(upload, model._begin(), sequence=1)
    with pytest.raises(stepwell.InvalidArgument, match='lacks the contents of attachment "a"'):
        push(model, {}, attachments=[Outgoing(attachment("a", b"described").spec)])


def test_contents_that_are_in_use_cannot_be_uploaded_again(client, name):
    model = join(client, name, W)
    push(model, {}, attachments=[attachment("a", b"in use")])
    upload = Upload(None, None, None, attachments=[attachment("a", b"forged")])
    with pytest.raises(stepwell.InvalidArgument, match="push 1 has been made"):
        model._send_upload(upload, model._begin(), sequence=1)
    assert contents(model, "a") == {"a": b"in use"}


def test_contents_go_with_the_push_that_was_begun_for_them(client, name):
    model = join(client, name, W)
    request, _abandoned = model._new_request(None), model._new_request(None)
    model._submit(request, model._begin(), {}, {}, {}, [attachment("a", b"sent")])
    assert contents(model, "a") == {"a": b"sent"}


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([{"name": "a", "worker": "1"}], 'cannot give it to worker "1"'),
        ([{"name": "a"}, {"name": "a"}], "listed twice"),
        ([{"name": "a", "size": 2, "data": b"x"}], "must be of its size"),
        ([{"name": "a", "size": 1, "removed": True}], "can have no contents"),
        ([{"name": ""}], "cannot name"),
    ],
)
def test_a_malformed_attachment_refuses_the_whole_push(client, name, specs, message):
    model = join(client, name, W)
    attachments = [Outgoing(tensor_pb2.Attachment(**spec)) for spec in specs]
    with pytest.raises(stepwell.InvalidArgument, match=message):
        push(model, {"w": [1.0]}, attachments=attachments)
    assert model.skip().global_step == 1


@pytest.mark.parametrize(
    ("attachments", "message"),
    [
        (lambda: [attachment("w", b"")], "both called"),
        (lambda: [attachment(str(i), bytes(2**16), inline=True) for i in range(128)], "8.0 MiB"),
    ],
)
def test_a_creation_that_must_fail_does_not_wait_for_others(client, name, attachments, message):
    with pytest.raises(stepwell.InvalidArgument, match=message):
        join(client, name, W, attachments=attachments(), mode=stepwell.Sync(2), worker="1")


def test_contents_that_the_disk_cannot_hold_are_refused_before_they_come(client, name):
    huge = [Outgoing(tensor_pb2.Attachment(name=str(i), size=2**40)) for i in range(1024)]
    with pytest.raises(stepwell.ResourceExhausted, match="for the attachments"):
        join(client, name, W, attachments=huge)
