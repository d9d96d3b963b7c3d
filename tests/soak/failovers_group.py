"""One group of the failovers campaign. It must run in an empty network namespace.

Usage: failovers_group FOLDER SEED ARBITER SHARDS COPIES FAILOVERS
"""

import collections
import contextlib
import itertools
import json
import logging
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.network import bridged_links
from stepwell.v1 import service_pb2 as pb
from tests import arbiters
from tests.faults.job import ending
from tests.python.waiting import in_background
from tests.soak.failovers_job import Job
from tests.soak.kills_worker import MODES
from tests.standbys.copies import Copies

LEASE = 1  # Seconds. Copies ping and poll ten times in each, which is most of the campaign's work.
#: Two addresses of the bridge, so that a server can lose the way to one and keep the other.
CLIENTS, ARBITER = "198.51.100.1", "198.51.100.2"
_PATIENCE = 0.5  # For the answer of a deposed primary.
_NOBODY = "02:00:00:00:00:ff"
_FAULTS = ("a kill", "a wiped disk", "a freeze", "a one-way partition")


class Group:
    def __init__(self, copies, seed):
        self.counts = collections.Counter()
        self.pauses = []
        self._copies, self._seed = copies, seed
        self._dice = random.Random(seed)
        self._clients = {how: copies.connect(transport=how) for how in ("auto", "tcp")}
        self._client = self._clients["tcp"]
        self._cuts = []

    def play(self, failovers):
        """Trains one model after another, in each mode in turn, until that many have been made."""
        faults = itertools.cycle(_FAULTS)
        for number, mode in enumerate(itertools.cycle(MODES)):
            job = Job(self._clients, f"model-{number}", mode, self._seed)
            job.await_progress()
            goal = min(failovers, len(self.pauses) + 20)
            while len(self.pauses) < goal and not job.is_full:
                self._strike(job, next(faults))
            self.counts += job.finish()
            self._client.delete(job.name)
            if len(self.pauses) == failovers:
                return

    def _strike(self, job, fault):
        copies = self._copies
        shard = self._dice.choice([0, *copies.shards])
        if self._dice.random() < 0.1:
            self._cut_off_standby(job, shard)
        struck_at = 0

        def blow(primary):
            nonlocal struck_at
            if struck_at:
                self.counts["faults that found no standby in sync"] += 1
            job.allow()
            time.sleep(self._dice.uniform(0, 0.1))  # To land anywhere in a step.
            if fault == "a freeze":
                primary.freeze()
            elif fault == "a one-way partition":
                self._isolate(primary)
            else:
                primary.kill()
            struck_at = time.monotonic()

        victim = copies.fail_over(shard, blow, undo=self._heal)
        if fault == "a wiped disk":
            victim.wipe()
        job.await_progress()
        self.pauses.append(job.first_step_sent_after(struck_at) - struck_at)
        self.counts[f"failovers by {fault}"] += 1
        if victim.server and shard == 0:
            self._tempt(job, victim)
        self._heal()
        victim.revive()
        copies.await_in_sync(shard)
        self._check_servers(shard)

    def _isolate(self, primary):
        """It loses the arbiter, and its standbys one way or the other. Clients mostly reach it."""
        self._cut(primary, ARBITER)
        for standby in self._copies.of(primary.shard):
            if standby is not primary:
                source, target = self._dice.sample([primary, standby], 2)
                self._cut(source, target.link.host)
        if self._dice.random() < 0.25:
            self._cut(primary, CLIENTS)

    def _cut_off_standby(self, job, shard):
        """Both reach the arbiter, which lets just one of them go on."""
        source, target = self._dice.sample(self._copies.of(shard), 2)
        self._cut(source, target.link.host)
        job.await_progress()
        self._heal()
        self.counts["partitions between copies that both had the arbiter"] += 1

    def _cut(self, source, host):
        """Drops all that `source` sends to `host`, and tells neither."""
        self._change_neighbour(source, "replace", host, "lladdr", _NOBODY, "nud", "permanent")
        self._cuts.append((source, host))

    def _heal(self):
        while self._cuts:
            source, host = self._cuts.pop()
            self._change_neighbour(source, "delete", host)

    def _change_neighbour(self, source, verb, host, *details):
        with source.link.far_end():
            subprocess.run(["ip", "neighbour", verb, host, "dev", "far", *details], check=True)

    def _tempt(self, job, deposed):
        """Asks a lead that may not know of its successor for a read and a write, and thaws it."""
        floor, name = job.latest, f"asked-{len(self.pauses)}"
        pull = pb.PullRequest(model=job.name)
        keep = pb.CreateCheckpointRequest(model=job.name, name=name)
        read = in_background(deposed.call, "Pull", pull, pb.Update, _PATIENCE)
        write = in_background(deposed.call, "CreateCheckpoint", keep, pb.Checkpoint, _PATIENCE)
        time.sleep(0.03)  # So that the calls are the first thing that it sees.
        deposed.revive()
        # By now it may be the primary again, and then it is right to answer.
        if (update := read.result()) and update.HasField("header"):
            assert update.header.version.step >= floor, "a deposed primary served an old step"
        if write.result():
            kept = {each.name: each.global_step for each in self._client.checkpoints(job.name)}
            assert kept.get(name, -1) >= floor, "a deposed primary acknowledged a write"
        self.counts["deposed primaries asked to read and write"] += 1

    def _check_servers(self, shard):
        for copy in self._copies.of(shard):
            assert ending(copy.server.pid) is None, f"the server at {copy.address} ended"
            for figures in copy.replication().copies:
                assert figures.mismatches == 0, f"the state at {figures.address} differs"


@contextlib.contextmanager
def running_copies(folder, arbiter_kind, shards, copies):
    """Each server is on a link of its own."""
    with contextlib.ExitStack() as stack:
        links = stack.enter_context(bridged_links(shards * copies))
        subprocess.run(["ip", "address", "add", f"{ARBITER}/24", "dev", "switch"], check=True)
        arbiter = stack.enter_context(getattr(arbiters, arbiter_kind)(folder, host=ARBITER))
        os.environ |= arbiter.env
        addresses = [f"{link.host}:7450" for link in links]
        flags = {"lease": f"{LEASE}s", "snapshot_every": "1s", "insecure": True, **arbiter.flags}
        servers = Copies(folder, arbiter.url("soak"), shards, addresses=addresses, **flags)
        for copy, link in zip(servers.all, links, strict=True):
            copy.link = link
        yield stack.enter_context(servers).start()


def main(folder, seed, arbiter_kind, shards, copies, failovers):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers are stopped.
    logging.getLogger("stepwell").setLevel(logging.ERROR)
    with running_copies(folder, arbiter_kind, shards, copies) as servers:
        group = Group(servers, seed)
        try:
            group.play(failovers)
        except Exception:
            print(f"seed {seed}, at {time.strftime('%X')}, after {dict(group.counts)}")
            raise
    counts = group.counts + collections.Counter({f"failovers on {arbiter_kind}": failovers})
    (folder / "report.json").write_text(json.dumps({"counts": counts, "pauses": group.pauses}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
