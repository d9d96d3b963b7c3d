"""A DiLoCo site's record, whose large sections may stay on the site's own disk.

They are then written to a file before each push, which commits the file's digest. So the server
still decides which state is current. The file before is kept until the push is known to count.
"""

import copy
from collections.abc import Mapping
from typing import Any

import stepwell
from stepwell._attachments import Outgoing
from stepwell.torch import _codec, _saved
from stepwell.torch._record import Draft, Record, encode_section
from stepwell.torch._state_folder import StateFolder, StateRoot

#: The prefix of the names of a site's own sections. Each of those can be read only once.
SITE = "site/"

_FILE = "file"  # The section that has the digest.
#: The section that has the groups' options, where they are not as the script first asked. The rest
#: of the loop's section then seldom changes, and so is seldom sent.
_STEERED = "steered"
# The largest tracked object that goes to the server, where it survives the loss of the disk.
_MOST_BYTES_TO_SEND = 4096


class SiteRecord(Record):
    """Reads either kind of record from an earlier run. With `on_disk`, it writes a file."""

    def __init__(self, model: stepwell.Model, root: StateRoot, on_disk: bool) -> None:
        super().__init__(model)
        self._on_disk = on_disk
        self._current: bytes | None = None  # The digest that is known to be committed.
        self._loaded: dict[str, Any] = {}  # The sections of an earlier run's file.
        self._drafted: dict[str, Any] = {}  # The sections for the next file.
        self.lost: str | None = None  #: Why an earlier run's file could not be read.
        has_file = _FILE in super().sections()
        self._folder = StateFolder(root, model._seat.session) if on_disk or has_file else None
        if self._folder is None or not has_file:
            return
        self._current = digest = super().read(model, _FILE)
        try:
            self._loaded = _codec.unpack(self._folder.read(digest))
        except OSError as error:
            self.lost = str(error)
        self._marks |= _fingerprints(self._loaded)

    def sections(self) -> set[str]:
        return super().sections() - {_FILE, _STEERED} | self._loaded.keys()

    def read(self, model: stepwell.Model, section: str) -> Any:
        if section == _saved.LOOP and _STEERED in super().sections():
            loop = super().read(model, section)
            pairs = zip(loop["asked"], super().read(model, _STEERED), strict=False)
            return loop | {"options": [asked | steered for asked, steered in pairs]}
        if section not in self._loaded:
            return super().read(model, section)
        if section.startswith(SITE):  # They are several times the size of the model.
            return self._loaded.pop(section)
        return copy.deepcopy(self._loaded[section])

    def draft(self, sections: Mapping[str, Any]) -> Draft:
        if not self._on_disk:
            return super().draft(sections)
        self._drafted = {name: each for name, each in sections.items() if _stays(name, each)}
        draft = super().draft({n: each for n, each in sections.items() if n not in self._drafted})
        marks = _fingerprints(self._drafted)
        draft.marks |= marks
        draft.changed |= {key[1] for key, mark in marks.items() if self._marks.get(key) != mark}
        return draft

    def complete(self, draft: Draft, plain: Mapping[str, Any]) -> list[Outgoing]:
        if self._folder is None or not self._on_disk:
            return super().complete(draft, plain)
        filed, self._drafted = {**self._drafted, **plain}, {}
        loop = dict(filed.pop(_saved.LOOP))
        steered = [
            {name: value for name, value in now.items() if (name, value) not in asked.items()}
            for now, asked in zip(loop.pop("options"), loop["asked"], strict=False)
        ]
        digest = self._folder.write(_codec.packed_parts(filed))
        return super().complete(draft, {_saved.LOOP: loop, _STEERED: steered, _FILE: digest})

    def commit(self, draft: Draft) -> None:
        super().commit(draft)
        self._current, self._loaded = self._marks.get((_FILE,)), {}
        if self._folder is not None:
            self._folder.keep_only(self._current)

    def discard(self, draft: Draft) -> None:
        """Removes the file of a push that certainly has not counted."""
        digest = draft.marks.get((_FILE,))
        if self._folder is not None and digest and digest != self._current:
            self._folder.remove(digest)


def _stays(section: str, state: Any) -> bool:
    if section.startswith(SITE):
        return True
    text, tensors = encode_section(section, state)
    return len(text) + sum(tensor.nbytes for tensor in tensors) > _MOST_BYTES_TO_SEND


def _fingerprints(sections: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    """Marks for the tracked objects, since a draft says which of those have changed."""
    objects = (name for name in sections if name.startswith(_saved.OBJECT))
    return {(_FILE, name): _codec.fingerprint(sections[name]) for name in objects}
