"""A job in Elastic or Async whose model shows which pushes were applied, and how often.

`run(cluster, folder, mode, seed, kills)` is all that a longer soak needs.
"""

import collections
import os
import random
import subprocess
import sys
import time

import numpy as np

import stepwell
from tests.faults.job import ROOT, ending, reopen
from tests.faults.ledger_worker import AMOUNT, MODEL, SHAPE, WORKERS, column
from tests.python.waiting import PATIENCE, eventually


def run(cluster, folder, mode, seed, kills):
    """Strikes a running cluster and the workers that many times. Returns counts of events."""
    dice = random.Random(f"{seed} {mode}")
    job = LedgerJob(cluster, folder, mode)
    shards = range(len(cluster.servers))
    try:
        job.start(range(WORKERS))
        for number in range(kills):
            job.await_progress()
            time.sleep(dice.uniform(0, 0.03))  # To land anywhere in a step.
            one_shard, one_worker = [dice.choice(shards)], [dice.randrange(WORKERS)]
            blows = [([0], []), ([], one_worker), (one_shard, one_worker), (shards, range(WORKERS))]
            servers, workers = blows[number % len(blows)]
            job.kill(workers)
            if servers:
                cluster.kill(*servers)
                cluster.start()
            job.start(workers)
        job.await_progress()
        job.finish()
        return job.audit()
    finally:
        job.kill(range(WORKERS))


class LedgerJob:
    def __init__(self, cluster, folder, mode):
        self._cluster = cluster
        self._mode = mode
        self._workers = {}
        self._outputs = [folder / f"worker-{rank}" for rank in range(WORKERS)]
        for output in self._outputs:
            output.write_text("")

    def start(self, ranks):
        for rank in ranks:
            arguments = [self._cluster.address, self._mode, rank, self._count("push", rank)]
            with reopen(self._outputs[rank]) as output:
                self._workers[rank] = subprocess.Popen(
                    [sys.executable, "-m", "tests.faults.ledger_worker", *map(str, arguments)],
                    cwd=ROOT,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=output,
                )

    def kill(self, ranks):
        for worker in [self._workers.pop(rank) for rank in ranks if rank in self._workers]:
            worker.kill()
            worker.communicate()

    def await_progress(self, pushes=3):
        """Waits until each worker has had that many more applied."""
        goals = {rank: self._count("applied", rank) + pushes for rank in self._workers}

        def reached():
            for process in [*self._cluster.servers, *self._workers.values()]:
                assert ending(process.pid) is None, "a process ended by itself"
            return all(self._count("applied", rank) >= goal for rank, goal in goals.items())

        eventually(reached)

    def finish(self):
        for worker in self._workers.values():
            worker.stdin.close()
        while self._workers:
            assert self._workers.popitem()[1].wait(PATIENCE) == 0

    def audit(self):
        """Checks that the model is the sum of the pushes that replies and cursors acknowledged."""
        acknowledged = np.zeros(SHAPE[1])
        by_cursor_alone = set()  # Columns of unknown share, as no reply gave the round's size.
        counts = collections.Counter()
        for rank in range(WORKERS):
            committed, unanswered = -1, None
            for word, *numbers in self._lines(rank):
                counts[word] += 1
                if word == "applied":
                    acknowledged[column(rank, unanswered)] += AMOUNT / int(numbers[0])
                    committed = unanswered
                elif word == "opened":
                    if int(numbers[0]) == unanswered:
                        by_cursor_alone.add(column(rank, unanswered))
                        committed = unanswered
                    assert int(numbers[0]) == committed, f"worker {rank} got a wrong cursor"
                unanswered = int(numbers[0]) if word == "push" else None

        reader = stepwell.connect(self._cluster.address, timeout=PATIENCE).read(MODEL)
        ledger = reader.params["ledger"]
        assert reader.finished
        assert (ledger == ledger[0]).all(), "a push was applied in part"
        rest = ledger[0] - acknowledged
        assert set(np.flatnonzero(rest)) == by_cursor_alone, "a push was lost, repeated or made up"
        # Each step adds AMOUNT in all, which leaves the unknown shares no room to be wrong.
        assert (rest >= 0).all()
        assert ledger[0].sum(dtype=np.float64) == AMOUNT * reader.global_step
        return counts + collections.Counter({"applied-unanswered": len(by_cursor_alone)})

    def _lines(self, rank):
        return [line.split() for line in self._outputs[rank].read_text().split("\n")[:-1]]

    def _count(self, word, rank):
        return sum(line[0] == word for line in self._lines(rank))
