"""Embedding tables, on each device."""

import numpy as np
import pytest

import stepwell
from stepwell import Rows
from tests.conformance.actor import PLAIN, ZEROS, create_together
from tests.conformance.drivers import DRIVERS
from tests.python.waiting import in_background

IDS = [-(2**63), -1, 0, 7, 2**63 - 1]
ADAM = {"kind": "Adam", "lr": 0.1}


@pytest.fixture(params=DRIVERS)
def language(request):
    """The Rust crate has no tables."""
    return request.param


def count_rows(actor, name):
    return actor.status(model=name)["tables"]["t"]["rows"]


def test_a_step_moves_tensors_and_the_rows_that_it_names(create, name, device):
    worker = create({"t": ZEROS, "u": ZEROS | {"dim": 1}})
    rows = Rows([IDS[0], IDS[-1], IDS[0]], [[1, 2], [3, 4], [10, 20]])
    worker.step({"w": [1], "t": rows, "u": Rows([7], [[5]])})

    assert worker.values() == {"w": [-1]}
    found = worker.lookup_several({"t": IDS, "u": [7, 8]})
    assert found["t"].tolist() == [[-11, -22], [0, 0], [0, 0], [0, 0], [-3, -4]]
    assert found["u"].tolist() == [[-5], [0]]
    assert worker.lookup("t", []).size == 0
    assert worker.table_status(name, "t", "dim", "device", "rows") == [2, device, 2]


def test_readers_see_the_rows_of_a_checkpoint_or_of_now_and_create_none(create, connect, name):
    worker, live, kept = create({"t": {"dim": 2}}), connect(), connect()
    live.read(model=name)
    first = live.lookup("t", IDS)
    assert np.unique(first).size == first.size
    assert count_rows(worker, name) == 0

    worker.checkpoint(model=name, name="start")
    worker.step({"t": Rows(IDS, np.ones((5, 2)))})
    kept.read(model=name, checkpoint="start")
    assert live.lookup("t", IDS).tolist() == (first - 1).tolist()
    assert live.get_rows("t", [7, 8]).steps.tolist() == [1, -1]
    assert kept.lookup("t", IDS).tolist() == first.tolist()


def test_a_round_takes_the_mean_of_its_workers_rows(connect, name, device):
    first, second = create_together(
        [connect(), connect()], name, tables={"t": ZEROS}, device=device
    )
    stepping = in_background(first.step, {"t": Rows([1, 2], [[2, 2], [4, 4]])})
    second.step({"t": Rows([2, 3], [[8, 8], [6, 6]])})
    stepping.result()
    assert first.lookup("t", [1, 2, 3])[:, 0].tolist() == [-1, -6, -3]


@pytest.mark.parametrize("optimizer", [{"kind": "RowwiseAdagrad"}, {"kind": "FTRL", "l1": 0.5}])
def test_tables_alone_have_the_same_bits_in_every_client(
    connect, server, name, new_name, device, optimizer
):
    options = {key: value for key, value in optimizer.items() if key != "kind"}
    table = stepwell.Table(
        3, getattr(stepwell, optimizer["kind"])(**options), stepwell.Normal(1, 5)
    )
    reference = stepwell.connect(server.address).open(new_name(), tables={"t": table})
    worker = connect()
    spec = {"dim": 3, "optimizer": optimizer, "init": {"std": 1, "seed": 5}}
    worker.open(model=name, tables={"t": spec}, device=device)
    for grads in np.random.default_rng(0).standard_normal((3, 5, 3), np.float32):
        for model in (reference, worker):
            model.step({"t": Rows(IDS, grads)})
    assert worker.lookup("t", IDS).tobytes() == reference.lookup("t", IDS).tobytes()


def test_a_tables_new_optimizer_leaves_the_models_as_it_was(create, name, device):
    worker = create({"t": ZEROS | {"optimizer": PLAIN | {"lr": 2}}})
    worker.open(model=name, tables={"t": ZEROS | {"optimizer": PLAIN | {"lr": 4}}}, device=device)
    worker.step({"w": [1], "t": Rows([1], [[1, 1]])})
    assert (worker.values(), worker.lookup("t", [1]).tolist()) == ({"w": [-1]}, [[-4, -4]])


def test_rows_that_do_not_fit_refuse_the_whole_push_by_name(create):
    worker = create()
    for bad in (Rows([1], [[1, 2, 3]]), Rows([1, 2], [[1, 2]]), [1, 2]):
        with pytest.raises(stepwell.InvalidArgument, match=r"""["']t["']"""):
            worker.step({"w": [1], "t": bad})
    with pytest.raises(stepwell.NonFinite, match=r"""["']t["']"""):
        worker.step({"w": [1], "t": Rows([1], [[1, np.nan]])})
    with pytest.raises(stepwell.InvalidArgument, match=r"""["']w["']"""):
        worker.step({"w": Rows([0], [[1]])})
    with pytest.raises(stepwell.InvalidArgument, match="absent"):
        worker.lookup("absent", [1])
    assert worker.step({"t": Rows([1], [[1, 2]])})["global_step"] == 1
    assert (worker.values(), worker.lookup("t", [1]).tolist()) == ({"w": [0]}, [[-1, -2]])


def test_rows_travel_as_bf16_under_the_int8_wire(create):
    worker = create(wire="int8")
    worker.step({"t": Rows([1], [[1 + 2**-10, 2**-20]])})
    assert worker.get_rows("t", [1]).values.tolist() == [[-1, -(2**-20)]]


def test_a_row_is_admitted_when_seen_enough_and_expires_when_left_alone(create):
    worker = create({"t": ZEROS | {"admit_after": 2, "expire_after": 2}})
    seen = []
    for touched in (1, 1, 2, 2, 2):
        worker.step({"t": Rows([touched], [[1, 1]])})
        seen.append(worker.lookup("t", [1])[0, 0])
    assert (seen[:3], seen[-1]) == ([0, -1, -1], 0)


def test_rows_that_are_deleted_and_put_back_carry_on_with_their_state(create, name):
    worker = create(optimizer=ADAM)
    worker.step({"t": Rows([1, 2], [[1, 2], [1, 2]])})
    records = worker.get_rows("t", [1])
    assert records.state.keys() == {"exp_avg", "exp_avg_sq"}
    np.testing.assert_allclose(records.state["exp_avg"], [[0.1, 0.2]], rtol=1e-6)

    worker.delete_rows(table="t", ids=[1])
    assert (worker.lookup("t", [1]).tolist(), count_rows(worker, name)) == ([[0, 0]], 1)
    with pytest.raises(stepwell.InvalidArgument, match="exp_avg"):
        worker.put_rows("t", stepwell.RowRecords(records.ids, records.values, {}, records.steps))
    worker.put_rows("t", records)
    worker.step({"t": Rows([1, 2], [[-3, 1], [-3, 1]])})
    moved, stayed = worker.lookup("t", [1, 2])
    assert moved.tolist() == stayed.tolist()


def test_two_rows_for_one_id_are_refused(create, name):
    worker = create()
    with pytest.raises(stepwell.InvalidArgument, match="id 7 twice"):
        worker.load_rows(table="t", ids=[7, 1, 7], values=[[1, 1], [2, 2], [3, 3]])
    assert count_rows(worker, name) == 0

    worker.load_rows(table="t", ids=[7], values=[[1, 1]])
    records = worker.get_rows("t", [7, 7])
    worker.put_rows("t", records)  # One record twice is no conflict.
    values = np.float32([[1, 1], [2, 2]])
    with pytest.raises(stepwell.InvalidArgument, match="id 7 twice"):
        worker.put_rows("t", stepwell.RowRecords(records.ids, values, {}, records.steps))


@pytest.mark.parametrize("device", ["disk"])
def test_rows_of_many_frames_are_loaded_stepped_and_found(create, name):
    worker = create({"t": ZEROS | {"dim": 1000}})
    ids = np.arange(2200) * -3
    values = np.arange(ids.size * 1000, dtype=np.float32).reshape(-1, 1000)
    worker.load_rows(table="t", ids=ids, values=values)
    assert count_rows(worker, name) == ids.size
    worker.step({"w": [1], "t": Rows(ids[-600:], values[-600:] / 2)})
    values[-600:] /= 2
    np.testing.assert_array_equal(worker.lookup("t", ids[::-3]), values[::-3])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_large_lookups_one_after_another_keep_their_ids_in_order(connect, name, transport):
    """Those after the first go through shared memory, and round its ring, if they may."""
    worker = connect(transport=transport).create(name, tables={"t": ZEROS, "u": ZEROS | {"dim": 1}})
    stored = np.arange(-500, 500)
    worker.load_rows(table="t", ids=stored, values=np.float32([stored, -stored]).T)
    random = np.random.default_rng(0)
    for count in (30_000, 700_000, 1, 30_000):
        ids = random.choice(stored, count)
        found = worker.lookup_several({"u": [], "t": ids})
        np.testing.assert_array_equal(found["t"], np.float32([ids, -ids]).T)
    with pytest.raises(stepwell.InvalidArgument, match="absent"):
        worker.lookup("absent", stored)
    assert worker.lookup("t", [7]).tolist() == [[7, -7]]


@pytest.mark.parametrize("device", ["cpu"])
def test_a_lookup_beside_steps_shows_one_step(create, connect, name):
    worker, reader, ids = create(), connect(), np.arange(64)
    reader.read(model=name)
    down = {"t": Rows(ids, np.full((64, 2), -1.0))}
    stepping = in_background(lambda: [worker.step(down) for _ in range(100)])
    shown = [0]
    while shown[-1] < 100:
        if stepping.done():
            stepping.result()
        (step,) = np.unique(reader.lookup("t", ids))
        shown.append(step)
    assert shown == sorted(shown)


def test_a_bags_gradient_goes_to_each_of_its_ids(create):
    worker = create({"t": ZEROS, "u": ZEROS})
    ids, grads = [IDS[0], 7, 7, 7, 1], [[1, 2], [99, 99], [10, 20], [99, 99]]
    weighted = Rows([1, 2, 1], [[1, 2], [4, 8]], [0, 2], [0.5, 2, -1])
    worker.step({"t": Rows(ids, grads, [0, 3, 3, 5]), "u": weighted})
    assert worker.lookup("t", [IDS[0], 7, 1]).tolist() == [[-1, -2], [-12, -24], [-10, -20]]
    assert worker.lookup("u", [1, 2]).tolist() == [[3.5, 7], [-2, -4]]

    worker.step({"t": Rows([], [[1, 1]], [0])})
    assert worker.lookup("t", [1]).tolist() == [[-10, -20]]


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("highest_id", [2**10, 2**40])
def test_bags_of_many_frames_have_the_bits_of_their_rows(create, client, new_name, highest_id):
    random = np.random.default_rng(0)
    sizes = np.append(random.integers(0, 9, 20_000), 400_000)  # The last is more than a slice.
    distinct = np.unique(random.integers(highest_id, size=500))
    ids = random.choice(distinct, sizes.sum())
    grads = random.standard_normal((len(sizes), 2), np.float32)
    weights = random.standard_normal(len(ids), np.float32)

    worker = create()
    worker.step({"t": Rows(ids, grads, np.cumsum(sizes) - sizes, weights)})
    table = stepwell.Table(2, stepwell.SGD(lr=1), init=None)
    reference = client.open(new_name(), tables={"t": table})
    reference.step({"t": Rows(ids, np.repeat(grads, sizes, 0) * weights[:, None])})
    assert worker.lookup("t", distinct).tobytes() == reference.lookup("t", distinct).tobytes()


@pytest.mark.parametrize("device", ["cpu"])
def test_bags_that_do_not_fit_refuse_the_whole_push_by_name(create):
    worker, two = create(), [[1, 1], [1, 1]]
    for bad in (
        Rows([1, 2, 3], [*two, [1, 1]], [0, 2, 1]),
        Rows([1, 2, 3], two, [1, 2]),
        Rows([1, 2, 3], two, [0, 4]),
        Rows([1, 2, 3], two, [0]),
        Rows([1, 2, 3], two, [0, 1], [1, 1]),
        Rows([1, 2], two, None, [1, 1]),
    ):
        with pytest.raises(stepwell.InvalidArgument, match=r"""["']t["']"""):
            worker.step({"w": [1], "t": bad})
    with pytest.raises(stepwell.NonFinite, match=r"""["']t["']"""):
        worker.step({"w": [1], "t": Rows([1, 2, 3], two, [0, 1], [1, np.inf, 1])})
    assert worker.step({"t": Rows([1], [[1, 2]])})["global_step"] == 1
    assert (worker.values(), worker.scan("t").rows) == ({"w": [0]}, {1: [-1, -2]})


@pytest.mark.parametrize(("dtype", "nearest"), [("f16", 1 + 2**-10), ("bf16", 1)])
def test_a_narrow_table_rounds_what_is_written(create, name, dtype, nearest):
    worker = create({"t": ZEROS | {"dtype": dtype}})
    worker.load_rows(table="t", ids=[1], values=[[1 + 2**-10 + 2**-20, -2]])
    assert worker.lookup("t", [1]).tolist() == [[nearest, -2]]
    assert worker.table_status(name, "t", "dtype") == [dtype]


def test_a_bounded_table_forgets_the_rows_touched_longest_ago(create, name):
    worker = create({"t": ZEROS | {"max_rows": 2}})
    for touched in (1, 2, 3):
        worker.step({"t": Rows([touched], [[1, 1]])})
    assert worker.scan("t").rows.keys() == {2, 3}
    assert worker.table_status(name, "t", "max_rows", "evictions") == [2, 1]


def test_lookups_ride_out_a_restart_and_hear_of_fencing(connect, new_servers, name):
    servers = new_servers()
    worker = connect(servers.address).create(name, tables={"t": ZEROS}, device="disk")
    worker.load_rows(table="t", ids=[1], values=[[3, 4]])
    worker.step({"t": Rows([1], [[1, 1]])})
    assert worker.lookup("t", [1]).tolist() == [[2, 3]]
    servers.kill()
    servers.start()
    assert worker.lookup("t", [1]).tolist() == [[2, 3]]

    connect(servers.address).open(model=name, takeover=True)
    with pytest.raises(stepwell.Fenced):
        worker.lookup("t", [1])
