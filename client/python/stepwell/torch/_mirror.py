"""Keeps a module and the server's model of it alike."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import stepwell
from stepwell._attachments import Outgoing
from stepwell._reader import View
from stepwell._receiver import Entry
from stepwell.torch import _attach, _attached, _layout
from stepwell.torch._checksums import Checksums
from stepwell.torch._host import Target
from stepwell.torch._pairing import pair
from stepwell.torch._replica import TensorReplica
from stepwell.torch._survey import Member, Survey
from stepwell.v1.tensor_pb2 import Amendment, Attachment

_Key = int | str  # A position in the model's list of tensors, or the name of an attachment.


@dataclass(slots=True)
class Changes:
    """How a module differs from the model that it was last given."""

    live: list[Member]
    checksums: list[int]  # The checksums of `live`.
    members: list[Member] = field(default_factory=list)  # The members whose values have changed.
    attachments: list[Outgoing] = field(default_factory=list)
    amendments: list[Amendment] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.members or self.attachments or self.amendments)


class Mirror:
    """Pairs the module's members with the model's tensors and attachments.

    Updates are written straight into the module, and `absorb` completes them. A checksum of each
    member, taken when it is given the model's value, tells what the script has changed since.
    """

    def __init__(self, module: nn.Module, frozen: str) -> None:
        if not isinstance(module, nn.Module):
            raise stepwell.InvalidArgument("the first argument must be the torch.nn.Module")
        self.attached = _attached.Attached(frozen)
        self.replica = TensorReplica(self._pair)
        self.survey = Survey(module)
        #: The members that this mirror follows. It is a new list whenever anything about them
        #: changes.
        self.members: list[Member] = []
        #: The model's tensor for each member that has one. The others are attachments.
        self.entries: dict[Member, Entry] = {}
        #: How many of `entries` the server steps.
        self.stepped_count = 0
        #: Whether the module's extra state is this worker's own, as it is under DDP.
        self.keeps_extra_state = False
        self._trained: dict[int, torch.Tensor] = {}  # By id, as is the next.
        self._excluded: dict[int, torch.Tensor] = {}
        # What some member has been synced with. It is removed from the model if that member goes.
        self._followed: set[_Key] = set()
        self._kept: set[_Key] = set()  # What updates must leave alone for now.
        self._may_need_amending = True
        self._newly_paired = True

        # The live members. The next three attributes are parallel to this list.
        self._live: list[Member] = []
        self._checksums = Checksums([])
        self._synced: list[int | None] = []
        self._forms: list[tuple[_Key, Any]] = []
        self._positions: dict[int, int] = {}  # From the model's list to `_live`.
        self._targets: dict[int, Target] = {}
        self._last_written: tuple[set[int], list[int], list[torch.Tensor]] = (set(), [], [])

    def follow(self, trained: Iterable[torch.Tensor], excluded: Iterable[torch.Tensor]) -> None:
        """Says which tensors the server steps, and which this mirror is to leave alone."""
        roles = [{id(tensor): tensor for tensor in each} for each in (trained, excluded)]
        if self.members and [*map(set, roles)] == [set(self._trained), set(self._excluded)]:
            self.refresh()
            return
        self._trained, self._excluded = roles
        self.survey = Survey(self.survey.module)
        self._pair()

    def refresh(self) -> None:
        """Catches up with tensors that have come, gone or moved. Call it before any update."""
        if not self.survey.is_current():
            self.survey = Survey(self.survey.module)
            self._pair()

    def is_trained(self, member: Member) -> bool:
        return id(member.value) in self._trained

    def is_followed(self, member: Member) -> bool:
        """Whether `member` has ever been given the model's value, or has sent its own."""
        return self._key(member) in self._followed

    def changes(self, refreshed: bool = False) -> Changes:
        """Finds what the script has changed. Pass `refreshed` if `refresh` has just run.

        The attachments in the result share the module's memory.
        """
        if not refreshed:
            self.refresh()
        changes = Changes(self._live, self._checksums.read())
        if changes.checksums != self._synced:
            # What an update wrote before it was cut short is no change of the script's.
            torn = {self._positions.get(index) for index in self.replica.written}
            changes.members = [
                member
                for at, member in enumerate(self._live)
                if changes.checksums[at] != self._synced[at] and at not in torn
            ]
        if changes.members or self.survey.derived:
            attached = [m for m in changes.members if m not in self.entries] + self.survey.derived
            differing = self.attached.differing(attached, self.replica.attachments)
            changes.members = [m for m in changes.members if m in self.entries] + list(differing)
            held = self.replica.attachments.values()
            changes.attachments = _attach.inline_small(differing.values(), held)
        if self._may_need_amending:
            self._add_amendments(changes)
        return changes

    def absorb(self, model: View, sent: Changes | None = None) -> None:
        """Completes an update, which answers the push of `sent` if there was one."""
        if sent is not None and sent.live is self._live:
            self._synced = list(sent.checksums)
        elif sent is not None:
            checksums = dict(zip((m.name for m in sent.live), sent.checksums, strict=True))
            self._synced = [checksums.get(member.name) for member in self._live]
        loaded = self._load_attachments(model) if self.replica.attachments_changed else []
        self._note_loaded(loaded + self._take_written())
        if self._newly_paired:
            self._note_followed()

    def reload(self, model: stepwell.Model) -> None:
        """Gives the module the model's latest values, and drops the script's changes."""
        changed = [self.entries[m].index for m in self.changes().members if m in self.entries]
        model._pull(model._begin(), resend=changed)
        self.replica.attachments_changed = True
        self.absorb(model)

    @contextlib.contextmanager
    def keeping_changes(self, but_for: Iterable[Member] = ()) -> Iterator[None]:
        """Surrounds updates that must not overwrite what has yet to be pushed."""
        changed = {self._key(m) for m in self.changes().members if self.is_followed(m)}
        self._keep(changed - {member.name for member in but_for})
        try:
            yield
        finally:
            self._keep(set())

    def unsent(self) -> dict[str, Any]:
        """The values that the script has changed, by name. They share the module's memory."""
        return {member.name: member.value for member in self.changes().members}

    def edited(self) -> set[str]:
        """The names of the tensors that have had the model's values, and now have others."""
        changed = self.changes().members
        synced = {m for m, sum_ in zip(self._live, self._synced, strict=True) if sum_ is not None}
        return {member.name for member in changed if member in synced}

    def own_extra_state(self) -> dict[str, Any]:
        """The extra state that is this worker's own, by name. Updates leave it alone."""
        if not (self.keeps_extra_state and self.survey.derived):
            return {}
        self.refresh()
        return {member.name: member.value for member in self.members if member.is_extra_state}

    def put(self, values: Mapping[str, Any]) -> None:
        """Changes the module's values as a script does, from what `unsent` returned."""
        _attached.write(self.survey, {m: values[m.name] for m in self.members if m.name in values})

    def _key(self, member: Member) -> _Key:
        return self.entries[member].index if member in self.entries else member.name

    def _pair(self) -> None:
        synced = dict(zip(self._forms, self._synced, strict=True))
        included = (m for m in self.survey.members if id(m.value) not in self._excluded)
        members = _layout.merge_views(included, self._trained)
        live = [member for member in members if member.is_live]
        try:
            listed = self.replica.by_name.values()
            self.entries = pair(live, listed, self.entries, self._trained, self._followed)
        except stepwell.InvalidArgument:
            self.survey.expire()  # So that the next call raises too, and writes nowhere.
            raise
        self.members, self._live = members, live
        self.stepped_count = sum(entry.is_param for entry in self.entries.values())
        self._checksums = Checksums([member.value for member in live])
        self._forms = [(self._key(member), self._form(member)) for member in live]
        self._synced = [synced.get(form) for form in self._forms]
        self._positions = {
            self.entries[m].index: at for at, m in enumerate(live) if m in self.entries
        }
        writable = (m for m in self.entries if _layout.is_writable(m.value))
        self._targets = {self.entries[member].index: self._target(member) for member in writable}
        self._last_written = set(), [], []
        self._may_need_amending = self._newly_paired = True
        self._keep(self._kept)

    def _form(self, member: Member) -> Any:
        """What must stay the same, besides its checksum, for a member to count as unchanged."""
        names = () if member in self.entries else tuple(member.names)
        return member.value.dtype, member.value.shape, names

    def _target(self, member: Member) -> Target:
        return Target(member.value)

    def _keep(self, keys: set[_Key]) -> None:
        self._kept = keys
        self.replica.aim({at: target for at, target in self._targets.items() if at not in keys})

    def _add_amendments(self, changes: Changes) -> None:
        """Adds what renames or removes things, so that the model has the module's names."""
        amendments = (_layout.amendment(member, entry) for member, entry in self.entries.items())
        changes.amendments = [amendment for amendment in amendments if amendment]
        ceded = {m.name for m in self.survey.members if id(m.value) in self._excluded}
        gone = [
            name
            for name, spec in self.replica.attachments.items()
            if not spec.removed and (name in self._followed or name in ceded)
        ]
        for entry in self.replica.by_name.values():
            if entry.index in self._followed and entry.index not in self._positions:
                changes.amendments.append(Amendment(index=entry.index, remove=True))
                gone.append(entry.spec.name)
        present = {member.name for member in self.members}
        removals = [Outgoing(Attachment(name=n, removed=True)) for n in gone if n not in present]
        changes.attachments += removals
        self._may_need_amending = bool(changes.amendments or removals)

    def _take_written(self) -> list[int]:
        """The positions of the live members that updates have written to since the last call."""
        written = self.replica.written
        if written != self._last_written[0]:  # Most steps write to the same ones.
            positions = [self._positions[index] for index in written if index in self._positions]
            members = map(self._live.__getitem__, positions)
            params = [member.value for member in members if member.is_parameter]
            self._last_written = set(written), positions, params
        written.clear()
        _, positions, params = self._last_written
        # As an optimizer's step does, so that autograd refuses a graph of the old weights.
        torch.autograd.graph.increment_version(params)
        return positions

    def _note_loaded(self, positions: list[int]) -> None:
        if len(positions) == len(self._live):
            self._synced = list(self._checksums.read())
        elif positions:
            for at, checksum in zip(positions, self._checksums.read(positions), strict=True):
                self._synced[at] = checksum

    def _note_followed(self) -> None:
        before = len(self._followed)
        synced = (
            m for m, checksum in zip(self._live, self._synced, strict=True) if checksum is not None
        )
        self._followed |= {self._key(member) for member in (*synced, *self.survey.derived)}
        if len(self._followed) > before:  # A buffer that is held inexactly becomes an attachment.
            self._pair()
        self._newly_paired = None in self._synced

    def _load_attachments(self, model: View) -> list[int]:
        """Loads the model's attachments. Returns the live members that need new checksums."""
        stored = {n: spec for n, spec in self.replica.attachments.items() if n not in self._kept}
        unpaired = (m for m in self._live if self.is_trained(m) and m not in self.entries)
        # Otherwise the script has yet to change the module as it did before, as by pruning it.
        is_stored = all(m.name in stored and not stored[m.name].removed for m in unpaired)
        if is_stored and not any(map(_has_other_names, self.entries.items())):
            self.attached.match_buffers(self.survey, stored)
            self.refresh()
        present = {name for name, spec in stored.items() if not spec.removed}
        members = [m for m in self.members if m.name in present and m not in self.entries]
        members = [m for m in members if not (self.keeps_extra_state and m.is_extra_state)]
        replaced = self.attached.load(model, self.survey, members, stored)
        self.replica.attachments_changed = False
        if replaced:
            self.refresh()
        return [
            at
            for at, member in enumerate(self._live)
            if member.name in replaced
            or (self._synced[at] is None and member.name in present and member not in self.entries)
        ]


def _has_other_names(paired: tuple[Member, Entry]) -> bool:
    member, entry = paired
    return set(member.names) != {entry.spec.name, *entry.spec.aliases}
