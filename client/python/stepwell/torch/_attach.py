"""Turns values into attachments, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

import stepwell
from stepwell._arrays import Array
from stepwell._attachments import Outgoing
from stepwell.torch import _codec
from stepwell.torch._host import TYPE_CODES, TYPES, as_bytes, from_bytes
from stepwell.v1.tensor_pb2 import Attachment

_MOST_INLINE = 64 << 10  # The most bytes of one attachment that travel inside a push.
# The most such bytes for a model or a worker, since every snapshot repeats them.
_MOST_INLINE_IN_ALL = 1 << 20


def describe(name: str, value: Any, **fields: Any) -> Outgoing:
    """Makes `value` an attachment with framed contents. A tensor is read again as it is sent."""
    spec = Attachment(name=name, **fields)
    if not _codec.is_plain_tensor(value):
        try:
            packed = _codec.pack(value)
        except TypeError as error:
            raise stepwell.InvalidArgument(
                f"cannot store {name!r} of the module's state_dict(), as {error}; "
                f"have it hold only {_codec.SUPPORTED}"
            ) from None
        value, spec.encoded = from_bytes(packed, torch.uint8, packed.shape), True
    spec.dtype, spec.size = TYPE_CODES[value.dtype], value.nbytes
    spec.shape.extend(value.shape)
    spec.digest = xxh3_128_digest(as_bytes(value).data)
    framed = spec.size > 0 and not spec.digest_only
    return Outgoing(spec, (lambda: as_bytes(value)) if framed else None)


def of_bytes(name: str, data: bytes, worker: str) -> Outgoing:
    """Makes `data` an attachment of that worker. It is far quicker than `describe`."""
    spec = Attachment(name=name, worker=worker, hidden=True, dtype="U8", shape=[len(data)])
    spec.size, spec.digest = len(data), xxh3_128_digest(data)
    return Outgoing(spec, lambda: np.frombuffer(data, np.uint8))


def value_of(spec: Attachment, contents: Array) -> Any:
    """Checks an attachment's contents against their digest, and decodes them."""
    if xxh3_128_digest(contents.data) != spec.digest:
        raise stepwell.StateLost(f"the stored value of {spec.name!r} does not match its checksum")
    if spec.encoded:
        return _codec.unpack(contents)
    try:
        return from_bytes(contents, TYPES[spec.dtype], spec.shape)
    except (KeyError, RuntimeError):
        raise stepwell.InvalidArgument(
            f"this PyTorch cannot hold the stored {spec.name!r}, of type {spec.dtype}; upgrade it"
        ) from None


def inline_small(changes: Iterable[Outgoing], held: Iterable[Attachment]) -> list[Outgoing]:
    """Puts small contents in the push itself, which saves a call and a sync.

    `held` are all the attachments that their owner has now.
    """
    changes = list(changes)
    replaced = {change.spec.name for change in changes}
    used = sum(spec.size for spec in held if spec.HasField("data") and spec.name not in replaced)
    for at, change in enumerate(changes):
        size = change.spec.size
        if change.contents and size <= _MOST_INLINE and used + size <= _MOST_INLINE_IN_ALL:
            change.spec.data = change.contents().tobytes()
            changes[at], used = Outgoing(change.spec), used + size
    return changes


def detached(change: Outgoing) -> Outgoing:
    """Copies an attachment's contents, for a push that is sent while training goes on."""
    return Outgoing(change.spec, change.contents().copy().view) if change.contents else change
