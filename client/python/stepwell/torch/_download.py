"""A version that has come for a subscriber, and waits to be written into its module."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import stepwell
from stepwell._arrays import Array
from stepwell._deltas import SPAN_BYTES, UNSIGNED
from stepwell._receiver import Entry, Fetched
from stepwell.torch import _attach, _codec
from stepwell.torch._elements import Elements
from stepwell.torch._host import from_bytes
from stepwell.torch._matching import Key, match
from stepwell.torch._spool import Spool, Ticket
from stepwell.torch._survey import Member
from stepwell.torch._weights import Marks, Weights
from stepwell.v1 import service_pb2, tensor_pb2


class _Writer:
    """Writes spooled values into the module.

    The stores refer to this and not to their `Download`, so that there is no reference cycle.
    """

    def __init__(self) -> None:
        self.spool = Spool()
        self.targets: dict[Key, list[Elements]] = {}

    def write(self, key: Key, start: int, bits: Ticket) -> None:
        for target in self.targets[key]:
            target.write(start, self.spool.get(bits))

    def patch(self, key: Key, start: int, count: int, positions: Ticket, bits: Ticket) -> None:
        for target in self.targets[key]:
            target.write_at(start, count, self.spool.get(positions), self.spool.get(bits))


class Download(Fetched):
    """It holds new values and never differences, so writing any of them twice does no harm.

    Several threads may add to it at once.
    """

    def __init__(
        self,
        header: service_pb2.Update.Header,
        entries: list[Entry],
        attachments: Mapping[str, tensor_pb2.Attachment],
        model: str,
        weights: Weights,
        wire: torch.dtype,
    ) -> None:
        """Raises `InvalidArgument` if the model does not match `weights`."""
        super().__init__(header, entries)
        self.attachments = attachments
        #: The marks that members must still have if this download replaces only part of them.
        self.bases: Marks = {}
        #: The new values of the members that are not live.
        self.derived: dict[Member, Any] = {}
        self._model, self._wire = model, wire
        self._writer = _Writer()
        self._runs: list[tuple[Key, int]] = []  # How many elements each plain run has.
        self._aim(weights)

        # For the members that are not live, whole values on the host.
        self._gathered = {
            key: np.empty(math.prod(value.shape), UNSIGNED[value.dtype.itemsize])
            for key, value in self.values.items()
            if not all(member.is_live for member in value.members)
        }
        # A module may tie tensors that the model does not. Sums of their runs show if they differ.
        keys: dict[Member, list[Key]] = collections.defaultdict(list)
        for key, value in self.values.items():
            for member in value.members:
                keys[member].append(key)
        self._ties = [each for each in keys.values() if len(each) > 1]
        self._sums: dict[Key, list[int]] = {key: [] for tie in self._ties for key in tie}

    def follow(self) -> None:
        """Catches up with the module's tensors, if they have come, gone or moved."""
        if not self.weights.survey.is_current():
            self._aim(Weights(self.weights.survey.module))

    def held_bits(self, key: Key, start: int, count: int) -> Array | None:
        """A copy of some of the module's elements. None if it does not keep them."""
        if key in self._gathered:
            return None
        return self._writer.targets[key][0].read(start, count).copy()

    def add(self, key: Key, start: int, bits: Array, changed: Array | None = None) -> None:
        """Takes a run of new elements. `changed` says which of them differ from `held_bits`."""
        writer = self._writer
        if key in self._sums:
            self._sums[key].append(int(bits.sum(dtype=np.uint64)))
        if changed is not None and len(changed) * (4 + bits.itemsize) < bits.nbytes:
            if len(changed):
                tickets = map(writer.spool.put, (changed.astype(np.int32), bits.take(changed)))
                self.stores.append(functools.partial(writer.patch, key, start, len(bits), *tickets))
            return
        self._runs.append((key, len(bits)))
        if key in self._gathered:
            self._gathered[key][start : start + len(bits)] = bits
        if writer.targets[key] and len(bits):
            self.stores.append(functools.partial(writer.write, key, start, writer.spool.put(bits)))

    def add_attachment(self, spec: tensor_pb2.Attachment, contents: Array) -> None:
        """Takes an attachment's contents, unless they belong to another step."""
        if spec.digest == self.attachments[spec.name].digest:
            _attach.value_of(spec, contents)  # Raises if they fail their digest.
            bits = contents.view(UNSIGNED[self.values[spec.name].dtype.itemsize])
            count = SPAN_BYTES // bits.itemsize
            for start in range(0, len(bits), count):
                self.add(spec.name, start, bits[start : start + count])

    def partial_keys(self) -> set[Key]:
        """The keys of the values that this download does not have whole."""
        counts: collections.Counter[Key] = collections.Counter()
        for key, count in self._runs:
            counts[key] += count
        return {key for key, value in self.values.items() if counts[key] < math.prod(value.shape)}

    def wanting(self) -> set[Key]:
        """The keys of the values that must be fetched whole, since the module has been edited.

        It takes checksums of the module to find out.
        """
        partial = {key: self.values[key].members for key in self.partial_keys()}
        marks = self.weights.marks({member for members in partial.values() for member in members})
        intact = {name for name, mark in marks.items() if mark == self.bases.get(name)}
        return {key for key in partial if any(m.name not in intact for m in partial[key])}

    def never_bases(self) -> set[Key]:
        """The keys of the values that the module does not keep as sent, so no delta can apply."""
        rounded = (k for k, v in self.values.items() if any(map(v.is_rounded_in, v.members)))
        return {*rounded, *self._gathered}

    def finish(self) -> None:
        """Once nothing is `wanting`, checks and decodes all that might fail to be written."""
        for tie in self._ties:
            if len({sum(self._sums[key]) % 2**64 for key in tie}) > 1:
                names = [self.values[key].names[0] for key in tie]
                raise stepwell.InvalidArgument(
                    f'the module ties {names}, which differ in model "{self._model}"'
                )
        for key, bits in self._gathered.items():
            value, contents = self.values[key], bits.view(np.uint8)
            for member in (member for member in value.members if not member.is_live):
                is_packed = not _codec.is_plain_tensor(member.value)
                if isinstance(key, str):
                    is_packed = self.attachments[key].encoded
                self.derived[member] = (
                    _codec.unpack(contents)
                    if is_packed
                    else from_bytes(contents, value.dtype, value.shape)
                )

    def _aim(self, weights: Weights) -> None:
        attachments = self.attachments.values()
        self.values = match(self._model, weights.members, self.entries, attachments, self._wire)
        self._writer.targets = {
            key: [Elements(value.tensor_of(m), value.dtype) for m in value.members if m.is_live]
            for key, value in self.values.items()
        }
        self.weights = weights
