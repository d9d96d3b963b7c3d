"""Three workers and two readers of one tiny model, which note all that they are told.

The model has the ledger of the kills campaign, which shows the pushes that made each step, and a
table with rows on every shard.
"""

import collections
import itertools
import random
import threading
import time
import zlib

import numpy as np

import stepwell
from tests.faults.ledger_worker import AMOUNT, WORKERS
from tests.python.waiting import PATIENCE, in_background
from tests.soak.kills_audit import Audit, read_history
from tests.soak.kills_worker import MODES
from tests.standbys.copies import found

PUSHES = 4096
IDS = np.arange(12)
#: A worker makes at most this many pushes beyond the last `allow`. That spares the processor, and
#: keeps the ledger from filling however long a failover takes.
_ALLOWANCE = 6


def row_gradient(push):
    return -AMOUNT * (1 + push % 97)


class Job:
    """It runs from construction until `finish`. `clients` has one for each transport."""

    def __init__(self, clients, name, mode, seed):
        self.name = name
        self.events = []
        #: The latest step that any worker or reader has been told of.
        self.latest = 0
        self._clients, self._mode, self._seed = clients, mode, seed
        self._sent = [0] * WORKERS
        self._applied = [0] * WORKERS
        self._limit = _ALLOWANCE
        self._lock = threading.Lock()
        self._ending = threading.Event()
        self._threads = [in_background(self._work, rank) for rank in range(WORKERS)]
        self._threads += [in_background(self._read, how) for how in clients]

    @property
    def is_full(self):
        return max(self._sent) * WORKERS > PUSHES * 2 // 3

    def allow(self):
        self._limit = max(self._sent) + _ALLOWANCE

    def await_progress(self):
        """Waits until each worker has had two more pushes applied, so one that began after now."""
        goals = [count + 2 for count in self._applied]

        def reached():
            self.allow()
            for thread in self._threads:
                assert not thread.done(), thread.result()
            return all(count >= goal for count, goal in zip(self._applied, goals, strict=True))

        found(reached)

    def first_step_sent_after(self, moment):
        """When the first push was acknowledged that had been sent after that moment."""
        return min(each["at"] for each in self.events if each.get("sent", 0) > moment)

    def finish(self):
        """Raises if anything is wrong, and otherwise returns counts."""
        self._ending.set()
        for thread in self._threads:
            thread.result(PATIENCE)
        with self._open(self._clients["tcp"], 0) as model:
            history = read_history(model)
            self._note("read", model, ledger=zlib.crc32(model.params["ledger"]))
            self._look_up(model)
        audit = Audit(self.events, history)
        audit.check_rollbacks("journal")
        counts = audit.check_replies()
        assert not counts["pushes kept whose worker never heard"]
        return counts + self._check_views(history) + collections.Counter(steps=len(history))

    def _open(self, client, rank):
        return client.open(
            self.name,
            {"ledger": np.zeros(PUSHES, "f")},
            optimizer=stepwell.SGD(lr=1),
            groups=[{"params": ["ledger"], "momentum": 1}],
            tables={"rows": stepwell.Table(2, init=None)},
            mode=MODES[self._mode],
            worker=rank,
        )

    def _note(self, kind, view, **facts):
        facts = {"generation": view.generation, "step": view.global_step, **facts}
        with self._lock:
            self.events.append({"kind": kind, "at": time.monotonic(), **facts})
            self.latest = max(self.latest, facts["step"])

    def _work(self, rank):
        dice = random.Random(f"{self._seed} {self.name} {rank}")
        with self._open(self._clients["tcp" if rank % 2 else "auto"], rank) as model:
            self._note("opened", model, rank=rank)
            while not self._ending.wait(dice.uniform(0, 0.06)):
                if self._sent[rank] < self._limit:
                    self._push(model, rank)

    def _push(self, model, rank):
        push = self._sent[rank] * WORKERS + rank
        self._sent[rank] += 1
        entry = np.zeros(PUSHES, "f")
        entry[push] = -AMOUNT
        rows = stepwell.Rows(IDS, np.full((len(IDS), 2), row_gradient(push), "f"))
        self._note("push", model, push=push)
        sent = time.monotonic()
        reply = model.step({"ledger": entry, "rows": rows})
        facts = {"push": push, "ledger": zlib.crc32(model.params["ledger"])}
        if reply.applied:
            ranks = [int(name) for name in reply.contributors]
            facts |= {"made": reply.global_step, "contributors": ranks, "sent": sent}
        self._note("applied" if reply.applied else "turned-away", model, **facts)
        self._applied[rank] += reply.applied

    def _read(self, transport):
        """One reader is woken by each step, to see it as early as can be. The other polls rows."""
        reader = self._clients[transport].read(self.name, wait=True)
        while not self._ending.wait(0.4 if transport == "auto" else 0.01):
            if transport == "auto":
                self._look_up(reader)
                continue
            floor = self.latest
            reader.pull(after=reader.global_step)
            assert reader.global_step >= floor, f"{reader} is behind step {floor}"
            self._note("read", reader, ledger=zlib.crc32(reader.params["ledger"]))

    def _look_up(self, view):
        floor = self.latest
        rows = view.get_rows("rows", IDS)
        step = max(0, np.unique(rows.steps).item())  # Every step touches every row.
        assert step >= floor, f"rows of step {step} came after step {floor} was known"
        self._note("looked-up", view, step=step, row=np.unique(rows.values).item())

    def _check_views(self, history):
        """Replays the history. Whatever anyone saw of a step must be what that step still is."""
        seen = collections.defaultdict(list)
        for event in self.events:
            seen[event["step"]].append(event)
        assert max(seen) <= len(history), f"step {max(seen)} was seen, and is gone"
        ledger, shares, row = np.zeros(PUSHES, "f"), np.zeros(PUSHES, "f"), 0
        for step, pushes in itertools.chain([(0, [])], history.items()):
            for push in pushes:
                shares[push] = AMOUNT / len(pushes)
                row -= row_gradient(push) / len(pushes)
            ledger += shares
            for event in seen[step]:
                for what, truth in {"ledger": zlib.crc32(ledger), "row": row}.items():
                    assert event.get(what, truth) == truth, f"{event} saw a step that was undone"
        reads = sum(event["kind"] in ("read", "looked-up") for event in self.events)
        return collections.Counter({"reads checked": reads})
