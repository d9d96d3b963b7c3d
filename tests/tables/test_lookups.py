"""Rows by id: what a lookup returns, and that it changes nothing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stepwell
from stepwell import Normal, Rows, Table
from stepwell.v1 import service_pb2
from tests.python.test_transport import rings_of
from tests.python.waiting import eventually, in_background
from tests.tables.jobs import DIM, IDS, firsts, ones, open_counter, table_status


@pytest.fixture
def model(any_client, name):
    tables = {"t": Table(DIM, init=Normal(2, 1)), "u": Table(DIM, init=Normal(2, 1))}
    with any_client.open(name, optimizer=stepwell.SGD(), tables=tables) as opened:
        yield opened


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3, 4)])
def test_the_result_has_the_shape_of_the_ids_and_then_the_dim(model, shape):
    ids = IDS[: np.prod(shape, dtype=int)].reshape(shape)
    rows = model.lookup("t", ids)
    assert (rows.shape, rows.dtype) == ((*shape, DIM), np.float32)
    assert_array_equal(rows.reshape(-1, DIM), model.lookup("t", IDS)[: ids.size])


def test_an_id_is_its_64_bits_whatever_its_type(model):
    expected = model.lookup("t", np.array([-1, 5]))
    for ids in (np.array([-1, 5], "i1"), np.array([2**64 - 1, 5], "u8"), [2**64 - 1, 5], (-1, 5)):
        assert_array_equal(model.lookup("t", ids), expected)
    assert_array_equal(model.lookup("t", [-1, 2**64 - 1]), expected[[0, 0]])


def test_first_values_depend_on_seed_table_and_id_alone(client, new_name, model):
    def first_values(seed, ids):
        tables = {"t": Table(DIM, stepwell.Adam(), Normal(2, seed))}
        with client.open(new_name(), tables=tables) as other:
            return other.lookup("t", ids)

    rows = model.lookup("t", IDS)
    assert_array_equal(first_values(1, IDS[::-1])[::-1], rows)
    assert np.mean(first_values(2, IDS) == rows) < 0.01
    assert np.mean(model.lookup("u", IDS) == rows) < 0.01
    assert (rows.mean(), rows.std()) == pytest.approx((0, 2), abs=0.05)


def test_lookups_create_no_rows(any_client, name, model):
    reader = any_client.read(name)
    assert_array_equal(reader.lookup("t", IDS), model.lookup("t", IDS))
    assert (reader.get_rows("t", IDS).steps == -1).all()
    assert table_status(any_client, name).rows == 0
    assert not reader.params
    assert not reader.buffers


def test_several_tables_are_read_at_one_step(client, name):
    tables = {"t": Table(64, init=None), "u": Table(3, init=None)}
    ids = np.arange(6000)  # More than one frame.
    grads = {table: ones(*ids, dim=spec.dim) for table, spec in tables.items()}
    with client.open(name, optimizer=stepwell.SGD(lr=1), tables=tables) as model:
        reader = client.read(name)
        training = in_background(lambda: [model.step(grads) for _ in range(15)])
        finished = False
        while not finished:
            finished = training.done()
            rows = reader.lookup({"t": ids, "u": ids})
            assert (rows["t"] == rows["u"][0, 0]).all()
            assert (rows["u"] == rows["u"][0, 0]).all()
        assert rows["u"][0, 0] == -len(training.result())


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ids_that_fill_many_frames_are_answered_in_order(any_address, name, transport):
    client = stepwell.connect(any_address, transport=transport, timeout=60)
    places = np.random.default_rng(0).integers(len(IDS), size=4 << 20)
    with client.open(name, tables={"t": Table(1, stepwell.SGD())}) as model:
        assert np.array_equal(model.lookup("t", IDS[places]), model.lookup("t", IDS)[places])


def test_a_stream_gets_shared_memory_once_it_is_busy_and_then_lets_it_go(mortal_server):
    server = mortal_server()
    client, pid = stepwell.connect(server.address), server.process.pid
    open_counter(client, "m", rows={"t": ([1], np.ones((1, DIM)))}).close()
    often, large = client.read("m"), client.read("m")
    remote = stepwell.connect(server.address, transport="tcp").read("m")
    assert firsts(often, 1) == [1]
    assert not rings_of(pid)
    for reader in (often, remote) * 10:
        assert firsts(reader, 1) == [1]
    assert len(rings_of(pid)) == 1
    assert large.lookup("t", np.ones(50_000, int)).all()
    assert len(rings_of(pid)) == 2
    del often, large
    eventually(lambda: not rings_of(pid))


def test_readers_that_are_offered_no_shared_memory_do_without(mortal_server):
    server = mortal_server(memory_limit="128MiB")
    client = stepwell.connect(server.address)
    open_counter(client, "m", rows={"t": ([1], np.ones((1, DIM)))}).close()
    readers = [client.read("m") for _ in range(20)]
    for reader in readers * 2:
        assert reader.lookup("t", np.ones(10_000, int)).all()
    assert len(rings_of(server.process.pid)) < len(readers)


def test_rows_that_the_caller_holds_are_sent_only_if_they_have_changed(any_client, name, device):
    tables = dict.fromkeys("stu", Table(DIM, stepwell.SGD(lr=1), None, device))
    with any_client.open(name, tables=tables) as model:
        model.step(dict.fromkeys(tables, ones(*IDS)))

        def changed_since(held):
            wanted, dims = dict.fromkeys(tables, IDS), dict.fromkeys(tables, DIM)
            found = model._lookups.find(wanted, dims, model._begin(), held=held)
            return {t: dict(zip(found.ids[t], found.floats[t][:, 0], strict=True)) for t in tables}

        held = service_pb2.Version(generation=model.generation, step=1)
        model.step({"u": ones(*IDS[:20], 5)})
        model.delete_rows("t", IDS[:1])
        assert changed_since(held) == {"s": {}, "t": {IDS[0]: 0}, "u": dict.fromkeys(IDS[:20], -2)}
        held.generation += 1
        assert [len(rows) for rows in changed_since(held).values()] == [len(IDS)] * 3


def test_lookups_ride_out_a_restart(mortal_server):
    server = mortal_server()
    client = stepwell.connect(server.address, timeout=60)
    with open_counter(client, "m") as model:
        model.step({"t": ones(7)})
        reader = client.read("m")
        assert firsts(model, 7) == firsts(reader, 7) == [-1]
        server.kill()
        server.start()
        assert firsts(model, 7) == firsts(reader, 7) == [-1]


@pytest.mark.parametrize(("wire", "sent"), [("bf16", 1), ("int8", 1), ("f16", 1 + 2**-10)])
def test_rows_travel_in_the_wires_floats(client, name, wire, sent):
    with open_counter(client, name, wire=wire) as model:
        model.step({"t": Rows([1, 2], [[1 + 2**-10 + 2**-20] * DIM, [2**-13] * DIM])})
        model.step({"t": Rows([1], [[2**-13] * DIM])})
        assert firsts(model, 1, 2) == [-sent, -(2**-13)]
        assert model.get_rows("t", 1).values[0] == -sent - 2**-13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tt", [1]), "no table 'tt'; did you mean 't'"),
        (("t", [1.5]), "ids of table 't' must be 64-bit integers"),
        (("t", [2**64]), "ids of table 't' must be 64-bit integers"),
        (("t", np.ones(2)), "ids of table 't' have dtype float64"),
        (("t",), "call lookup"),
        (("t", np.zeros(2**22 + 1, int)), "ids"),
    ],
)
def test_a_bad_lookup_names_its_cause(model, arguments, message):
    with pytest.raises((stepwell.InvalidArgument, stepwell.ResourceExhausted), match=message):
        model.lookup(*arguments)
    assert model.lookup("t", [1]).shape == (1, DIM)
