"""Deltas and their lists of changes, which tensor.proto specifies.

Elements are flat arrays of unsigned little-endian integers that are 1, 2, 4 or 8 bytes wide.
"""

import struct
import threading
from dataclasses import dataclass

import numpy as np
import xxhash
import zstandard

from stepwell._arrays import Array, DType
from stepwell._errors import Error

#: The most that one delta covers. A tensor's elements are taken in spans of this size.
SPAN_BYTES = 1 << 20

#: The unsigned type of each width in bytes.
UNSIGNED: dict[int, DType] = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
_SIGNED: dict[int, DType] = {width: np.dtype(f"<i{width}") for width in UNSIGNED}

_LONG = 15  # Four bits with this value say that the rest of a gap or a step comes later.
_CHECKSUM = struct.Struct("<Q")
_COUNT = struct.Struct("<I")


class _Contexts(threading.local):
    """Each thread's zstd contexts, which are costly to make and not thread-safe."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def encode_changes(positions: Array, steps: Array, width: int) -> bytes:
    """Encodes a list of changes. `positions` rise within a span; `steps` fit in `width` bytes."""
    if not len(positions):
        return _COUNT.pack(0)
    gaps = positions.astype(np.uint32)
    gaps[1:] -= gaps[:-1] + 1
    steps = steps.astype(UNSIGNED[width], copy=False)
    high = gaps >> 8
    codes = np.minimum(high, _LONG).astype(np.uint8) * 16 + np.minimum(steps, _LONG).astype("u1")
    long_gaps = (high[(high >= _LONG).nonzero()] - _LONG).astype("<u2")
    long_steps = (steps[(steps >= _LONG).nonzero()] - _LONG).view(np.uint8).reshape(-1, width)
    runs = [run for run in (gaps.astype(np.uint8), codes, long_gaps, *long_steps.T) if run.size]

    stream = _contexts.compressor.compressobj(size=sum(run.nbytes for run in runs))
    parts = [_COUNT.pack(len(positions))]
    for run in runs:
        end = (
            zstandard.COMPRESSOBJ_FLUSH_FINISH
            if run is runs[-1]
            else zstandard.COMPRESSOBJ_FLUSH_BLOCK
        )
        parts += stream.compress(run.tobytes()), stream.flush(end)
    return b"".join(parts)


def encode_delta(before: Array, after: Array, most_changes: float = SPAN_BYTES) -> bytes | None:
    """The delta between two contiguous states of one span.

    None if it would be no smaller than `after`, or if over `most_changes` elements differ.
    """
    differs = before != after
    if np.count_nonzero(differs) > most_changes:
        return None
    width = after.itemsize
    positions = differs.nonzero()[0]
    amounts = (after.take(positions) - before.take(positions)).view(_SIGNED[width])
    steps = ((amounts + amounts) ^ (amounts >> (8 * width - 1))).view(after.dtype) - 1
    delta = _CHECKSUM.pack(_checksum(after)) + encode_changes(positions, steps, width)
    return delta if len(delta) < after.nbytes else None


@dataclass(frozen=True, slots=True)
class Delta:
    """A delta that has been received."""

    positions: Array  # Rising, as intp.
    amounts: Array  # What to add at each, with wrapping. They have the elements' type.
    checksum: int  # Of the result.

    @staticmethod
    def parse(data: bytes | memoryview, width: int, count: int) -> "Delta":
        """Decodes a delta over `count` elements of `width` bytes, in memory bounded by their size.

        Raises `Error` if it is malformed, covers more than a span, or is no smaller than the
        elements that it covers.
        """
        if not len(data) < count * width <= SPAN_BYTES:
            raise _malformed("it must cover at most 1 MiB, and be smaller than what it covers")
        start = _CHECKSUM.size + _COUNT.size
        if len(data) < start:
            raise _malformed("it is cut short")
        (checksum,), (size,) = _CHECKSUM.unpack_from(data), _COUNT.unpack_from(data, _CHECKSUM.size)
        if size > count:
            raise _malformed("it has more changes than there are elements")
        if size == 0 and len(data) == start:
            return Delta(np.empty(0, np.intp), np.empty(0, UNSIGNED[width]), checksum)
        runs = _decompress(data[start:], range(max(2 * size, 1), size * (4 + width) + 1))
        positions, amounts = _decode(runs, size, width)
        if positions[-1] >= count:
            raise _malformed("a change is past the last element")
        return Delta(positions, amounts, checksum)

    def apply(self, elements: Array) -> bool:
        """Changes the contiguous `elements` in place, and says whether they pass the checksum.

        If they do not, it puts them back.
        """
        old = elements.take(self.positions)
        elements[self.positions] = old + self.amounts
        if _checksum(elements) == self.checksum:
            return True
        elements[self.positions] = old
        return False


def _checksum(elements: Array) -> int:
    return xxhash.xxh3_64_intdigest(elements.data)


def _malformed(why: str) -> Error:
    return Error(f"a delta is malformed: {why}")


def _decompress(frame: bytes | memoryview, sizes: range) -> Array:
    try:
        if zstandard.frame_content_size(frame) not in sizes:
            raise _malformed("its zstd frame does not state a possible size")
        return np.frombuffer(_contexts.decompressor.decompress(frame, allow_extra_data=False), "u1")
    except zstandard.ZstdError as error:
        raise _malformed(f"it is not one whole zstd frame ({error})") from None


def _decode(runs: Array, size: int, width: int) -> tuple[Array, Array]:
    """The positions and amounts of `size` changes. Narrow types keep each pass short."""
    codes = runs[size : 2 * size]
    high, steps = codes & 0xF0, codes & 0x0F
    long_gaps, long_steps = (high == _LONG << 4).nonzero()[0], (steps == _LONG).nonzero()[0]
    rest = 2 * size + 2 * len(long_gaps)
    if len(runs) != rest + width * len(long_steps):
        raise _malformed("its list of changes has the wrong size")

    strides = np.multiply(high, 16, dtype=np.uint16)
    strides += runs[:size]
    strides += 1
    positions = strides.astype(np.intp)
    if len(long_gaps):
        positions[long_gaps] += runs[2 * size : rest].view("<u2").astype(np.intp) << 8
    positions[0] -= 1
    np.add.accumulate(positions, out=positions)

    steps += 1
    amounts = ((steps >> 1) ^ -(steps & 1)).view(np.int8).astype(UNSIGNED[width])
    if len(long_steps):
        excess = np.empty(len(long_steps), UNSIGNED[width])
        for byte, run in enumerate(runs[rest:].reshape(width, -1)):
            excess.view(np.uint8)[byte::width] = run
        # The same formula for a step of `excess + _LONG`, which may not fit in an element.
        amounts[long_steps] = ((excess >> 1) + (_LONG + 1) // 2) ^ -(excess & 1)
    return positions, amounts
