"""The NumPy codec agrees with the protocol's words, and refuses all else."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepwell
from stepwell._deltas import SPAN_BYTES, Delta, encode_delta
from stepwell._link import Link
from stepwell._receiver import Entry
from stepwell.v1 import tensor_pb2
from tests.publishing import reference
from tests.publishing.versions import noise

F32, F16 = tensor_pb2.DTYPE_F32, tensor_pb2.DTYPE_F16
widths = st.sampled_from([1, 2, 4, 8])


@st.composite
def pairs(draw):
    """Two states of a span, with gaps and steps on both sides of each threshold."""
    width = draw(widths)
    before = noise(f"u{width}", SPAN_BYTES // width if draw(st.booleans()) else 9000)
    gaps = st.sampled_from([0, 1, 255, 256, 3839, 3840, 4096]) | st.integers(0, len(before))
    half = 256**width // 2
    amounts = st.integers(-9, 9) | st.sampled_from([-half, half - 1]) | st.integers(-half, half)
    after, position = before.copy(), -1
    for gap, amount in draw(st.lists(st.tuples(gaps, amounts), max_size=30)):
        position = min(position + gap + 1, len(after) - 1)
        after[position] = (int(after[position]) + amount) % 256**width
    return before, after


@settings(max_examples=60)
@given(pairs())
def test_each_codec_reads_what_the_other_wrote(pair):
    before, after = pair
    ours = encode_delta(before, after)
    assert ours[:8] == reference.checksum(after).to_bytes(8, "little")
    assert np.array_equal(reference.decode(ours, before), after)

    held = before.copy()
    assert Delta.parse(reference.encode(before, after), held.itemsize, len(held)).apply(held)
    assert np.array_equal(held, after)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_a_whole_span_may_change(width):
    before = noise(f"u{width}", SPAN_BYTES // width)
    after = before + noise("u1", len(before), seed=1) % 20 + 1
    assert Delta.parse(encode_delta(before, after), width, len(before)).apply(before)
    assert np.array_equal(before, after)


def test_there_is_no_delta_unless_it_is_smaller_and_few_enough_change():
    before = noise("u2", 5000)
    assert len(encode_delta(before, before)) == 12
    assert encode_delta(before[:6], before[:6]) is None
    assert encode_delta(before, noise("u2", 5000, seed=1)) is None
    assert encode_delta(before, before + 1, most_changes=5000)
    assert encode_delta(before, before + 1, most_changes=4999) is None


def test_a_failed_checksum_puts_the_values_back():
    before = noise("u2", 5000)
    delta = Delta.parse(encode_delta(before, before + 1), 2, 5000)
    before[77] += 1
    held = before.copy()
    assert not delta.apply(held)
    assert np.array_equal(held, before)


@pytest.mark.parametrize("flaw", reference.MALFORMED)
def test_a_malformed_delta_is_refused_before_it_takes_memory(flaw):
    delta, count = reference.MALFORMED[flaw]
    tracemalloc.start()
    try:
        with pytest.raises(stepwell.Error, match="malformed"):
            Delta.parse(delta, 2, count)
        assert tracemalloc.get_traced_memory()[1] < 4 * SPAN_BYTES
    finally:
        tracemalloc.stop()


@settings(max_examples=200)
@given(
    widths, st.lists(st.sampled_from(b"\x00\x01\x0e\x0f\x1f\xe0\xf0\xff"), max_size=5), st.data()
)
def test_any_runs_mean_to_both_codecs_the_same_or_nothing(width, codes, data):
    size = sum(1 + 2 * (code >= 0xF0) + width * (code % 16 == 15) for code in codes)
    size = max(len(codes), size + data.draw(st.sampled_from([0, 0, 0, -1, 1])))
    rest = data.draw(st.binary(min_size=size, max_size=size))
    delta = reference.pack(len(codes) or 1, rest[: len(codes)] + bytes(codes) + rest[len(codes) :])
    before = noise(f"u{width}", 20_000)
    try:
        expected = reference.decode(delta, before)
    except ValueError:
        with pytest.raises(stepwell.Error, match="malformed"):
            Delta.parse(delta, width, len(before))
    else:
        parsed = Delta.parse(delta, width, len(before))
        before[parsed.positions] += parsed.amounts
        assert np.array_equal(before, expected)


@settings(max_examples=200)
@given(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=3))
def test_a_damaged_delta_never_gives_wrong_values(at, removed, inserted):
    before = noise("u2", 9000)
    after = before + (noise("u1", 9000, seed=1) < 4) * noise("u1", 9000, seed=2)
    delta = encode_delta(before, after)
    held, is_applied = before.copy(), False
    with contextlib.suppress(stepwell.Error):
        is_applied = Delta.parse(delta[:at] + inserted + delta[at + removed :], 2, 9000).apply(held)
    assert np.array_equal(held, after if is_applied else before)


def test_a_slower_link_affords_more_changes():
    def listed(count, size):
        spec = tensor_pb2.Tensor(shape=[size], dtype=F32, role=tensor_pb2.ROLE_PARAMETER)
        return [Entry(index, spec) for index in range(count)]

    def advice(link):
        large, small = listed(2, 2**20), listed(200, 512)
        return [
            link.changes_per_byte_for(*each) for each in ((large, F32), (small, F32), (large, F16))
        ]

    near = Link("127.0.0.1:7450", widens=True)
    far = Link("127.0.0.1:7450,far.invalid:7450", widens=True)  # A link connects to nothing.
    fast, slow = advice(near), advice(far)
    assert (fast, slow) == ([0.025, 0, 0], [1, 1, 1])
    near.note(1000, seconds=1)
    assert advice(near) == fast
    near.note(12_500_000, seconds=1)
    far.note(10_000_000_000, seconds=1)
    assert (advice(near), advice(far)) == (slow, fast)
