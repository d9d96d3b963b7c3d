"""Keeps what a closing worker's edits replace, for others that have yet to repeat the last step.

A worker that restarts makes those edits itself, and must not find them made.
"""

from typing import Any

import stepwell
from stepwell._attachments import Outgoing
from stepwell.torch import _attach, _codec
from stepwell.torch._mirror import Mirror
from stepwell.v1.tensor_pb2 import Attachment

_NAME = "(as the last step left them)"


def keep(mirror: Mirror, model: stepwell.Model) -> list[Outgoing]:
    """For a closing push, if the script has edited anything."""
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


def restore(mirror: Mirror, model: stepwell.Model) -> None:
    """Gives the module those values, if the model has taken no step since."""
    if _is_kept(mirror, model):
        model._fetch(
            [mirror.replica.attachments[_NAME]],
            lambda spec, contents: mirror.put(_attach.value_of(spec, contents)),
            model._connection.start_wait(),
        )


def drop(mirror: Mirror) -> list[Outgoing]:
    """For a push that makes a step."""
    kept = mirror.replica.attachments.get(_NAME)
    return [Outgoing(Attachment(name=_NAME, removed=True))] if kept and not kept.removed else []


def _is_kept(mirror: Mirror, model: stepwell.Model) -> bool:
    kept = mirror.replica.attachments.get(_NAME)
    return kept is not None and not kept.removed and kept.step == model.global_step


def _copies(values: dict[str, Any]) -> dict[str, Any]:
    copies: dict[str, Any] = _codec.unpack(_codec.pack(values))
    return copies
