"""The members of a module that the server keeps as attachments."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

import stepwell
from stepwell._arrays import Array
from stepwell._attachments import Outgoing
from stepwell._reader import View
from stepwell.torch import _attach, _layout
from stepwell.torch._host import copy_to_host
from stepwell.torch._survey import Member, Survey
from stepwell.v1.tensor_pb2 import Attachment

_Stored = Mapping[str, Attachment]


class Attached:
    """Knows by their digests which of the model's attachments the module holds."""

    def __init__(self, frozen: str) -> None:
        if frozen not in ("store", "check"):
            raise stepwell.InvalidArgument(f'frozen must be "store" or "check", not {frozen!r}')
        self._stores_frozen = frozen == "store"
        self._digests: dict[str, bytes] = {}

    def describe(self, member: Member, value: Any) -> Outgoing:
        """Makes an attachment of `member`. `value` is its value, or a copy of that on the host."""
        outgoing = _attach.describe(
            member.name,
            value,
            aliases=member.names[1:],
            parameter=member.is_parameter,
            hidden=member.hidden,
            digest_only=self._is_only_checked(member),
        )
        self._digests[member.name] = outgoing.spec.digest
        return outgoing

    def differing(self, members: Collection[Member], stored: _Stored) -> dict[Member, Outgoing]:
        """An attachment for each of `members` that differs from the one in `stored`."""
        on_host = copy_to_host({member: member.value for member in members if member.is_live})
        described = {m: self.describe(m, on_host.get(m, m.value)) for m in members}
        return {m: out for m, out in described.items() if not _same(out.spec, stored.get(m.name))}

    def load(
        self, model: View, survey: Survey, members: Iterable[Member], stored: _Stored
    ) -> set[str]:
        """Gives `members` the model's values, and returns the names of those that changed."""
        by_name = {member.name: member for member in members}
        for name in by_name.keys() - self._digests.keys():
            self.describe(by_name[name], by_name[name].value)
        stale = [stored[name] for name in by_name if stored[name].digest != self._digests[name]]
        for spec in stale:
            if spec.digest_only or self._is_only_checked(by_name[spec.name]):
                raise stepwell.InvalidArgument(
                    f"frozen parameter {spec.name!r} differs from the one that the model was made "
                    "with; load the same weights on every worker, or make the model with "
                    'frozen="store"'
                )
        derived: dict[Member, Any] = {}

        def take(spec: Attachment, contents: Array) -> None:
            member, value = by_name[spec.name], _attach.value_of(spec, contents)
            if member.is_live:
                write(survey, {member: value}, keep_type=spec.step == 0)
            else:
                derived[member] = value
            self._digests[spec.name] = spec.digest

        model._fetch(stale, take, model._connection.start_wait())
        write(survey, derived)
        return {spec.name for spec in stale}

    def match_buffers(self, survey: Survey, stored: _Stored) -> None:
        """Gives a new module the buffers that an earlier run added, and drops those it removed."""
        by_name = {name: member for member in survey.members for name in member.names}
        for name, spec in stored.items():
            if spec.parameter or spec.hidden or spec.encoded or name in self._digests:
                continue
            member = by_name.get(name)
            if member is None and not spec.removed and spec.step > 0:
                _add_buffer(survey, name)
            elif member is not None and spec.removed and not member.is_parameter:
                for owner, attribute in member.owners:
                    owner._buffers[attribute] = None
            if spec.removed:  # From here on, a buffer of that name is the script's doing.
                self._digests[name] = b""

    def _is_only_checked(self, member: Member) -> bool:
        return not self._stores_frozen and member.is_parameter and not member.value.requires_grad


def write(survey: Survey, values: Mapping[Member, Any], keep_type: bool = False) -> None:
    """Gives members new values. A buffer takes their shape, and unless `keep_type` their type."""
    if derived := {member.key: value for member, value in values.items() if not member.is_live}:
        survey.module.load_state_dict(derived, strict=False)
    for member, value in values.items():
        if member.is_live:
            _write_live(member, value, keep_type or member.is_parameter)


def _write_live(member: Member, value: torch.Tensor, keep_type: bool) -> None:
    tensor = member.value
    if tensor.shape == value.shape and (keep_type or tensor.dtype == value.dtype):
        if _layout.is_writable(tensor):
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor, copy=True)
    elif member.is_parameter:
        raise stepwell.InvalidArgument(
            f"frozen parameter {member.name!r} has shape {list(tensor.shape)}, and the model's has "
            f"{list(value.shape)}; match it, or use a new model name"
        )
    elif not member.hidden:  # Such a buffer is a cache, which each worker sizes for itself.
        tensor.data = value.to(tensor.device, copy=True)


def _add_buffer(survey: Survey, name: str) -> None:
    path, _, attribute = name.rpartition(".")
    with contextlib.suppress(AttributeError):  # The script has yet to add that layer.
        owner = survey.module.get_submodule(path)
        if attribute in owner._buffers or not hasattr(owner, attribute):
            neighbour = next(owner.parameters(), survey.live[0].value)
            owner.register_buffer(attribute, neighbour.detach().new_empty(0))


def _same(spec: Attachment, stored: Attachment | None) -> bool:
    fields = ("digest", "dtype", "shape", "aliases", "removed", "hidden", "parameter")
    return stored is not None and all(getattr(spec, f) == getattr(stored, f) for f in fields)
