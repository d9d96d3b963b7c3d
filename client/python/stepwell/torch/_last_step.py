"""Keeps the model as the last step left it, for workers that have yet to repeat that step.

A script may edit its module after the loop, and `close()` commits those edits. A worker that
restarts afterwards repeats the last step and makes the same edits, so it must not find them made.
The two kinds of edit need different remedies:

New values can be undone. `keep` stores the old ones, `restore` gives them to the worker that
repeats the step, and `drop` removes them at the next step. This also serves `always_repeats`, under
which a job repeats its last step after every worker has closed.

A tensor that was renamed or removed cannot be brought back. So `await_others` holds such a push
back until no other worker has the step left to repeat.
"""

import time
from typing import Any

import stepwell
from stepwell._attachments import Outgoing
from stepwell.torch import _attach, _codec
from stepwell.torch._mirror import Mirror
from stepwell.v1.service_pb2 import Push
from stepwell.v1.tensor_pb2 import Attachment

_NAME = "(as the last step left them)"
_PAUSE = 0.05  # In seconds.


def keep(mirror: Mirror, model: stepwell.Model) -> list[Outgoing]:
    """The attachment with which a closing push stores the values that its edits replace."""
    edited = mirror.edited()
    if not edited or _is_kept(mirror, model):
        return []
    own = _copies(mirror.unsent())
    try:
        mirror.reload(model)
        replaced = {member.name: member.value for member in mirror.members if member.name in edited}
        return [_attach.describe(_NAME, replaced, hidden=True)]
    finally:
        mirror.put(own)


def await_others(model: stepwell.Model, push: Push, attachments: list[Outgoing]) -> None:
    """Waits for the other workers, if a closing push renames or removes anything.

    Only the first worker's changes count, so only that worker waits.
    """
    if not (push.amendments or any(each.spec.removed for each in attachments)):
        return
    client, wait = stepwell.Client(model._connection), model._connection.start_wait()
    while wait.remaining() > 0:
        first, *others = client.status(model.name).models[model.name].workers
        in_step = (each for each in others if each.global_step == model.global_step)
        if first.name != model.worker or all(each.finished or each.pushed for each in in_step):
            return
        time.sleep(_PAUSE)


def restore(mirror: Mirror, model: stepwell.Model) -> None:
    """Gives the module the values that `keep` stored, if the model has taken no step since."""
    if _is_kept(mirror, model):
        model._fetch(
            [mirror.replica.attachments[_NAME]],
            lambda spec, contents: mirror.put(_attach.value_of(spec, contents)),
            model._connection.start_wait(),
        )


def drop(mirror: Mirror) -> list[Outgoing]:
    """The change with which a push that makes a step removes what `keep` stored."""
    kept = mirror.replica.attachments.get(_NAME)
    return [Outgoing(Attachment(name=_NAME, removed=True))] if kept and not kept.removed else []


def _is_kept(mirror: Mirror, model: stepwell.Model) -> bool:
    kept = mirror.replica.attachments.get(_NAME)
    return kept is not None and not kept.removed and kept.step == model.global_step


def _copies(values: dict[str, Any]) -> dict[str, Any]:
    copies: dict[str, Any] = _codec.unpack(_codec.pack(values))
    return copies
