"""Sparse gradients: which entries are chosen, and what the server makes of them."""

import itertools
import struct

import numpy as np
import pytest
import zstandard

import stepwell
from stepwell._arrays import SPARSE
from stepwell._deltas import encode_changes
from stepwell._opening import open_request, take_seat
from stepwell._top_k import BLOCK, CHUNK, SparseGradient, TopK, take_largest
from stepwell._upload import Upload
from tests.python.pushing import together

ADAM = stepwell.AdamW(lr=0.1)
# Around the ends of a block and of a chunk, and enough for each of three shards to hold some.
SHAPES = [(), (0,), (3,), (BLOCK + 1,), (2, CHUNK // 2), (3 * CHUNK + 5,)]
ZEROS = {str(shape): np.zeros(shape, np.float32) for shape in SHAPES}


def noise(shape, *seed):
    return np.array(np.random.default_rng(seed).standard_t(3, shape), np.float32)


def as_dense(gradient):
    """Decodes it as tensor.proto says, with none of the client's code."""
    dense = np.zeros(gradient.shape, np.float32)
    for number, (start, stop) in enumerate(itertools.pairwise(gradient.bounds)):
        data = gradient.data[start:stop].tobytes()
        *levels, count = struct.unpack_from(f"<{data[0]}fI", data, 1)
        runs = zstandard.decompress(data[5 + 4 * len(levels) :]) if count else b""
        lows, codes = np.frombuffer(runs, np.uint8, 2 * count).astype(int).reshape(2, count)
        highs, steps = codes // 16, codes % 16
        long_gaps = np.frombuffer(runs, "<u2", np.sum(highs == 15), 2 * count)
        highs[highs == 15] += long_gaps
        steps[steps == 15] += np.frombuffer(runs, np.uint8, offset=2 * count + long_gaps.nbytes)
        positions = np.cumsum(256 * highs + lows + 1) - 1
        dense.reshape(-1)[number * CHUNK + positions] = np.float32(levels)[steps]
    return dense


def sparse_noise(wire, *seed):
    return {key: take_largest(noise(each.shape, *seed), wire) for key, each in ZEROS.items()}


def densely(grads):
    return {key: as_dense(grad) for key, grad in grads.items()}


def join(client, name, params=ZEROS, **options):
    """As `Client.open`, for a worker that may push sparse gradients."""
    request = open_request(name, optimizer=ADAM, **options)
    wait = client._connection.start_wait()
    seat = take_seat(client._connection, request, Upload(params, None, None), wait)
    return stepwell.Model(client._connection, seat, SPARSE, None, wait)


def bits_of(client, name):
    return {key: values.tobytes() for key, values in client.read(name).params.items()}


@pytest.mark.parametrize("wire", [TopK(), TopK(1e-9, 1), TopK(0.3, 7), TopK(1, 4)], ids=str)
def test_the_largest_of_each_block_are_sent_and_the_rest_is_left(wire):
    values = noise(CHUNK + BLOCK + 100, 1)
    left = values.copy()
    sent = as_dense(take_largest(left, wire))

    np.testing.assert_array_equal(left, values - sent)
    assert len(np.unique(sent[:CHUNK][sent[:CHUNK] != 0])) <= 2**wire.bits
    assert np.square(left[sent != 0]).sum() < 0.6 * np.square(values[sent != 0]).sum()
    for start in range(0, values.size, BLOCK):
        sizes = np.abs(values[start : start + BLOCK])
        largest = np.argsort(-sizes, kind="stable")[: max(round(wire.density * sizes.size), 1)]
        assert sent[start : start + BLOCK].nonzero()[0].tolist() == sorted(largest)


def test_the_earliest_of_equal_entries_are_sent_and_zeros_are_not():
    values = np.float32([1, -1, 1, 2, -1, 1])
    assert as_dense(take_largest(values, TopK(0.5))).tolist() == [1, -1, 0, 2, 0, 0]
    assert take_largest(np.float32([0, -0.0]), TopK(1)).data.tolist() == [0] * 5


def test_an_entry_keeps_its_sign_where_few_share_it():
    values = np.float32([*np.linspace(5, 6, 98), -5, -6])
    np.testing.assert_allclose(as_dense(take_largest(values.copy(), TopK(1, 1))), values, atol=0.6)


@pytest.mark.parametrize(
    "mistake", [{"density": 0}, {"density": 2}, {"density": np.nan}, {"bits": 0}, {"bits": 8}]
)
def test_a_mistake_is_named(mistake):
    with pytest.raises(stepwell.InvalidArgument, match=next(iter(mistake))):
        TopK(**mistake)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("servers", ["server", "three_shards"])
def test_sparse_pushes_make_the_same_bits_as_dense_ones(request, new_name, servers, transport):
    address = request.getfixturevalue(servers).address
    client = stepwell.connect(address, transport=transport, timeout=120)

    def job(is_sparse):
        name = new_name()

        def work(rank):
            options = {"mode": stepwell.Sync(3), "worker": rank, "clip": stepwell.ClipNorm(50)}
            with join(client, name, **options) as model:
                for step, wire in enumerate([TopK(), TopK(0.2, 7), TopK(1e-4, 1)]):
                    grads = sparse_noise(wire, rank, step)
                    given = grads if is_sparse(rank, step) else densely(grads)
                    norm = model.step(given, weight=0.3 + rank).grad_norm
            return norm

        norms = together(*(lambda rank=rank: work(rank) for rank in range(3)))
        return bits_of(client, name), norms

    dense = job(lambda rank, step: False)
    assert job(lambda rank, step: True) == dense
    assert job(lambda rank, step: rank != step) == dense


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_push_of_several_frames_may_mix_sparse_and_dense_tensors(server, new_name, transport):
    client = stepwell.connect(server.address, transport=transport, timeout=120)
    sparse = take_largest(noise(40 * CHUNK, 0), TopK(1, 7))
    assert sparse.data.size > 2 << 20
    names, dense = [new_name(), new_name()], noise(300_001, 1)
    for name, grad in zip(names, [sparse, as_dense(sparse)], strict=True):
        zeros = {"a": np.zeros(sparse.shape, np.float32), "b": np.zeros_like(dense)}
        with join(client, name, zeros) as model:
            model.step({"a": grad, "b": dense})
            model.step({"b": dense})
    assert bits_of(client, names[0]) == bits_of(client, names[1])


def test_the_journal_holds_a_push_sparse_and_replays_it(mortal_server, client, name):
    mortal = mortal_server()
    own = stepwell.connect(mortal.address, timeout=120)
    model, reference = join(own, name), join(client, name)
    sent, before = 0, own.status(name).models[name].journal_bytes
    for step in range(3):
        grads = sparse_noise(TopK(), step)
        model.step(grads)
        reference.step(densely(grads))
        sent += sum(grad.data.size for grad in grads.values())
    grown = own.status(name).models[name].journal_bytes - before
    assert sent <= grown < sum(each.nbytes for each in ZEROS.values()) * 3 / 20

    mortal.kill()
    mortal.start()
    assert bits_of(own, name) == bits_of(client, name)


def chunk(levels, positions, steps):
    changes = encode_changes(np.array(positions), np.array(steps), 1)
    return struct.pack(f"<B{len(levels)}f", len(levels), *levels) + changes


GOOD = chunk([1.0, 2.0], [0, 9], [0, 1])


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (GOOD[:1], stepwell.InvalidArgument),
        (GOOD[:-1], stepwell.InvalidArgument),
        (GOOD + b"\0", stepwell.InvalidArgument),
        (GOOD[:9] + struct.pack("<I", 2**32 - 1) + GOOD[13:], stepwell.InvalidArgument),
        (chunk([1.0], [0, 10], [0, 0]), stepwell.InvalidArgument),
        (chunk([1.0], [0, 9], [0, 1]), stepwell.InvalidArgument),
        (chunk([], [0], [0]), stepwell.InvalidArgument),
        (chunk([np.nan], [0], [0]), stepwell.NonFinite),
        (chunk([1e30], [0], [0]), stepwell.NonFinite),
    ],
    ids=["levels", "short", "long", "count", "position", "step", "no level", "nan", "huge"],
)
def test_a_malformed_slice_is_refused_and_changes_nothing(client, name, data, error):
    def gradient(data):
        return {"w": SparseGradient((10,), np.frombuffer(data, np.uint8), [0, len(data)])}

    model = join(client, name, {"w": np.zeros(10, np.float32)})
    with pytest.raises(error):
        model.step(gradient(data))
    assert model.step(gradient(GOOD)).global_step == 1
    assert model.params["w"].nonzero()[0].tolist() == [0, 9]
