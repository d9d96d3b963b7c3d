"""Frames, as tensor.proto describes them, made and read without protobuf touching their data.

A job sends the same tensors in every step, so whatever depends only on their sizes is worked out
once, as a `Plan`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._arrays import BF16, CODES, Q8, SPARSE, Array, DType, assign, cast
from stepwell._errors import Error
from stepwell._quantize import elements_in_whole_blocks, quantize, quantized_bytes
from stepwell._top_k import CHUNK
from stepwell.v1 import service_pb2, tensor_pb2

FRAME_BYTES = 1 << 20
# Each message is costly in Python, so a push of this size or more goes in frames of twice
# FRAME_BYTES.
_LARGE_PUSH_BYTES = 32 << 20

_SLICES_FIELD = 14
_DATA_FIELD = 15
_DATA_TAG = bytes([_DATA_FIELD << 3 | 2])


@functools.lru_cache(maxsize=4096)
def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _read_varint(frame: bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and the position after it."""
    number = shift = 0
    while frame[at] >= 0x80:
        number |= (frame[at] & 0x7F) << shift
        shift += 7
        at += 1
    return number | frame[at] << shift, at + 1


def _skip_fields(frame: bytes, at: int, until: int) -> int:
    """The position of the first field from `at` on whose number is at least `until`."""
    while at < len(frame):
        tag, after = _read_varint(frame, at)
        if tag >> 3 >= until:
            break
        if tag & 7 in (0, 2):
            value, after = _read_varint(frame, after)
            at = after + (value if tag & 7 == 2 else 0)
        else:
            at = after + (8 if tag & 7 == 1 else 4)
    return at


def find_slices(frame: bytes) -> int:
    """Where a frame's slices begin. Before them is its header, and after them its data."""
    return _skip_fields(frame, 0, _SLICES_FIELD)


def parse_slices(frame: bytes, at: int) -> tuple[Sequence[tensor_pb2.Slice], int]:
    """The slices that begin at `at`, and where the bytes of their data begin."""
    end = _skip_fields(frame, at, _DATA_FIELD)
    slices = service_pb2.Update.FromString(frame[at:end]).slices
    size, start = _read_varint(frame, end + 1) if end < len(frame) else (0, end)
    if start + size != len(frame):
        raise Error("the server sent a frame whose data is not at its end")
    return slices, start


def with_data(fields: bytes, parts: Sequence[Any], size: int) -> bytes:
    """A message of serialized `fields`, whose data is `parts`, of `size` bytes in all."""
    return b"".join([fields, _DATA_TAG, varint(size), *parts])


def _elements_in(room: int, dtype: DType) -> int:
    return elements_in_whole_blocks(room) if dtype is Q8 else room // dtype.itemsize


@dataclass(frozen=True, slots=True)
class Piece:
    """Elements `start` to `stop` of the array at `position` in a list, sent as `dtype`."""

    position: int
    start: int
    stop: int
    dtype: DType
    as_is: bool  # The piece is the whole array, and its memory can be sent with no conversion.

    def of(self, arrays: Sequence[Array]) -> Array:
        values = self.source(arrays)
        return quantize(values) if self.dtype is Q8 else cast(values, self.dtype)

    def source(self, arrays: Sequence[Array]) -> Array:
        return arrays[self.position].reshape(-1)[self.start : self.stop]

    @property
    def size(self) -> int:
        count = self.stop - self.start
        return quantized_bytes(count) if self.dtype is Q8 else count * self.dtype.itemsize


class Frame:
    """One message's slices, and how to make its data from the arrays of a `Plan`."""

    def __init__(self, slices: bytes, pieces: list[Piece], size: int) -> None:
        self.slices = slices  # Serialized. Every kind of frame gives that field the same number.
        self.pieces = pieces
        self.size = size  # Of its data.

    def parts(self, arrays: Sequence[Array]) -> list[Any]:
        """The frame's data, as buffers to join."""
        return [arrays[p.position] if p.as_is else p.of(arrays).view("u1") for p in self.pieces]

    def fill(self, data: Array, arrays: Sequence[Array]) -> None:
        """Writes the frame's data at the start of the bytes `data`."""
        for where, piece, count in self._runs:
            target = data[where].view(piece.dtype)
            if piece.as_is:
                whole = arrays[piece.position : piece.position + count]
                np.concatenate(whole, axis=None, out=target)
            else:
                assign(target, piece.of(arrays) if piece.dtype is Q8 else piece.source(arrays))

    @functools.cached_property
    def _runs(self) -> list[tuple[slice, Piece, int]]:
        """Groups the pieces so that consecutive whole arrays take one copy.

        Each run has the place of its bytes, its first piece, and its number of pieces.
        """
        runs: list[tuple[slice, Piece, int]] = []
        end = 0
        for piece in self.pieces:
            start, end = end, end + piece.size
            if runs and piece.as_is:
                where, first, count = runs[-1]
                follows = piece.position == first.position + count
                if first.as_is and first.dtype == piece.dtype and follows:
                    runs[-1] = slice(where.start, end), first, count + 1
                    continue
            runs.append((slice(start, end), piece, 1))
        return runs


class Plan:
    """How to cut arrays of given sizes and types into frames."""

    def __init__(
        self,
        indices: Sequence[int],
        arrays: Sequence[Array],
        dtypes: Sequence[DType],
        parts: Sequence[range] | None = None,
        sets: int = 0,
    ) -> None:
        """`indices` gives each array's position in the model's list, and `dtypes` its wire type.

        `parts` are the elements to send, if not all. The last `sets` arrays are values to set.
        """
        parts = [range(array.size) for array in arrays] if parts is None else parts
        self._tensors = [
            (index, part, dtype, array.dtype == dtype != BF16 and len(part) == array.size)
            for index, array, dtype, part in zip(indices, arrays, dtypes, parts, strict=True)
        ]
        self.size = sum(map(len, parts)) * 4  # In bytes, roughly.
        self._first_set = len(arrays) - sets
        self._cuts: dict[int, list[Frame]] = {}

    def cut(self, frame_bytes: int) -> list[Frame]:
        """The frames, with at most `frame_bytes` of data each. There is at least one."""
        if frame_bytes not in self._cuts:
            self._cuts[frame_bytes] = list(self._cut(frame_bytes))
        return self._cuts[frame_bytes]

    def frames(self, arrays: Sequence[Array], first: bytes, last: bytes) -> Iterator[bytes]:
        """Yields the messages, with the serialized fields `first` and `last` added at each end."""
        frames = self.cut(2 * FRAME_BYTES if self.size >= _LARGE_PUSH_BYTES else FRAME_BYTES)
        for frame in frames:
            ending = last if frame is frames[-1] else b""
            yield with_data(first + ending + frame.slices, frame.parts(arrays), frame.size)
            first = b""

    def _cut(self, frame_bytes: int) -> Iterator[Frame]:
        message = service_pb2.StepRequest()
        pieces: list[Piece] = []
        size = 0
        for position, (index, part, dtype, lends) in enumerate(self._tensors):
            code = tensor_pb2.DTYPE_Q8 if dtype is Q8 else CODES[dtype]
            start = part.start
            while True:
                if _elements_in(frame_bytes - size, dtype) == 0:
                    yield Frame(message.SerializeToString(), pieces, size)
                    message, pieces, size = service_pb2.StepRequest(), [], 0
                count = min(part.stop - start, _elements_in(frame_bytes - size, dtype))
                sets = position >= self._first_set
                message.slices.add(index=index, offset=start, count=count, dtype=code, sets=sets)
                if count > 0:
                    as_is = lends and count == len(part)
                    pieces.append(Piece(position, start, start + count, dtype, as_is))
                size += quantized_bytes(count) if dtype is Q8 else count * dtype.itemsize
                start += count
                if start == part.stop:
                    break
        yield Frame(message.SerializeToString(), pieces, size)


@dataclass(frozen=True, slots=True)
class SparsePart:
    """Some whole chunks of the sparse gradient whose bytes are at `position` in a list."""

    position: int
    index: int  # Of the tensor.
    elements: range
    bounds: Sequence[int]  # As in `SparseGradient`.

    @property
    def size(self) -> int:
        first, end = (-(-at // CHUNK) for at in (self.elements.start, self.elements.stop))
        return self.bounds[end] - self.bounds[first]


class SparsePlan(Plan):
    """The frames of `dense`, and then sparse chunks, whose sizes differ from push to push."""

    def __init__(self, parts: Sequence[SparsePart], dense: Plan) -> None:
        super().__init__([], [], [])
        self._parts = parts
        self._dense = dense
        self.size = dense.size + sum(part.size for part in parts)

    def _cut(self, frame_bytes: int) -> Iterator[Frame]:
        *full, last = self._dense.cut(frame_bytes)
        yield from full
        message = service_pb2.StepRequest.FromString(last.slices)
        pieces, size = list(last.pieces), last.size
        for part in self._parts:
            elements = part.elements
            if not elements:  # Every shard hears of every tensor.
                message.slices.add(index=part.index, offset=elements.start, dtype=CODES[BF16])
            for offset in elements[::CHUNK]:
                start, stop = part.bounds[offset // CHUNK : offset // CHUNK + 2]
                if size and size + stop - start > frame_bytes:
                    yield Frame(message.SerializeToString(), pieces, size)
                    message, pieces, size = service_pb2.StepRequest(), [], 0
                message.slices.add(
                    index=part.index,
                    offset=offset,
                    count=min(elements.stop - offset, CHUNK),
                    dtype=tensor_pb2.DTYPE_SPARSE,
                    encoded_bytes=stop - start,
                )
                pieces.append(Piece(part.position, start, stop, SPARSE, as_is=False))
                size += stop - start
        yield Frame(message.SerializeToString(), pieces, size)
