"""Seeded work on tables, and ways to compare its results."""

import numpy as np

import stepwell
from stepwell import Rows, Table

DIM = 8
#: A few hundred rows of this width fill the cache, so most are written back and read again.
WIDE, SMALL_CACHE = 128, 256 << 10
#: Scattered over all 64 bits.
IDS = np.random.default_rng(0).integers(-(2**63), 2**63, 2000)


def batch(step, worker=0, count=200, dim=DIM):
    """Places in IDS, with duplicates, and a gradient for each."""
    random = np.random.default_rng([step, worker])
    return random.integers(len(IDS), size=count), random.standard_normal((count, dim), "f")


def ones(*ids, dim=DIM):
    return Rows(np.array(ids, np.int64), np.ones((len(ids), dim), "f"))


def open_counter(client, name, *, table=None, **options):
    """Its table "t" starts at zero, and each step takes away the gradient. `table` has options."""
    tables = {"t": Table(DIM, stepwell.SGD(lr=1), init=None, **table or {})}
    return client.open(name, tables=tables, **options)


def firsts(view, *ids):
    return view.lookup("t", ids)[:, 0].tolist()


def open_mixed(client, name, device, **options):
    """A model with a parameter and three tables, which between them use most options."""
    cache = {"cache_bytes": SMALL_CACHE} if device == "disk" else {}
    tables = {
        "shared": Table(WIDE, **cache),
        "rowwise": Table(WIDE, stepwell.RowwiseAdagrad(lr=0.1), expire_after=6, **cache),
        "ftrl": Table(WIDE, stepwell.FTRL(lr=0.1, l1=0.01), admit_after=2, **cache),
    }
    return client.open(
        name,
        {"w": np.ones(WIDE, "f")},
        optimizer=stepwell.Adam(lr=0.01),
        tables=tables,
        device=device,
        clip=stepwell.ClipNorm(20),
        **options,
    )


def train_mixed(model, until, before_push=lambda step: None):
    """The gradients depend on what is looked up, so a wrong lookup changes the result."""
    while (step := model.global_step) < until:
        places, noise = batch(step, int(model.worker), dim=WIDE)
        ids = IDS[places]
        rows = model.lookup(dict.fromkeys(("shared", "rowwise", "ftrl"), ids))
        grads = {table: Rows(ids, noise + values) for table, values in rows.items()}
        before_push(step)
        model.step(grads | {"w": model.params["w"] * noise[0]})


def bits_of_mixed(view):
    """All the values and state, as bytes by name."""
    bits = {"w": view.params["w"].tobytes()}
    for table in ("shared", "rowwise", "ftrl"):
        records = view.get_rows(table, IDS)
        for part, array in {
            "values": records.values,
            "steps": records.steps,
            **records.state,
        }.items():
            bits[f"{table}.{part}"] = array.tobytes()
    return bits


def scanned(view, table="t", since=None, **options):
    """A whole scan: the first value of each row by its id, the deleted ids, and the step."""
    batches = list(view.scan(table, since, **options))
    ids = [id for batch in batches for id in batch.ids.tolist()]
    deleted = [id for batch in batches for id in batch.deleted.tolist()]
    assert len({*ids, *deleted}) == len(ids) + len(deleted), "an id came twice"
    ((step, _),) = {(batch.global_step, batch.generation) for batch in batches}
    values = [value for batch in batches for value in batch.values[:, 0].tolist()]
    return dict(zip(ids, values, strict=True)), set(deleted), step


def table_status(client, name, table="t"):
    return client.status(name).models[name].tables[table]
