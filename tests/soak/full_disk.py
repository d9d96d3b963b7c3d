"""A disk fills under a model with a table on it, and is then freed.

This module is also the program that runs in a mount namespace, where it has a small file system.
"""

import collections
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import stepwell
from tests.cluster import Cluster
from tests.faults.job import ROOT, ending
from tests.python.waiting import PATIENCE, eventually, in_background
from tests.soak.clients import connect
from tests.soak.reference import Reference, Workload, train
from tests.soak.usage import MIB

MODEL = "full"
#: In MiB. The server refuses pushes once it is within a snapshot and 32 MiB of the end.
ROOM_LEFT = (0, 1, 40, 60)
STEPS_WHILE_FULL = 400  # Enough to flush the table's working copy several times.


def fill(disk, room):
    """Leaves that many bytes free, and returns the file that takes the rest."""
    with (disk / "ballast").open("wb", buffering=0) as file:
        while (excess := shutil.disk_usage(disk).free - room) > 0:
            file.write(bytes(min(excess, MIB)))
    return disk / "ballast"


class Job:
    def __init__(self, disk, seed, durability):
        self.counts = collections.Counter()
        self._disk, self._durability = disk, durability
        self._workload = Workload(seed, rows=8000)
        self._reference = Reference(self._workload)
        flags = {"durability": durability, "snapshot_every": "500ms", "memory_limit": "96MiB"}
        self.cluster = Cluster(disk / durability, 1, **flags).start()
        self._client = connect(self.cluster.address)
        self._model = self._workload.open(self._client, MODEL)

    def train(self, steps):
        train(self._model, self._workload, self._reference, steps)

    def episode(self, room):
        """Leaves that many bytes free, trains until it is stopped, frees the disk and goes on."""
        ballast = fill(self._disk, room)
        training = in_background(self.train, STEPS_WHILE_FULL)
        eventually(lambda: training.done() or self._storage_error())
        if not training.done():
            ballast.unlink()
            self._restart()
            self._carry_on(lambda: training.result(PATIENCE))
            self.counts["stopped writing until a restart"] += 1
        elif isinstance(training.exception(), stepwell.ResourceExhausted):
            assert "disk" in str(training.exception()), training.exception()
            self._check_reads()
            self.counts["refused a push"] += 1
        else:
            training.result()
            self.counts["trained on"] += 1
        ballast.unlink(missing_ok=True)
        if self._storage_error():
            self._restart()
        self._carry_on(lambda: self.train(20))
        self._reference.check(self._model)

    def crash(self):
        self._restart()
        self._carry_on(lambda: self.train(1))
        self._reference.check(self._model)
        self._reference.check_state(self._model)

    def _check_reads(self):
        reader = self._client.read(MODEL)
        self._reference.check_params(reader)
        self._reference.check_rows(reader)

    def _storage_error(self):
        assert ending(self.cluster.servers[0].pid) is None, self.cluster.servers[0].log()
        return self._client.status().storage_error

    def _restart(self):
        self.cluster.kill()
        self.cluster.start()

    def _carry_on(self, action):
        try:
            action()
        except stepwell.RolledBack:
            assert self._durability == "snapshot"
            self._model = self._workload.open(self._client, MODEL)
            assert self._model.global_step <= self._reference.steps + 1
            self._reference = Reference(self._workload)
            for push in range(self._model.global_step):
                self._reference.step(push)


def start_without_room_for_every_table(disk):
    """Start-up rebuilds the working copy of each, though they need not all have had one at once."""
    ids, names = np.arange(20_000), "abcdef"
    values = np.ones((len(ids), 256), "f")
    options = {"tables": {"t": stepwell.Table(256, device="disk", cache_bytes=MIB)}}
    cluster = Cluster(disk / "tables", 1, memory_limit="128MiB")
    try:
        client = connect(cluster.start().address)
        for name in names:
            client.open(
                name, optimizer=stepwell.SGD(), rows={"t": (ids, values)}, **options
            ).close()
            # This makes it leave memory, and its working copy the disk.
            client.open(
                "dense", {"w": np.ones(26 * MIB // 4, "f")}, optimizer=stepwell.SGD()
            ).close()
        cluster.stop()
        fill(disk, 3 * values.nbytes)
        cluster.start()
        assert client.read(names[-1]).lookup("t", ids[::100]).min() == 1
    finally:
        cluster.kill()


def main(disk, seed, short):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True)
    dice, counts = random.Random(seed), {}
    for durability in ("journal",) if short else ("journal", "snapshot"):
        job = Job(disk, seed, durability)
        try:
            for room in [50] if short else dice.sample(ROOM_LEFT * 2, 2 * len(ROOM_LEFT)):
                job.train(dice.randrange(20, 100))
                job.episode(room * MIB)
            job.crash()
        except BaseException:
            print(job.cluster.servers[0].log()[-3000:], file=sys.stderr)
            raise
        finally:
            job.cluster.kill()
        job.cluster.wipe()
        assert job.counts.keys() - {"trained on"}, "the disk never filled"
        counts[f"full disk, {durability}"] = job.counts
    if not short:
        start_without_room_for_every_table(disk)
    print(json.dumps(counts))


def run(folder, seed, short):
    (folder / "disk").mkdir()
    command = ["unshare", "--mount", *(["--user", "--map-root-user"] if os.geteuid() else [])]
    command += [sys.executable, "-m", __name__, folder / "disk", str(seed), str(int(short))]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), bool(int(sys.argv[3])))
