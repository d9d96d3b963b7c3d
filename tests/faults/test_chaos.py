"""Seeded kills, freezes and partitions, often two at once, change no bit of a job."""

import collections
import contextlib
import os
import random
import signal
import time

import pytest

from tests.faults.job import ending
from tests.faults.network import isolated, partition, spread_cluster
from tests.faults.training import WORKERS
from tests.python.waiting import eventually, is_stopped

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("CHAOS_SEED", "1"))
PAUSE = 0.005
BRIEF = 0.3
LONG = 2.6  # Beyond the 2 s in which a follower must answer the lead's greeting.


class Faults:
    """Each method is a fault that lasts for a `with` block."""

    def __init__(self, job, worker_links):
        self._job = job
        self._cluster = job.cluster
        self._worker_links = worker_links

    @contextlib.contextmanager
    def kill_server(self, shard):
        assert ending(self._cluster.servers[shard].pid) is None
        self._cluster.kill(shard)
        yield
        self._cluster.start(shard)

    @contextlib.contextmanager
    def kill_worker(self, rank):
        assert ending(self._job.workers[rank].pid) is None
        self._job.kill(rank)
        yield
        self._job.start(rank, pause=PAUSE)

    def freeze_server(self, shard):
        return self._freeze(self._cluster.servers[shard].pid)

    def freeze_worker(self, rank):
        return self._freeze(self._job.workers[rank].pid)

    def cut_from_lead(self, shard):
        return partition([(self._cluster.links[0], self._cluster.links[shard])])

    def cut_from_worker(self, shard, rank):
        return partition([(self._worker_links[rank], self._cluster.links[shard])])

    @contextlib.contextmanager
    def _freeze(self, pid):
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: is_stopped(pid))
        yield
        os.kill(pid, signal.SIGCONT)


def schedule(dice):
    """Every kind of fault, in random order: how long each lasts, and which overlap."""

    def follower():
        return dice.choice([1, 2])

    def rank():
        return dice.randrange(WORKERS)

    def kill():
        return dice.choice(
            [("kill_server", 0), ("kill_server", follower()), ("kill_worker", rank())]
        )

    def cut():
        return dice.choice(
            [("cut_from_lead", follower()), ("cut_from_worker", dice.randrange(3), rank())]
        )

    episodes = [
        (BRIEF, [("kill_server", 0)]),
        (BRIEF, [("kill_server", follower())]),
        (BRIEF, [("kill_worker", rank())]),
        (BRIEF, [("kill_server", shard) for shard in range(3)]),
        (BRIEF, [("freeze_server", 0), ("kill_server", follower())]),
        (BRIEF, [("freeze_worker", rank()), ("kill_server", dice.randrange(3))]),
        (BRIEF, [("cut_from_worker", 0, rank())]),
        (BRIEF, [cut(), kill()]),
        (BRIEF, [cut(), kill()]),
        (LONG, [("cut_from_lead", follower())]),
        (LONG, [("cut_from_worker", follower(), rank())]),
        (LONG, [("freeze_server", follower()), ("kill_worker", rank())]),
    ]
    dice.shuffle(episodes)
    return episodes


@pytest.mark.parametrize("durability", ["journal", "snapshot"])
@isolated
def test_random_faults_change_no_bit(tmp_path, new_job, durability):
    dice = random.Random(f"{SEED} {durability}")
    flags = {"durability": durability, "snapshot_every": "200ms"}
    with spread_cluster(tmp_path, WORKERS, **flags) as (cluster, worker_links):
        job = new_job(cluster, worker_links).start(pause=PAUSE)
        faults, counts = Faults(job, worker_links), collections.Counter()
        for seconds, together in schedule(dice):
            job.await_progress()
            time.sleep(dice.uniform(0, 0.05))  # To land anywhere in a step.
            print(f"{time.strftime('%X')} step {job.furthest()}: {together} for {seconds} s")
            # The last fault to begin ends first, so what was killed restarts into the other.
            with contextlib.ExitStack() as stack:
                for kind, *target in together:
                    stack.enter_context(getattr(faults, kind)(*target))
                    counts[kind] += 1
                before = job.furthest()
                time.sleep(seconds)
                assert job.furthest() <= before + 1, "the fault did not hold the job up"

        # A lead that starts while a follower is out of reach has to give up on a greeting.
        with faults.cut_from_lead(dice.choice([1, 2])):
            with faults.kill_server(0):
                counts.update(["cut_from_lead", "kill_server"])
            time.sleep(LONG)
        job.finish()

    print(dict(counts), f"in {job.furthest()} steps")
    assert counts.keys() == {name for name in vars(Faults) if not name.startswith("_")}
    assert bool(job.said("rolled-back")) == (durability == "snapshot")
