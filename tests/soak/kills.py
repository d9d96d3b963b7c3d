"""SIGKILLs of servers and workers lose nothing acknowledged, repeat nothing and hang nobody."""

import collections
import itertools
import multiprocessing
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.cluster import Cluster
from tests.faults.job import ending
from tests.python.waiting import PATIENCE
from tests.soak import kills_worker
from tests.soak.clients import connect
from tests.soak.kills_audit import audit
from tests.soak.kills_worker import MODEL, MODES, WORKERS
from tests.soak.reference import Workload

ALL_JOBS = list(itertools.product(MODES, ("journal", "snapshot"), (1, 3)))
#: tests/faults has these modes and durabilities only without tables, or not together.
SHORT_JOBS = [("sync", "journal", 3), ("elastic", "snapshot", 1), ("async", "snapshot", 3)]
RANKS = range(WORKERS)
#: In full there are 80 jobs. A round makes 9.9 kills on average, so they make about 10,300.
REPEATS, ROUNDS, FEWEST_KILLS = 5, 13, 10_000
#: A server that has just started keeps a killed worker's seat for three seconds. In a job's first
#: rounds the new worker waits for that. In the rest it takes the seat over, which saves the wait.
PATIENT_ROUNDS = 2

# A fork of a process that has imported everything starts in a few milliseconds.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([kills_worker.__name__, "grpc._channel"])


class Job:
    """Three workers on a cluster, and the log that they share."""

    def __init__(self, folder, seed, mode, durability, shards):
        self.counts = collections.Counter()
        self._seed, self._mode, self._durability = seed, mode, durability
        self._dice = random.Random(f"{seed} {mode} {durability} {shards}")
        self._cluster = Cluster(folder, shards, durability=durability, snapshot_every="200ms")
        self._shards = range(shards)
        self._log, self._stop_file = folder / "log", folder / "stop"
        self._log.touch()
        self._events, self._bytes_read = [], 0
        self._tally = collections.Counter()  # Of events, by kind and rank.
        self._workers = {}
        self._generation = None  # As the status last gave it.

    def play(self, rounds):
        try:
            self._cluster.start()
            self._start(RANKS, takeover=False)
            self._await_progress()
            self._note_snapshot()
            for number in range(rounds):
                shard, rank = [self._dice.choice(self._shards)], [self._dice.choice(RANKS)]
                for shards, ranks in [([0], []), ([], rank), (shard, rank), (self._shards, RANKS)]:
                    self._strike(shards, ranks, takeover=number >= PATIENT_ROUNDS)
            self._finish()
        except Exception as error:
            logs = [server.log()[-2000:] for server in self._cluster.servers if server]
            raise AssertionError("\n".join(map(str, [*self._events[-12:], *logs]))) from error
        finally:
            self._kill(list(self._workers))
            self._cluster.kill()

    def _strike(self, shards, ranks, takeover):
        generation = self._generation
        time.sleep(self._dice.uniform(0, 0.05))  # To land anywhere in a step.
        self._check_alive()
        self._kill(ranks)
        self.counts["kills of workers"] += len(ranks)
        self._read_log()
        before = self._tally.copy()
        if shards:
            command = self._command_of(shards[0])
            self._cluster.kill(*shards)
            self.counts["kills of servers"] += len(shards)
            if self._dice.random() < 0.3:
                self._kill_while_starting(command)
            self._cluster.start()
        survivors = list(self._workers)
        self._start(ranks, takeover)
        self._await_progress()
        self._note_snapshot()

        # A follower whose snapshot was of the latest step has lost nothing, and needs no rollback.
        if self._generation == generation:
            assert self._durability == "journal" or 0 not in shards, "a crash went unnoticed"
        else:
            assert shards, "the kill of a worker rolled the job back"
            for rank in survivors:
                assert self._tally["rolled-back", rank] > before["rolled-back", rank]
            self.counts.update({"rollbacks": 1, "workers told RolledBack": len(survivors)})

    def _note_snapshot(self):
        """Logs the step that the server says it could return to, and notes the generation."""
        status = self._connect().status(MODEL).models[MODEL]
        facts = {"generation": status.generation, "step": status.snapshot_step}
        kills_worker.record(self._log, "snapshot", **facts)
        self._generation = status.generation

    def _command_of(self, shard):
        words = Path(f"/proc/{self._cluster.servers[shard].pid}/cmdline").read_text().split("\0")
        return [word for word in words if word and not word.startswith("--port-file")]

    def _kill_while_starting(self, command):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            time.sleep(self._dice.uniform(0, 0.15))
            server.kill()
            log = server.communicate()[1]
        assert server.returncode == -signal.SIGKILL, log
        self.counts["kills of servers that had just been started"] += 1

    def _finish(self):
        self._stop_file.touch()
        for worker in self._workers.values():
            worker.join(PATIENCE)
            assert worker.exitcode == 0, "a worker did not finish"
        self._read_log()
        workload = Workload(self._seed)
        with kills_worker.take_seat(self._connect(), workload, self._mode, 0) as model:
            self.counts += audit(self._events, workload, model, self._durability)

    def _connect(self):
        return connect(self._cluster.addresses[0])

    def _start(self, ranks, takeover):
        for rank in ranks:
            job = (self._cluster.address, self._mode, self._seed)
            life = (rank, self._tally["push", rank], takeover)
            arguments = (*job, *life, self._log, self._stop_file)
            self._workers[rank] = _forks.Process(target=kills_worker.main, args=arguments)
            self._workers[rank].start()

    def _kill(self, ranks):
        for rank in ranks:
            self._workers[rank].kill()
        for rank in ranks:
            self._workers.pop(rank).join()

    def _read_log(self):
        with self._log.open("rb") as log:
            log.seek(self._bytes_read)
            # At once, since iterating would give a line that is being written in two halves.
            *lines, _ = log.read().split(b"\n")
        self._bytes_read += sum(len(line) + 1 for line in lines)
        for event in map(kills_worker.parse, lines):
            self._events.append(event)
            self._tally[event["kind"], event.get("rank")] += 1

    def _check_alive(self):
        assert all(ending(server.pid) is None for server in self._cluster.servers), "a server ended"
        assert all(worker.is_alive() for worker in self._workers.values()), "a worker ended"

    def _await_progress(self):
        """Waits until each worker has had three more pushes applied."""
        self._read_log()
        before, deadline = self._tally.copy(), time.monotonic() + PATIENCE
        made = [0] * WORKERS
        while min(made) < 3:
            assert time.monotonic() < deadline, f"the workers made only {made} pushes"
            time.sleep(0.02)  # `eventually` polls so often that it would cost as much as the steps.
            self._check_alive()
            self._read_log()
            made = [self._tally["applied", rank] - before["applied", rank] for rank in RANKS]
            for rank in RANKS:
                rest_file = kills_worker.rest_file(self._log, rank)
                if made[rank] >= 3 and min(made) == 0:
                    rest_file.touch()
                else:
                    rest_file.unlink(missing_ok=True)


def play(folder, seed, rounds, settings):
    job = Job(folder, seed, *settings)
    try:
        job.play(rounds)
    except AssertionError as error:
        raise AssertionError(f"in the job {settings} with seed {seed}") from error
    shutil.rmtree(folder)
    return job.counts


def run(folder, seed, short):
    jobs, rounds = (SHORT_JOBS, 1) if short else (ALL_JOBS * REPEATS, ROUNDS)
    counts = collections.Counter(jobs=len(jobs))
    # Side by side, since a job mostly waits for restarts.
    with ProcessPoolExecutor(3 if short else 6, multiprocessing.get_context("spawn")) as pool:
        plays = [
            pool.submit(play, folder / str(number), 1000 * seed + number, rounds, settings)
            for number, settings in enumerate(jobs)
        ]
        try:
            for finished in as_completed(plays):
                counts += finished.result()
        finally:
            pool.shutdown(cancel_futures=True)
    kills = sum(count for what, count in counts.items() if what.startswith("kills"))
    assert short or kills >= FEWEST_KILLS, f"only {kills} kills"
    return {"kills": kills, **dict(sorted(counts.items()))}
