"""Making the versions of a published model."""

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell._arguments import text, whole_number
from stepwell._arrays import Array
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._deltas import SPAN_BYTES, UNSIGNED, encode_delta
from stepwell._errors import InvalidArgument
from stepwell._frames import FRAME_BYTES, with_data
from stepwell._link import Link
from stepwell._published_types import BITS_CODES, width_of
from stepwell._random_ids import random_id
from stepwell.v1 import service_pb2, tensor_pb2


@dataclass(frozen=True, slots=True)
class Offered:
    """A tensor to publish."""

    name: str
    shape: tuple[int, ...]
    file_dtype: str  # A key of `TYPE_NAMES`.
    #: Returns its elements, in row-major order and little-endian, as a flat contiguous array of any
    #: type. That array is only read, and only until the next tensor's `bits` is called.
    bits: Callable[[], Array]
    aliases: Sequence[str] = ()  # Further names, if it is tied.


@dataclass(frozen=True, slots=True)
class _Copy:
    """The publisher's copy of a tensor, as it was last published."""

    spec: tensor_pb2.Tensor
    elements: Array  # Flat and unsigned.


_Deltas = dict[tuple[int, int], bytes]  # By the position of a tensor, and the start of a span.


def checked_part(part: object) -> tuple[int, int]:
    """The user's `part`, as an index and a count. None is the only part."""
    if part is None:
        return 0, 1
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise InvalidArgument(f"part must be a pair, (index, count), not {part!r}")
    index = whole_number("a part's index", part[0], range(2**32))
    count = whole_number("the count of parts", part[1], range(1, 2**32))
    if index >= count:
        raise InvalidArgument(f"a part's index must be below the count of parts, not {part!r}")
    return index, count


class Publication:
    """Publishes one part of a model, again and again. Thread-safe.

    It keeps one copy on the host of what it last published, to make deltas from.
    """

    def __init__(self, connection: Connection, name: str, part: object = None) -> None:
        """`part` is (index, count), or None for the whole model."""
        self._connection = connection
        self._name = text("the model's name", name)
        self._part, self._parts = checked_part(part)
        self._link = Link(connection.address)
        # A call takes the copy out and puts it back on success, so that a failure drops it.
        self._kept: collections.deque[list[_Copy]] = collections.deque(maxlen=1)

    def publish(
        self, tensors: Iterable[Offered], version: int | None = None, layout: int = 0
    ) -> int:
        """Makes `tensors` this part of the next version, or of `version`, and returns its number.

        Each tensor's `bits` is called exactly once, in order, on this thread, before anything is
        sent. The call then waits until every part has come and the version is durable. It rides out
        restarts and failovers, and counts once. After `Timeout` or Ctrl-C the version may or may
        not have been made. After any failure the next call sends everything whole. The server
        makes no version unless every part has the same `layout`.
        """
        wait = self._connection.start_wait()
        request = service_pb2.PublishRequest(
            model=self._name,
            request_id=random_id(),
            part=self._part,
            parts=self._parts,
            version=0 if version is None else whole_number("version", version, range(1, 2**63)),
            layout=layout,
        )
        offered = list(tensors)
        specs = list(map(_describe, offered))
        request.tensors.extend(specs)
        copies, deltas = self._copy(offered, specs)
        first = request.SerializeToString()
        while True:
            try:
                made = self._send(first, copies, deltas, wait)
                break
            except InvalidArgument as error:
                # A delta failed its checksum, in this part or in another.
                if error.reason != "wrong_base":
                    raise
                deltas = {}
        self._kept.append(copies)
        return made

    def _copy(
        self, offered: Sequence[Offered], specs: Sequence[tensor_pb2.Tensor]
    ) -> tuple[list[_Copy], _Deltas]:
        """Updates the kept copy to `offered`. Returns it, and the deltas from its old values."""
        bases = self._take_bases(specs)
        copies: list[_Copy] = []
        deltas: _Deltas = {}
        for index, (tensor, spec) in enumerate(zip(offered, specs, strict=True)):
            elements, base = _elements_of(tensor), bases.pop(spec.name, None)
            copies.append(_Copy(spec, elements.copy() if base is None else base))
            for span in () if base is None else _spans(elements):
                before, after = copies[-1].elements[span], elements[span]
                most_changes = self._link.changes_per_byte * after.nbytes
                if delta := encode_delta(before, after, most_changes):
                    deltas[index, span.start] = delta
                before[...] = after
            # Frees the caller's array before the next tensor's is made.
            elements = after = copies[-1].elements
        return copies, deltas

    def _take_bases(self, specs: Sequence[tensor_pb2.Tensor]) -> dict[str, Array]:
        """Takes the kept elements of each tensor that still has its shape and type."""
        try:
            last = self._kept.pop()
        except IndexError:
            return {}
        forms = {spec.name: (spec.shape, spec.file_dtype) for spec in specs}
        return {
            copy.spec.name: copy.elements
            for copy in last
            if forms.get(copy.spec.name) == (copy.spec.shape, copy.spec.file_dtype)
        }

    def _send(self, first: bytes, copies: Sequence[_Copy], deltas: _Deltas, wait: Wait) -> int:
        def messages() -> Iterator[bytes]:
            yield first
            frames = _frames(copies, deltas)
            yield next(frames)
            size, start = 0, time.monotonic()
            for frame in frames:
                size += len(frame)
                yield frame
            if not deltas:
                self._link.note(size, time.monotonic() - start)

        def converse(call: Call) -> int:
            call.send(messages())
            call.end()
            while not (answer := service_pb2.PublishResponse.FromString(call.read(wait))).version:
                wait.reason = answer.waiting.reason or wait.reason
            return answer.version

        return self._connection.exchange("Publish", wait, converse)


def _describe(tensor: Offered) -> tensor_pb2.Tensor:
    try:
        return tensor_pb2.Tensor(
            name=tensor.name,
            shape=tensor.shape,
            dtype=BITS_CODES[width_of(tensor.file_dtype)],
            role=tensor_pb2.ROLE_PUBLISHED,
            file_dtype=tensor.file_dtype,
            aliases=tensor.aliases,
        )
    except UnicodeError:
        raise InvalidArgument(f"the name of tensor {tensor.name!r} is not valid Unicode") from None


def _elements_of(tensor: Offered) -> Array:
    bits, width = tensor.bits(), width_of(tensor.file_dtype)
    if bits.nbytes != math.prod(tensor.shape) * width:
        raise InvalidArgument(f"tensor {tensor.name!r} changed its size while it was published")
    return bits.view(UNSIGNED[width]) if bits.size else np.empty(0, UNSIGNED[width])


def _spans(elements: Array) -> Iterator[slice]:
    """Divides `elements` into spans. An empty tensor has one empty span."""
    count = SPAN_BYTES // elements.itemsize
    return (slice(start, start + count) for start in range(0, max(len(elements), 1), count))


def _frames(copies: Sequence[_Copy], deltas: _Deltas) -> Iterator[bytes]:
    """Yields at least one frame. Each span goes as its delta if it has one, and otherwise whole."""
    message, size = service_pb2.PublishRequest(), 0
    parts: list[bytes | Array] = []
    for index, copy in enumerate(copies):
        for span in _spans(copy.elements):
            elements, delta = copy.elements[span], deltas.get((index, span.start), b"")
            more = len(delta) or elements.nbytes
            if size + more > FRAME_BYTES:
                yield with_data(message.SerializeToString(), parts, size)
                message, parts, size = service_pb2.PublishRequest(), [], 0
            message.slices.add(
                index=index,
                offset=span.start,
                count=len(elements),
                dtype=copy.spec.dtype,
                encoded_bytes=len(delta),
            )
            parts.append(delta or elements)
            size += more
    yield with_data(message.SerializeToString(), parts, size)
