"""Embedding tables, on each device."""

import numpy as np
import pytest

import stepwell
from stepwell import Rows
from tests.conformance.actor import PLAIN, create_together
from tests.python.waiting import in_background

pytestmark = pytest.mark.beyond_burn

IDS = [-(2**63), -1, 0, 7, 2**63 - 1]
ZEROS = {"dim": 2, "init": None}
ADAM = {"kind": "Adam", "lr": 0.1}


@pytest.fixture(params=["cpu", "disk"])
def device(request):
    return request.param


@pytest.fixture
def create(connect, name, device):
    """Makes a worker of a model with the parameter "w" and, by default, a table "t" of zeros."""
    return lambda tables=None, **options: connect().create(
        name, tables=tables or {"t": ZEROS}, device=device, **options
    )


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
    assert worker.status(model=name)["tables"]["t"] == {"dim": 2, "device": device, "rows": 2}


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
