"""Pushes of rows: in rounds, in every mode, beside dense tensors, and refused."""

import numpy as np
import pytest

import stepwell
from stepwell import Rows, Table
from tests.python.waiting import in_background, timing_out
from tests.tables.jobs import DIM, firsts, ones, open_counter, table_status

W = np.ones(DIM, "f")


def open_both(client, name, **options):
    """A parameter, a table with the model's optimizer, and one with twice its rate."""
    tables = {"t": Table(DIM, init=None), "own": Table(DIM, stepwell.SGD(lr=2), init=None)}
    return client.open(name, {"w": 0 * W}, optimizer=stepwell.SGD(lr=1), tables=tables, **options)


def values(model):
    return [model.params["w"][0], *(model.lookup(table, 1)[0] for table in ("t", "own"))]


ALL = {"w": W, "t": ones(1), "own": ones(1)}


@pytest.mark.parametrize("mode", [stepwell.Sync(2), stepwell.Elastic(2, grace=60)])
def test_duplicates_are_summed_over_a_round_and_stepped_once(client, name, mode):
    def work(worker, rows, weight):
        tables = {"t": Table(DIM, stepwell.Adagrad(lr=1), init=None)}
        with client.open(name, tables=tables, mode=mode, worker=worker) as model:
            model.step({"t": rows}, weight=weight)

    for done in [in_background(work, 0, ones(1, 1, 2), 3), in_background(work, 1, ones(1, 3), 1)]:
        done.result()

    records = client.read(name).get_rows("t", [1, 2, 3])
    assert records.state["sum"][:, 0].tolist() == [1.75**2, 0.75**2, 0.25**2]
    assert (records.values == -1).all()


def test_async_applies_each_push_and_turns_away_stale_rows(client, name):
    mode = stepwell.Async(max_staleness=1)
    with (
        open_counter(client, name, mode=mode, worker="a") as quick,
        open_counter(client, name, mode=mode, worker="b") as slow,
    ):
        for _ in range(2):
            quick.step({"t": ones(1)})
        assert not slow.step({"t": ones(1, 2)}).applied
        assert slow.step({"t": ones(1, 3)}).applied
        assert firsts(quick, 1, 2, 3) == [-3, 0, -1]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_push_of_many_frames_arrives_whole(any_address, name, transport):
    grads = np.random.default_rng(0).standard_normal((40_000, 128), "f")
    tables = {"t": Table(128, init=None)}
    client = stepwell.connect(any_address, transport=transport)
    with client.open(name, {"w": W}, optimizer=stepwell.SGD(lr=1), tables=tables) as model:
        model.step({"t": Rows(np.arange(40_000), grads), "w": W})
        assert np.array_equal(model.lookup("t", np.arange(40_000)), -grads)
        assert not model.params["w"].any()
    client.delete(name)


def test_a_push_in_doubt_keeps_its_own_copy_of_the_rows(any_address, name):
    def join(worker):
        return open_counter(
            stepwell.connect(any_address), name, mode=stepwell.Sync(2), worker=worker
        )

    def bags():
        return Rows(np.arange(9), np.ones((3, DIM), "f"), np.array([0, 4, 4]), np.full(9, 2, "f"))

    hasty, patient = (each.result() for each in [in_background(join, w) for w in range(2)])
    lent = bags()
    with timing_out(hasty, after=0.05):
        hasty.step({"t": lent})
    for array in (lent.ids, lent.grads, lent.weights):
        array[:] = 7

    other = in_background(patient.step, {"t": bags()})
    assert hasty.step({"t": bags()}).global_step == other.result().global_step == 1
    assert firsts(hasty, *range(9)) == [-2] * 9


def test_clipping_takes_one_norm_over_tensors_and_summed_rows(client, name):
    with open_both(client, name, clip=stepwell.ClipNorm(2.5 * DIM**0.5)) as model:
        reply = model.step({"w": 3 * W, "t": ones(1, 1, 1, 1)})
        assert reply.grad_norm == pytest.approx(5 * DIM**0.5)
        assert values(model) == pytest.approx([-1.5, -2, 0])


def test_a_schedule_scales_every_tables_rate(client, name):
    with open_both(client, name, schedule=stepwell.ExponentialLR(0.5)) as model:
        model.step(ALL)
        model.step(ALL)
        assert values(model) == [-1.5, -1.5, -3]


def test_one_steps_options_reach_tables_of_another_kind(client, name):
    tables = {"t": Table(DIM, stepwell.FTRL(lr=1), init=None)}
    with client.open(name, {"w": W}, optimizer=stepwell.SGD(), tables=tables) as model:
        model.step({"t": ones(1)}, groups=[{"params": ["t"], "l1": 100}])
        model.step({"t": ones(2)})
        assert [value == 0 for value in firsts(model, 1, 2)] == [True, False]


def test_a_table_keeps_its_optimizer_until_it_is_given_another(client, name):
    open_both(client, name).close()
    with client.open(name, optimizer=stepwell.SGD(lr=4)) as model:
        model.step(ALL)
        assert values(model) == [-4, -4, -2]
    with client.open(name, tables={"own": Table(DIM, stepwell.SGD(lr=8), init=None)}) as model:
        model.step(ALL)
        assert values(model) == [-8, -8, -10]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (ones(1, dim=DIM + 1), stepwell.InvalidArgument, "table 'own'.*width 9, and not 8"),
        (Rows([1, 2], [W]), stepwell.InvalidArgument, r"table 'own'.*for ids of shape \(2,\)"),
        (W, stepwell.InvalidArgument, "'own' is a table"),
        (Rows([1], [W * np.nan]), stepwell.NonFinite, "own"),
    ],
)
def test_bad_rows_refuse_the_whole_push_by_name(client, name, bad, error, message):
    with open_both(client, name) as model:
        with pytest.raises(error, match=message):
            model.step(ALL | {"own": bad})
        assert table_status(client, name).rows == 0
        assert model.step(ALL).global_step == 1
        assert values(model) == [-1, -1, -2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": {"t": Table(0)}}, "table 't': dim"),
        ({"tables": {"t": Table(16_385)}}, "table 't': dim must be at most 16384"),
        ({"tables": {"t": Table(1, device="gpu")}}, "table 't': device must be"),
        ({"tables": {"t": Table(1, admit_after=0)}}, "table 't': admit_after"),
        ({"tables": {"t": Table(1, max_rows=0)}}, "table 't': max_rows"),
        ({"tables": {"t": Table(1, dtype="int8")}}, "table 't': dtype must be"),
        ({"tables": {"t": 8}}, "table 't' must be a stepwell.Table"),
        ({"tables": {"t": Table(1, stepwell.SGD()), "u": Table(1)}}, '"u" has no optimizer'),
        ({"params": {"w": W}, "optimizer": stepwell.RowwiseAdagrad()}, "table"),
    ],
)
def test_a_bad_declaration_names_its_cause(client, name, options, message):
    with pytest.raises(stepwell.InvalidArgument, match=message):
        client.open(name, **options)


def test_resuming_with_another_dim_or_kind_of_optimizer_raises(client, name):
    open_counter(client, name).close()
    for table in (Table(DIM + 1, init=None), Table(DIM, stepwell.Adam(), init=None)):
        with pytest.raises(stepwell.InvalidArgument, match='"t"'):
            client.open(name, tables={"t": table})
