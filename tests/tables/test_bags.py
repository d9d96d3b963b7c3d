"""Gradients that travel pooled, and rows that the server pools."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stepwell
from stepwell import Rows, Table
from tests.tables.jobs import DIM, IDS, firsts, ones, open_counter, table_status
from tests.telemetry.test_metrics import samples


def bags(seed, ids, count=300, most=9, dim=DIM):
    """Weighted bags of up to `most` of `ids`. Some are empty."""
    random = np.random.default_rng(seed)
    sizes = random.integers(most + 1, size=count)
    return Rows(
        random.choice(ids, sizes.sum()),
        random.standard_normal((count, dim), "f"),
        np.cumsum(sizes) - sizes,
        random.standard_normal(sizes.sum(), "f"),
    )


def expanded(rows):
    grads = np.repeat(rows.grads, np.diff(rows.offsets, append=len(rows.ids)), axis=0)
    return Rows(rows.ids, grads if rows.weights is None else grads * rows.weights[:, None])


def train(client, name, pushes, ids, dim=DIM, **options):
    """Returns the norms, and the bits of the rows and their state."""
    tables = {"t": Table(dim, stepwell.Adagrad(lr=0.1))}
    with client.open(name, tables=tables, clip=stepwell.ClipNorm(1), **options) as model:
        norms = [model.step({"t": rows}).grad_norm for rows in pushes]
        records = model.get_rows("t", ids)
    return norms, records.values.tobytes(), records.state["sum"].tobytes()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ids", [IDS[:200], np.arange(2**32 - 200, 2**32)], ids=["wide", "narrow"])
def test_pooled_gradients_give_the_bits_of_expanded_ones(
    any_client, client, new_name, ids, weighted
):
    pushes = [bags(step, ids) for step in range(3)]
    if not weighted:
        pushes = [Rows(rows.ids, rows.grads, rows.offsets) for rows in pushes]
    expected = train(client, new_name(), map(expanded, pushes), ids)
    assert train(any_client, new_name(), pushes, ids) == expected


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize(
    "shape",
    [{"count": 3000, "most": 3, "dim": 1024}, {"count": 4, "most": 600_000, "dim": 3}],
    ids=["many_frames", "larger_than_a_slice"],
)
def test_large_bags_arrive_whole(any_address, client, new_name, transport, shape):
    rows, dim = bags(0, IDS, **shape), shape["dim"]
    other = stepwell.connect(any_address, transport=transport, timeout=60)
    expected = train(client, new_name(), [expanded(rows)], IDS, dim)
    assert train(other, new_name(), [rows], IDS, dim) == expected


def test_bags_travel_in_the_wires_floats_and_their_weights_in_float32(any_client, name):
    with open_counter(any_client, name, wire="bf16") as model:
        model.step({"t": Rows([1, 2], [[1 + 2**-10] * DIM], [0], [1, 1 + 2**-20])})
        assert model.get_rows("t", [1, 2]).values[:, 0].tolist() == [-1, -1 - 2**-20]


def test_a_bag_costs_its_gradient_once_and_four_bytes_an_id(mortal_server):
    server = mortal_server()
    with open_counter(stepwell.connect(server.address), "m") as model:
        before = samples(server.process.admin_address)["received_bytes_total"]
        model.step({"t": Rows(np.arange(10_000), np.ones((100, DIM)), np.arange(100) * 100)})
        sent = samples(server.process.admin_address)["received_bytes_total"] - before
    assert sent == 10_000 * 4 + 100 * (4 + 4 * DIM)


def test_empty_bags_count_for_nothing(any_client, name):
    grads = np.array([[np.nan], [2], [np.nan]]).repeat(DIM, 1)  # As a mean over no ids gives.
    with open_counter(any_client, name) as model:
        model.step({"t": Rows([5, 5], grads, [0, 0, 2])})
        model.step({"t": Rows([], grads, [0, 0, 0])})
        model.step({"t": Rows([], [], [])})
        assert firsts(model, 5) == [-4]
        assert (model.global_step, table_status(any_client, name).rows) == (3, 1)


TWO = np.ones((2, DIM))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Rows([1, 2, 3], np.ones((3, DIM)), [0, 2, 1]), "offsets of table 'u' run backwards"),
        (Rows([1, 2, 3], TWO, [0, 4]), "offsets of table 'u' run past the end of its 3 ids"),
        (Rows([1, 2, 3], TWO, [1, 2]), "offsets of table 'u' must start at 0"),
        (Rows([1], [], []), "offsets of table 'u' must start at 0"),
        (Rows([1, 2, 3], TWO, [0, 1.5]), "offsets of table 'u' must be integers"),
        (Rows([1, 2, 3], TWO, [0, 1, 3]), r"table 'u'.*for offsets of shape \(3,\)"),
        (Rows([1, 2, 3], TWO[:, 1:], [0, 1]), "table 'u'.*width 7, and not 8"),
        (Rows([[1], [2]], TWO, [0, 1]), "ids of table 'u'.*flatten"),
        (Rows([1, 2, 3], TWO, [0, 1], [1, 1]), "weights of table 'u'.*each of the 3 ids"),
        (Rows([1, 2], TWO, weights=[1, 1]), "table 'u' has weights.*offsets"),
        (Rows([1, 2], TWO, [0, 1], [1, np.inf]), '"u"'),
    ],
)
def test_bad_bags_refuse_the_whole_push_by_name(any_client, name, bad, message):
    tables = dict.fromkeys("tu", Table(DIM, stepwell.SGD(lr=1), init=None))
    with any_client.open(name, tables=tables) as model:
        with pytest.raises((stepwell.InvalidArgument, stepwell.NonFinite), match=message):
            model.step({"t": ones(1), "u": bad})
        assert model.step({"t": ones(1)}).global_step == 1
        assert firsts(model, 1) == [-1]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("ids", [IDS, np.arange(2000)], ids=["wide", "narrow"])
def test_the_server_adds_a_bags_rows_in_their_order(server, name, transport, ids):
    rows = bags(1, ids, count=120_000, most=5)
    ends = np.append(rows.offsets[1:], len(rows.ids))
    client = stepwell.connect(server.address, transport=transport)
    with client.open(name, tables=dict.fromkeys("tu", Table(DIM, stepwell.SGD()))) as model:
        assert model._lookups.can_pool(ends)
        wanted, wait = {"t": rows.ids, "u": ids}, model._begin()
        found = model._lookups.find(wanted, {"t": DIM, "u": DIM}, wait, ends={"t": ends})
        each = model.lookup(wanted)

    sums = np.zeros((len(ends), DIM), "f")
    for place in range(5):
        long_enough = rows.offsets + place < ends
        sums[long_enough] += each["t"][rows.offsets[long_enough] + place]
    assert_array_equal(found.floats["t"], sums)
    assert_array_equal(found.floats["u"], each["u"])


def test_rows_are_pooled_only_where_that_gives_a_workers_bits(client, three_shards, new_name):
    def can_pool(client, ends, **options):
        with open_counter(client, new_name(), **options) as model:
            return model._lookups.can_pool(np.array(ends))

    assert can_pool(client, [60_000, 120_000])
    assert not can_pool(client, [1, 600_000])
    assert not can_pool(client, [1], wire="bf16")
    assert not can_pool(stepwell.connect(three_shards.address), [1])
