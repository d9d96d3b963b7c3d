"""Seeded runs of everything that can happen to a table, each checked against a dictionary."""

import copy
import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

import stepwell
from stepwell import Rows, Table
from tests.tables.dictionary import Dictionary
from tests.tables.jobs import IDS, scanned, table_status

DIM = 64
POOL = [*IDS[:300].tolist(), *range(300)]
OPTIONS = {
    "admit_after": [1, 1, 2, 3],
    "expire_after": [None, None, 4, 15, 40],
    "max_rows": [None, 10, 60, 150],
}
#: How often each thing happens, in a run. Their order is the seed's.
EVENTS = {
    "step": 70,
    "step_with_bags": 25,
    "idle": 3,
    "load": 12,
    "put": 6,
    "delete": 12,
    "alter": 14,
    "move": 2,
    "follow": 30,
    "checkpoint": 4,
    "read_checkpoint": 3,
    "restore": 2,
    "purge": 1,
    "kill": 3,
}


def as_rows(values):
    return np.array(list(values), "f").reshape(-1, 1).repeat(DIM, 1)


class Run:
    """Each of `EVENTS` is a method, which does the same to the table and to the dictionary."""

    def __init__(self, cluster, device, seed):
        self.cluster, self.device, self.chance = cluster, device, random.Random(seed)
        self.client = stepwell.connect(cluster.address, timeout=60)
        table = Table(DIM, stepwell.SGD(lr=1), None, device, cache_bytes=256 << 10)
        self.model = self.client.open("m", tables={"t": table})
        self.editor, self.reader = self.client.edit("m"), self.client.read("m")
        self.expected, self.checkpoints = Dictionary(), {}
        # A copy that follows the feed, its step, and the ids written at or after each step.
        self.served, self.served_step, self.written = {}, None, []
        self.was_restored = False
        self.seen = Counter()

    def some_ids(self, most):
        """The first of the pool are popular."""
        count = self.chance.randint(0, most)
        return [POOL[int(len(POOL) * self.chance.random() ** 2)] for _ in range(count)]

    def some_values(self, count):
        return [self.chance.randint(-3, 3) for _ in range(count)]

    def writer(self, ids):
        self.written.append((self.expected.step, ids))
        return self.chance.choice([self.model, self.editor])

    def step(self):
        ids = self.some_ids(30)
        grads = self.some_values(len(ids))
        self.push(Rows(ids, as_rows(grads)), grads)

    def step_with_bags(self):
        ids = self.some_ids(30)
        offsets = [0, *sorted(self.chance.randint(0, len(ids)) for _ in range(5))]
        grads, weights = self.some_values(len(offsets)), self.some_values(len(ids))
        each = np.repeat(grads, np.diff(offsets, append=len(ids))) * weights
        self.push(Rows(ids, as_rows(grads), offsets, weights), each.tolist())

    def push(self, rows, grads):
        summed = Counter()
        for id, grad in zip(rows.ids, grads, strict=True):
            summed[id] += grad
        self.written.append((self.expected.step, rows.ids))
        self.model.step({"t": rows})
        self.expected.push(summed)

    def idle(self):
        """Lets rows grow old enough to share an era, and then bounds the table."""
        self.change(expire_after=None, max_rows=None)
        for _ in range(8):
            self.step()
        for _ in range(70):
            self.model.skip()
            self.expected.push({})
        self.change(max_rows=max(1, len(self.expected.rows) - 10))
        self.seen["wide eras"] += len(self.expected.era) > 1

    def load(self):
        ids = self.some_ids(40)
        values = dict(zip(ids, self.some_values(len(ids)), strict=True))
        self.writer(ids).load_rows("t", list(values), as_rows(values.values()))
        self.expected.load(values)

    def put(self):
        ids = sorted(self.expected.rows.keys() & self.some_ids(60))
        values = self.some_values(len(ids))
        records = dataclasses.replace(self.editor.get_rows("t", ids), values=as_rows(values))
        self.writer(ids).put_rows("t", records)
        self.expected.put(dict(zip(ids, values, strict=True)))

    def delete(self):
        ids = self.some_ids(40)
        self.writer(ids).delete_rows("t", ids)
        self.expected.delete(ids)

    def alter(self):
        names = self.chance.sample(list(OPTIONS), self.chance.randint(1, 2))
        self.change(**{name: self.chance.choice(OPTIONS[name]) for name in names})

    def change(self, **options):
        self.writer([]).alter_table("t", **options)
        self.expected.alter(**options)

    def move(self):
        """To the other device for a step."""
        self.editor.alter_table("t", device="cpu" if self.device == "disk" else "disk")
        self.step()
        self.editor.alter_table("t", device=self.device)

    def follow(self):
        since = self.served_step
        if since is not None and (
            self.was_restored or since < table_status(self.client, "m").earliest_since
        ):
            with pytest.raises(stepwell.FeedBroken):
                scanned(self.reader, since=since)
            since = None
        changed, deleted, self.served_step = scanned(self.reader, since=since)
        if since is None:
            self.served, self.was_restored = {}, False
        else:
            assert changed.keys() <= {id for at, ids in self.written if at >= since for id in ids}
            self.seen["feeds"] += 1
            self.seen["deletions"] += len(deleted)
        self.served = {id: v for id, v in self.served.items() if id not in deleted} | changed
        assert (self.served, self.served_step) == (self.expected.values(), self.expected.step)

    def checkpoint(self):
        name = f"kept-{len(self.checkpoints)}"
        self.client.checkpoint("m", name)
        self.checkpoints[name] = copy.deepcopy(self.expected)

    def read_checkpoint(self):
        name, kept = self.chance.choice(list(self.checkpoints.items()))
        reader = self.client.read("m", checkpoint=name)
        check(reader, kept)
        assert scanned(reader) == (kept.values(), set(), kept.step)

    def restore(self):
        name, kept = self.chance.choice(list(self.checkpoints.items()))
        self.checkpoints[self.client.restore("m", name).saved_as] = self.expected
        self.expected, self.was_restored = copy.deepcopy(kept), True
        self.model = self.client.open("m")

    def purge(self):
        assert set(self.client.purge("m")) == self.checkpoints.keys()

    def kill(self):
        shards = range(len(self.cluster.addresses))
        self.cluster.kill(*self.chance.sample(shards, self.chance.randint(1, len(shards))))
        self.cluster.start()


def check(view, expected):
    records = view.get_rows("t", POOL)
    assert (records.values == records.values[:, :1]).all()
    found = zip(POOL, records.values[:, 0].tolist(), records.steps.tolist(), strict=True)
    assert {id: (value, step) for id, value, step in found if value or step >= 0} == expected.rows


def run_and_check(new_cluster, shards, device, seed):
    snapshot_every = "30ms" if seed % 2 else "1h"
    run = Run(new_cluster(shards, snapshot_every=snapshot_every).start(), device, seed)
    events = list(Counter(EVENTS).elements())
    run.chance.shuffle(events)
    for number, event in enumerate(["step", "checkpoint", *events, "follow"]):
        print(number, event, "at step", run.expected.step)
        evictions = run.expected.evictions
        getattr(run, event)()
        run.seen["evictions"] += run.expected.evictions > evictions
        check(run.model, run.expected)
    return run.seen


@pytest.mark.parametrize(
    ("shards", "device", "seed"), [(1, "cpu", 1), (1, "disk", 2), (3, "cpu", 4), (3, "disk", 3)]
)
def test_a_table_does_what_a_dictionary_does(new_cluster, shards, device, seed):
    seen = run_and_check(new_cluster, shards, device, seed)
    assert min(seen[each] for each in ("evictions", "wide eras", "deletions")) > 0
    assert seen["feeds"] > EVENTS["follow"] / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [5, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(6, 9))]
)
@pytest.mark.parametrize("shards", [1, 3])
def test_it_does_so_with_other_seeds(new_cluster, shards, device, seed):
    assert run_and_check(new_cluster, shards, device, seed)["feeds"]
