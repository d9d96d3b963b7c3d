"""The memory and the disk that tables take, and give back."""

import numpy as np
import pytest

import stepwell
from stepwell import Rows, Table
from tests.python.waiting import eventually
from tests.soak import usage
from tests.tables.jobs import DIM, firsts, ones, open_counter, scanned, table_status

WIDE = 256
MANY = np.arange(40_000)  # 40 MiB of wide rows.
FEW = MANY[:400]


def noise(ids):
    return np.random.default_rng(0).standard_normal((len(ids), WIDE), "f")


def open_wide(client, **options):
    return client.open("m", tables={"t": Table(WIDE, stepwell.SGD(lr=1), **options)})


def disk_of(cluster):
    return sum(map(usage.disk, cluster.servers))


@pytest.mark.parametrize("how", ["deleted", "expired", "evicted", "dropped"])
@pytest.mark.parametrize(("shards", "device"), [(1, "cpu"), (1, "disk"), (3, "cpu")])
def test_rows_that_are_gone_give_back_memory_and_disk(new_cluster, shards, device, how):
    cluster = new_cluster(shards, durability="snapshot", snapshot_every="20ms").start()
    client = stepwell.connect(cluster.address, timeout=60)
    model = open_wide(client, device=device, expire_after=3 if how == "expired" else None)
    model.add({"w": [0]})
    model.step({"t": Rows(MANY, noise(MANY))})
    size = table_status(client, "m").bytes
    eventually(lambda: disk_of(cluster) > 0.9 * size)

    if how == "deleted":
        model.delete_rows("t", MANY[len(FEW) :])
    elif how == "evicted":
        model.alter_table("t", max_rows=2 * len(FEW))
    elif how == "dropped":
        model.drop_table("t")
    grads = {"w": [1]} if how == "dropped" else {"t": Rows(FEW, noise(FEW))}

    def has_shrunk():
        model.step(grads)
        memory = client.status("m").models["m"].memory_bytes if device == "cpu" else 0
        return max(memory, disk_of(cluster)) < size / 4

    eventually(has_shrunk)


def test_deleting_absent_ids_costs_nothing(any_client, name, device):
    with open_counter(any_client, name, device=device) as model:
        model.step({"t": ones(*range(100))})
        before = table_status(any_client, name)
        model.delete_rows("t", 100 + np.arange(200_000))
        after = table_status(any_client, name)
        assert (after.rows, after.bytes) == (before.rows, before.bytes)
        assert after.memory_bytes <= before.memory_bytes
        assert scanned(model, since=1) == ({}, set(), 1)


def test_a_bounded_table_forgets_the_rows_that_were_touched_longest_ago(any_client, name, device):
    with open_counter(any_client, name, device=device, table={"max_rows": 1000}) as model:
        for step in range(5):
            model.step({"t": ones(-1, *range(400 * step, 400 * step + 400))})
        kept = scanned(model)[0]
        assert 990 <= len(kept) <= 1000
        assert {-1, *range(1200, 2000)} < kept.keys() < {-1, *range(800, 2000)}
        assert firsts(model, -1, 0) == [-5, 0]
    assert table_status(any_client, name).evictions == 2001 - len(kept)


def test_a_table_that_outgrows_memory_is_refused_and_can_move_to_disk(mortal_server):
    client = stepwell.connect(mortal_server(memory_limit="128MiB").address, timeout=60)
    model, grads = open_wide(client), noise(range(2000))

    def grow():
        model.step({"t": Rows(2000 * model.global_step + np.arange(2000), grads)})

    with pytest.raises(stepwell.ResourceExhausted, match=r'"t".*disk'):
        while model.global_step < 100:
            grow()
    model = client.open("m")
    model.alter_table("t", device="disk")
    for _ in range(10):
        grow()
    assert table_status(client, "m").rows == 2000 * model.global_step


def test_a_table_that_no_longer_fits_still_opens(mortal_server):
    server = mortal_server()
    client = stepwell.connect(server.address, timeout=60)
    values = noise(MANY)
    with open_wide(client) as model:
        for part in range(3):
            model.load_rows("t", MANY + part * len(MANY), values)
    server.process.stop()
    server.start(memory_limit="128MiB")

    with client.open("m") as model:
        assert table_status(client, "m").device == "disk"
        model.delete_rows("t", np.arange(len(FEW), 3 * len(MANY)))
        model.alter_table("t", device="cpu")
        assert np.array_equal(model.lookup("t", FEW), values[: len(FEW)])
    status = table_status(client, "m")
    assert (status.device, status.rows) == ("cpu", len(FEW))


def files_with(cluster, secret):
    found = []
    for path in (path for folder in cluster.data_dirs for path in folder.rglob("*")):
        try:
            if secret in path.read_bytes():
                found.append(path)
        except (IsADirectoryError, FileNotFoundError):  # noqa: PERF203
            pass
    return found


@pytest.mark.parametrize("shards", [1, 3])
def test_a_purge_leaves_no_file_with_an_erased_row(new_cluster, shards, device):
    cluster = new_cluster(shards).start()
    client = stepwell.connect(cluster.address, timeout=60)
    values = np.random.default_rng(1).standard_normal((300, DIM), "f")
    early, late, kept = (values[at].tobytes() for at in (0, 200, 1))
    model = open_counter(client, "m", device=device, rows={"t": (range(100), values[:100])})
    client.checkpoint("m", "old")
    model.step({"t": Rows(range(100, 300), -values[100:])})
    model.load_rows("t", [200], values[[200]])
    client.edit("m").delete_rows("t", [0, 200])
    assert files_with(cluster, early)
    assert files_with(cluster, late)

    assert client.purge("m") == ["old"]
    assert not files_with(cluster, late)
    assert not files_with(cluster, (-values[200]).tobytes()), "its gradient is still there"
    assert firsts(client.read("m", checkpoint="old"), 0) == [values[0, 0]]
    assert client.purge("m", delete_checkpoints=True) == client.checkpoints("m") == []
    assert not files_with(cluster, early)
    assert files_with(cluster, kept)

    cluster.kill()
    cluster.start()
    values[[0, 200]] = 0
    assert np.array_equal(model.lookup("t", range(300)), values)
    assert scanned(model, since=1)[1] == {0, 200}, "a feed must still hear of the erasure"
