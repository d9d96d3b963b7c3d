"""Models that between them store every kind of data of format 2.

A lap makes one change of each kind to each model. So when a snapshot comes between two laps, both
the records and the logs have every kind. The golden files were made by these laps, so change none
of their arithmetic. They draw no random numbers, since NumPy may change how it does that.
"""

import hashlib

import ml_dtypes
import numpy as np

import stepwell
from stepwell import Normal, Rows, Table
from stepwell._arrays import SPARSE
from stepwell._opening import open_request, take_seat
from stepwell._replica import Replica
from stepwell._top_k import TopK, take_largest
from stepwell._upload import Upload, optimizer_state_of
from stepwell.v1 import service_pb2 as pb
from tests.python.pushing import (
    SPREAD,
    attachment,
    contents,
    join,
    join_two,
    push,
    removal,
    together,
)

#: "dense" has a matrix for each of these, named after it.
OPTIMIZERS = (
    *("SGD", "Adam", "Adagrad", "RMSprop", "Lion", "FTRL", "Adadelta", "Adamax", "RAdam"),
    *("NAdam", "ASGD", "Rprop", "Adan", "LAMB", "Adafactor", "Muon"),
)
IDS = np.arange(-32, 32) * 0x0123_4567_89AB_CDEF
TABLES = {
    "memory": Table(3, init=Normal(1, seed=1)),
    "disk": Table(4, stepwell.RowwiseAdagrad(lr=0.1), device="disk", expire_after=3),
    "f16": Table(5, stepwell.Adagrad(lr=0.1), dtype="f16", max_rows=20),
    "bf16": Table(5, dtype="bf16", device="disk"),
    "admitted": Table(2, stepwell.FTRL(lr=0.1, l1=0.01), admit_after=2),
    "bags": Table(16, stepwell.SGD(lr=0.5), init=None),
}


def wave(size, phase=0):
    """Multiples of 1/8 with a short period, which compress well. Its period is prime."""
    return ((np.arange(size, dtype="f") + phase) % 13 - 6) / 8


def spikes(lap):
    """A gradient with so few entries and distinct values that TopK sends it exactly."""
    gradient = np.zeros(SPREAD, "f")
    gradient[lap::1009], gradient[500 + lap :: 1009] = 1 + lap, -0.5
    return gradient


def version(lap):
    """What a lap publishes. Little changes between laps, so most of it travels as deltas."""
    weights = wave(3 * 2**19 + 5).astype(ml_dtypes.bfloat16)
    weights[lap::10_007] = lap + 2
    others = {"mask": np.arange(9) > lap, "bytes": np.arange(5, dtype="u1") + lap}
    return {"weights": weights, f"scale {lap}": np.full(2, lap / 3), **others}


def _dense(client, lap):
    """Two Sync workers, with every optimizer, buffers, cursors and attachments."""
    matrices = {kind: wave(6).reshape(2, 3) for kind in OPTIMIZERS}
    creation = {
        "optimizer": stepwell.AdamW(lr=0.1),
        "groups": [
            {"params": [kind], "optimizer": getattr(stepwell, kind)(lr=0.125)}
            for kind in OPTIMIZERS
        ],
        "buffers": {"mean": np.zeros(2, "f"), "count": np.int64(0)},
        "shares": {"twin": "small"},
        "clip": stepwell.ClipNorm(100),
        "attachments": [attachment("frozen", wave(70_000).tobytes(), parameter=True)],
    }
    params = {"large": wave(SPREAD), "small": wave(3), "twin": wave(3), **matrices}
    given = {"params": params, **creation} if lap == 0 else {"params": None}
    workers = join_two(client, "dense", run_id="golden", **given)

    def work(model):
        rank = int(model.worker)
        model.add({f"added {lap}": wave(2, lap), f"brief {lap}": wave(2)})
        grads = {name: value + lap + rank for name, value in model.params.items()}
        push(
            model,
            grads,
            buffers={"mean": wave(2, lap + rank), "count": np.int64(2**40 + lap + rank)},
            values={f"added {lap}": wave(2, 7)},
            attachments=[
                attachment("inline", b"lap %d" % lap, inline=True),
                attachment(f"blob {lap}", wave(100, lap).tobytes()),
                attachment("own", wave(50, lap + rank).tobytes(), worker=model.worker),
                *([removal(f"blob {lap - 2}")] if lap > 1 else []),
            ],
            weight=1 + 2 * rank,
        )
        push(model, veto=rank == 1)
        added, brief = (model._replica.by_name[f"{n} {lap}"].index for n in ("added", "brief"))
        renaming = {"index": added, "name": f"renamed {lap}", "aliases": [f"alias {lap}"]}
        push(
            model, {"small": wave(3, lap)}, amendments=[renaming, {"index": brief, "remove": True}]
        )
        push(model, cursor=b"worker %d after lap %d" % (rank, lap), between_steps=True)

    together(*(lambda model=model: work(model) for model in workers))
    workers[0]._let_go()
    workers[1].close()


def _tables(client, lap):
    """An Async worker under a schedule, with tables of every kind and a dense tensor on disk."""
    creation = {
        "params": {"mapped": wave(SPREAD)},
        "device": "disk",
        "tables": {n: t for n, t in TABLES.items() if t.device == "disk"},
        "optimizer": stepwell.Adam(lr=0.1),
        "schedule": stepwell.CosineLR(20, warmup=2),
    }
    seat = {"mode": stepwell.Async(max_ahead=1), "worker": "only"}
    if lap == 0:  # The other tables are added later, or they too would go to disk.
        client.open("tables", **creation, **seat).close()
    with client.open("tables", **seat) as model:
        model.add(tables=({} if lap else TABLES) | {f"lap {lap}": Table(2)})
        for turn in range(2):
            ids = IDS[(lap + turn) % 5 :: 2 + turn]
            names = [*TABLES, f"lap {lap}"]
            grads = {name: Rows(ids, model.lookup(name, ids) + lap + 1) for name in names}
            grads["bags"] = Rows(ids, wave(32, lap).reshape(2, 16), [0, 9], wave(len(ids)))
            model.step(grads | {"mapped": wave(SPREAD, lap)}, cursor=b"lap %d" % lap)
        model.step({"bags": Rows(IDS, wave(16, lap).reshape(1, 16), [0])})
        for name in ("memory", "bf16"):
            model.load_rows(name, IDS[lap : lap + 2], np.ones((2, TABLES[name].dim), "f"))
            model.delete_rows(name, deleted_ids(lap))
        model.alter_table("f16", max_rows=19 - lap)
        if lap:
            model.drop_table(f"lap {lap - 1}")


def deleted_ids(lap):
    return IDS[10 + 3 * lap :][:3]


def _sparse(client, lap):
    """An Elastic worker whose pushes are sparse."""
    options = {"optimizer": stepwell.SGD(lr=1), "mode": stepwell.Elastic(1, 1), "worker": "site"}
    connection, upload = client._connection, Upload({"w": np.zeros(SPREAD, "f")}, None, None)
    wait = connection.start_wait()
    seat = take_seat(connection, open_request("sparse", **options), upload, wait)
    with stepwell.Model(connection, seat, SPARSE, None, wait) as model:
        model.step({"w": take_largest(spikes(lap), TopK())})


def _restored(client, lap):
    """Each lap undoes a step, and so leaves a log of a new timeline."""
    with join(client, "restored", {"w": wave(3)}) as model:
        client.checkpoint("restored", f"before lap {lap}")
        model.step({"w": wave(3) + 100})
    client.restore("restored", f"before lap {lap}")
    with join(client, "restored") as model:
        model.step({"w": np.ones(3, "f")})


def run(client, lap):
    for change in (_dense, _tables, _sparse, _restored):
        change(client, lap)
    client.publish("published", version(lap))


def _digest(array):
    array = np.asarray(array)
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def _rows(reader, table):
    records = reader.get_rows(table, IDS)
    return {"values": records.values, "steps": records.steps, **records.state}


def describe(client, model, checkpoint=None):
    """A digest of each thing that the model holds, by name. It changes nothing."""
    reader, whole = client.read(model, checkpoint=checkpoint), Replica()
    request = pb.PullRequest(optimizer_state=True, job=True, encoding={"attachments": True})
    request.MergeFrom(reader._subject)
    reader._pull_into(whole, request, reader._begin())

    arrays = {**reader.params, **reader.buffers}
    for name, slots in optimizer_state_of(whole).items():
        arrays |= {f"{name}: {slot}": value for slot, value in slots.items()}
    for table in whole.tables:
        arrays |= {f"{table}: {part}": value for part, value in _rows(reader, table).items()}
    attached = [each.name for each in whole.header.attachments if not each.removed]
    for name, data in contents(reader, *attached).items():
        arrays[f"attachment {name}"] = np.frombuffer(data, "u1")

    job = whole.header.job
    return {name: _digest(array) for name, array in arrays.items()} | {
        "step": reader.global_step,
        "run id": job.run_id,
        "aliases": {n: list(e.spec.aliases) for n, e in whole.by_name.items() if e.spec.aliases},
        "workers": {each.name: [each.cursor.decode(), each.finished] for each in job.workers},
    }


def check_computed(client, lap):
    """Compares the values that need no server to predict, as they are after that lap."""
    laps = range(lap + 1)
    np.testing.assert_array_equal(client.read("sparse").params["w"], -sum(map(spikes, laps)))
    np.testing.assert_array_equal(client.read("restored").params["w"], wave(3) - len(laps))
    published = client.read("published").params
    assert {n: _digest(a) for n, a in published.items()} == {
        n: _digest(a) for n, a in version(lap).items()
    }
    for rank, model in enumerate(join_two(client, "dense", None, run_id="golden")):
        assert model.cursor == b"worker %d after lap %d" % (rank, lap)
        assert contents(model, "frozen", "inline", f"blob {lap}", own=["own"]) == {
            "frozen": wave(70_000).tobytes(),
            "inline": b"lap %d" % lap,
            f"blob {lap}": wave(100, lap).tobytes(),
            "own": wave(50, lap + rank).tobytes(),
        }
        model._let_go()
