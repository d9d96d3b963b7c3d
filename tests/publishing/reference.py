"""Deltas as tensor.proto words them, in plain loops, and some that break its rules."""

import struct

import numpy as np
import xxhash
import zstandard


def pack(count, runs, checksum=0, **options):
    return struct.pack("<QI", checksum, count) + zstandard.ZstdCompressor(**options).compress(runs)


def encode(before, after):
    width = after.itemsize
    modulus = 256**width
    lows, codes, long_gaps, long_steps = [], [], b"", []
    last = -1
    for position in np.flatnonzero(before != after).tolist():
        d = (int(after[position]) - int(before[position])) % modulus
        d -= modulus if d >= modulus // 2 else 0
        gap, step, last = position - last - 1, 2 * d - 1 if d > 0 else -2 * d - 2, position
        lows.append(gap % 256)
        codes.append(min(gap // 256, 15) * 16 + min(step, 15))
        if gap // 256 >= 15:
            long_gaps += struct.pack("<H", gap // 256 - 15)
        if step >= 15:
            long_steps.append((step - 15).to_bytes(width, "little"))
    planes = bytes(step[byte] for byte in range(width) for step in long_steps)
    delta = pack(len(lows), bytes(lows + codes) + long_gaps + planes, checksum(after))
    return delta if lows else delta[:12]


def decode(delta, before):
    """The new elements, whatever the checksum. Raises ValueError if it is malformed."""
    width, after = before.itemsize, before.copy()
    (count,) = struct.unpack_from("<I", delta, 8)
    runs = zstandard.decompress(delta[12:]) if count else b""
    codes = runs[count : 2 * count]
    gap_at = 2 * count
    step_at = gap_at + 2 * sum(code // 16 == 15 for code in codes)
    long_steps = sum(code % 16 == 15 for code in codes)
    if len(runs) != step_at + long_steps * width:
        raise ValueError("the wrong size")
    position = -1
    for low, code in zip(runs[:count], codes, strict=True):
        high, step = divmod(code, 16)
        if high == 15:
            high += struct.unpack_from("<H", runs, gap_at)[0]
            gap_at += 2
        if step == 15:
            step += int.from_bytes(runs[step_at::long_steps][:width], "little")
            step_at += 1
        position += high * 256 + low + 1
        if position >= len(after):
            raise ValueError("past the end")
        d = (step + 1) // 2 if step % 2 else -(step + 2) // 2
        after[position] = (int(after[position]) + d) % 256**width
    return after


def checksum(elements):
    return xxhash.xxh3_64_intdigest(elements.tobytes())


#: The number of two-byte elements in the tensor that the next are for. It is over a span.
COUNT = 600_000
_SOUND = pack(1, b"\x00\x01")

#: By what is wrong with it, a delta and the number of elements that its slice claims.
MALFORMED = {
    "cut short": (_SOUND[:11], 2**19),
    "no frame": (_SOUND[:12], 2**19),
    "frame cut short": (_SOUND[:-1], 2**19),
    "not zstd": (_SOUND[:12] + b"not a frame", 2**19),
    "bytes after the frame": (_SOUND + b"\x00", 2**19),
    "two frames": (_SOUND + _SOUND[12:], 2**19),
    "a frame for no changes": (pack(0, b""), 2**19),
    "no stated size": (pack(1, b"\x00\x01", write_content_size=False), 2**19),
    "more changes than elements": (pack(2**32 - 1, b"\x00\x01"), 2**19),
    "too few runs": (pack(2, b"\x00\x00\x01"), 2**19),
    "too many runs": (pack(1, b"\x00\x01\x00"), 2**19),
    "a long step is missing": (pack(1, b"\x00\x0f"), 2**19),
    "past the end": (pack(1, b"\x00\xf1\xff\xff"), 2**19),
    "just past the end": (pack(1, b"\x00\xf1" + struct.pack("<H", 2**11 - 15)), 2**19),
    "a bomb": (pack(1, bytes(8 << 20)), 2**19),
    "a terabyte": (_SOUND[:12] + b"\x28\xb5\x2f\xfd\xe0" + struct.pack("<Q", 2**40), 2**19),
    "over a span": (_SOUND, COUNT),
    "no smaller": (_SOUND, 4),
}
