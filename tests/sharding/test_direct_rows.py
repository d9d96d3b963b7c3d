"""Rows go straight between a client and the shards that own them."""

import dataclasses
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stepwell
from stepwell import Rows, Table, _lookup
from stepwell._routing import owners
from tests.python.waiting import PATIENCE, in_background
from tests.sharding import job
from tests.tables.jobs import DIM, IDS, firsts, ones, open_counter, table_status
from tests.telemetry.test_metrics import samples

TABLES = {
    "plain": Table(DIM, stepwell.Adam(lr=0.1)),
    "bags": Table(DIM, stepwell.RowwiseAdagrad(lr=0.1), admit_after=2),
    "f16": Table(DIM, stepwell.Adagrad(lr=0.1), dtype="f16", expire_after=4),
    "bf16": Table(DIM, stepwell.Adam(lr=0.1), dtype="bf16", device="disk", max_rows=500),
    "bounded": Table(DIM, stepwell.Adagrad(lr=0.1), max_rows=400),
    "one_row": Table(DIM, stepwell.Adam(lr=0.1)),
}


def train(client, name, clip):
    """Two workers, whose gradients depend on what they look up. Returns norms and bits."""

    def work(worker):
        options = {"mode": stepwell.Sync(2), "worker": worker, "clip": clip, "tables": TABLES}
        with client.open(name, {"w": np.ones(DIM)}, optimizer=stepwell.SGD(), **options) as model:
            return [take_step(model, worker) for _ in range(12)]

    norms = [each.result(PATIENCE) for each in [in_background(work, w) for w in range(2)]]
    reader = client.read(name)
    bits = {"w": reader.params["w"].tobytes()}
    for table in TABLES:
        records = reader.get_rows(table, IDS)
        bits[table] = [
            a.tobytes() for a in (records.values, records.steps, *records.state.values())
        ]
    return norms, bits


def take_step(model, worker):
    random = np.random.default_rng([model.global_step, worker])
    ids = {table: random.choice(IDS, 300) for table in TABLES}
    ids["one_row"] = IDS[[model.global_step % 5]]  # So that some shards have none.
    noise = random.standard_normal((300, DIM), "f")
    grads = {t: Rows(ids[t], rows + noise[: len(rows)]) for t, rows in model.lookup(ids).items()}
    grads["bags"] = Rows(ids["bags"], grads["bags"].grads[:60], np.arange(60) * 5, noise[:, 0])
    return model.step(grads | {"w": noise[0]}, weight=1 + worker).grad_norm


@pytest.mark.parametrize("clip", [stepwell.ClipNorm(1), stepwell.ClipNorm(1, per_tensor=True)])
def test_one_two_and_three_shards_give_the_same_bits(client, new_cluster, three_shards, name, clip):
    expected = train(client, name, clip)
    assert table_status(client, name, "bounded").evictions
    assert train(job.connect(new_cluster(2).start(), transport="tcp"), name, clip) == expected
    assert train(job.connect(three_shards), name, clip) == expected


def test_the_client_routes_rows_as_the_servers_do(three_shards, name):
    client = job.connect(three_shards)
    with open_counter(client, name) as model:
        model.load_rows("t", IDS, np.ones((len(IDS), DIM)))
    assert table_status(client, name).shard_rows == np.bincount(owners(IDS, 3).astype(int)).tolist()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_the_lead_of_three_carries_its_share_of_the_rows(new_cluster, transport):
    cluster = new_cluster(3).start()

    def traffic():
        found = [samples(server.admin_address) for server in cluster.servers]
        return np.array(
            [[each[f"{way}_bytes_total"] for way in ("received", "sent")] for each in found]
        )

    ids = np.arange(30_000)
    grads = np.random.default_rng(0).standard_normal((len(ids), 64), "f")
    client = job.connect(cluster, transport=transport)
    with client.open("m", tables={"t": Table(64, stepwell.SGD(lr=1), init=None)}) as model:
        before = traffic()
        model.step({"t": Rows(ids, grads)})
        assert_array_equal(model.lookup("t", ids), -grads)
        moved = traffic() - before
    assert (moved.sum(0) > grads.nbytes).all()
    assert (moved[0] < 0.4 * grads.nbytes).all()


@pytest.mark.parametrize("repeats", [0, 2])
def test_lookups_that_race_with_steps_show_one_step(three_shards, name, monkeypatch, repeats):
    monkeypatch.setattr(_lookup, "_MOST_REPEATS", repeats)
    client, done = job.connect(three_shards), threading.Event()
    ids = IDS[:30]
    model = client.open(name, tables=dict.fromkeys("tu", Table(DIM, stepwell.SGD(lr=1), None)))

    def count():
        while not done.is_set():
            model.step(dict.fromkeys("tu", ones(*ids)))

    counting, reader, steps = in_background(count), client.read(name), set()
    try:
        while len(steps) < 100 and not counting.done():
            wanted = {"t": ids, "u": ids[::-1].copy()}
            found = reader._lookups.find(wanted, {"t": DIM, "u": DIM}, reader._begin())
            assert np.unique(list(found.floats.values())).tolist() == [-found.version.step]
            steps.add(found.version.step)
    finally:
        done.set()
        counting.result(PATIENCE)


def test_a_lookup_asks_only_the_lead_and_the_owners(three_shards, name):
    with open_counter(job.connect(three_shards), name) as model:
        ids = IDS[owners(IDS, 3) == 2][:3]
        model.step({"t": ones(*ids)})
        assert firsts(model, *ids) == [-1] * 3
        assert model._lookups._streams.keys() == {0, 2}


def test_a_lookup_goes_through_the_lead_if_a_follower_fails(three_shards, name, monkeypatch):
    client = job.connect(three_shards)
    with open_counter(client, name) as model:
        model.step({"t": ones(*IDS)})
        route = client._connection.route

        def misroute(method, shard=0):
            channel = route(method, 1 if shard == 2 else shard).channel
            return dataclasses.replace(route(method, shard), channel=channel)

        monkeypatch.setattr(client._connection, "route", misroute)
        assert firsts(model, *IDS) == [-1] * len(IDS)
        assert model._lookups._streams.keys() == {0}


def test_lookups_ride_out_a_restart_of_each_shard(new_cluster):
    cluster = new_cluster(3).start()
    client = job.connect(cluster)
    with open_counter(client, "m") as model:
        model.step({"t": ones(*IDS)})
        reader = client.read("m")
        for shard in range(3):
            assert firsts(reader, *IDS) == [-1] * len(IDS)
            cluster.kill(shard)
            asking = in_background(firsts, reader, *IDS)
            cluster.start()
            assert asking.result(PATIENCE) == [-1] * len(IDS)


def test_a_fault_in_one_shards_rows_changes_none(three_shards, name):
    with open_counter(job.connect(three_shards), name) as model:
        for shard in range(3):
            rows = ones(*IDS)
            rows.grads[np.argmax(owners(IDS, 3) == shard)] = np.nan
            with pytest.raises(stepwell.NonFinite, match='"t"'):
                model.step({"t": rows})
        assert model.step({"t": ones(*IDS)}).global_step == 1
        assert firsts(model, *IDS) == [-1] * len(IDS)
