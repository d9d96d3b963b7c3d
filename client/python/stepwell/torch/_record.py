"""What a worker commits of its own with each push: named sections of state.

A section is stored as the worker's attachments: one with its text, and one for each tensor. One
that is only bytes has no text. Only those that have changed are sent.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import stepwell
from stepwell._arrays import Array
from stepwell._attachments import Outgoing
from stepwell.torch import _attach, _checksums, _codec
from stepwell.torch._host import as_bytes, byte_tensor, copy_to_host, fetch
from stepwell.v1.tensor_pb2 import Attachment

#: The cursor of a worker whose attachments are a record.
CURSOR = b"stepwell.torch 2"

_SEPARATOR = "#"  # Between a section's name and the number of a tensor.


@dataclass(slots=True)
class Draft:
    """The changes that one push makes to a record."""

    attachments: list[Outgoing] = field(default_factory=list)
    sections: set[str] = field(default_factory=set)  # All the sections that the record will have.
    changed: set[str] = field(default_factory=set)  # Those of `sections` that change.
    marks: dict[Any, Any] = field(default_factory=dict)  # As in `Record`.


class Record:
    """Knows which sections the server holds for this worker, and works out their changes."""

    def __init__(self, model: stepwell.Model) -> None:
        self._worker = model.worker
        self._held = {spec.name: spec for spec in model._seat.attachments}
        self._sections = {_section_of(name) for name in self._held}
        # For an attachment or a plain section, a value that changes whenever its contents do. A
        # plain section's key is a tuple of its name.
        self._marks: dict[Any, Any] = {}

    def sections(self) -> set[str]:
        return self._sections

    def read(self, model: stepwell.Model, section: str) -> Any:
        """The section's state as it was committed."""
        values: dict[str, torch.Tensor] = {}

        def take(spec: Attachment, contents: Array) -> None:
            values[spec.name] = _attach.value_of(spec, contents)

        specs = [spec for name, spec in self._held.items() if _section_of(name) == section]
        model._fetch(specs, take, model._connection.start_wait())
        if section not in values:
            return as_bytes(values.popitem()[1]).tobytes()
        text = as_bytes(values.pop(section)).tobytes()
        return _codec.decode(text, [values[name] for name in sorted(values, key=_number_of)])

    def draft(self, sections: Mapping[str, Any]) -> Draft:
        """Begins the changes of a push, with these sections. It shares their tensors' memory."""
        draft = Draft(sections=set(sections))
        if sections:
            self._add(draft, sections)
        return draft

    def complete(self, draft: Draft, plain: Mapping[str, Any]) -> list[Outgoing]:
        """Adds the `plain` sections, and removes any section that the draft lacks.

        A plain section has no tensors, and must never be changed afterwards. Returns the
        attachments to push. Unless `commit` follows, the next draft repeats them.
        """
        draft.sections |= plain.keys()
        for section, state in plain.items():
            if self._marks.get((section,)) == state:
                continue
            draft.marks[(section,)] = state
            if isinstance(state, bytes):  # As a generator's state is, which changes at every step.
                name = f"{section}{_SEPARATOR}0"
                draft.attachments.append(_attach.of_bytes(name, state, self._worker))
            else:
                self._add(draft, {section: state})
        if gone := self._sections - draft.sections:
            draft.attachments += self._removals(n for n in self._held if _section_of(n) in gone)
        if draft.attachments:
            draft.attachments = _attach.inline_small(draft.attachments, self._held.values())
        for each in draft.attachments:
            name, section = each.spec.name, _section_of(each.spec.name)
            self._marks.pop(name, None)
            self._marks.pop((section,), None)
            self._held[name] = Attachment(name=name)
            self._sections.add(section)
        return draft.attachments

    def commit(self, draft: Draft) -> None:
        self._marks |= draft.marks
        for each in draft.attachments:
            if each.spec.removed:
                del self._held[each.spec.name]
                self._sections.discard(each.spec.name)
            else:
                self._held[each.spec.name] = each.spec

    def _add(self, draft: Draft, sections: Mapping[str, Any]) -> None:
        texts: dict[str, bytes] = {}
        tensors: dict[str, torch.Tensor] = {}
        for section, state in sections.items():
            texts[section], parts = encode_section(section, state)
            tensors |= {f"{section}{_SEPARATOR}{at}": part for at, part in enumerate(parts)}
        checksums = fetch([_checksums.start(tensor) for tensor in tensors.values()])
        marks: dict[str, Any] = texts | {
            name: (checksum, tensor.dtype, tensor.shape, tensor.stride())
            for (name, tensor), checksum in zip(tensors.items(), checksums, strict=True)
        }
        changed = [name for name, mark in marks.items() if self._marks.get(name) != mark]
        draft.marks |= {name: marks[name] for name in changed}

        values = copy_to_host(
            {n: tensors[n] if n in tensors else byte_tensor(texts[n]) for n in changed}
        )
        described = (
            _attach.describe(n, v, worker=self._worker, hidden=True) for n, v in values.items()
        )
        added = [each for each in described if not _same(each.spec, self._held.get(each.spec.name))]
        if rewritten := texts.keys() & values.keys():  # Only then can a tensor have gone.
            added += self._removals(
                n for n in self._held if n not in marks and _section_of(n) in rewritten
            )
        draft.attachments += added
        draft.changed |= {_section_of(each.spec.name) for each in added}

    def _removals(self, names: Iterable[str]) -> list[Outgoing]:
        return [
            Outgoing(Attachment(name=name, worker=self._worker, removed=True)) for name in names
        ]


def encode_section(section: str, state: Any) -> tuple[bytes, list[torch.Tensor]]:
    """As `_codec.encode`, with an error that names the section."""
    try:
        return _codec.encode(state)
    except TypeError as error:
        raise stepwell.InvalidArgument(
            f"cannot commit {section!r}, as {error}; have it hold only {_codec.SUPPORTED}"
        ) from None


def _same(spec: Attachment, held: Attachment | None) -> bool:
    return held is not None and all(
        getattr(spec, name) == getattr(held, name) for name in ("digest", "dtype", "shape")
    )


def _section_of(name: str) -> str:
    section, separator, number = name.rpartition(_SEPARATOR)
    return section if separator and number.isdigit() else name


def _number_of(name: str) -> int:
    return int(name.rpartition(_SEPARATOR)[2])
