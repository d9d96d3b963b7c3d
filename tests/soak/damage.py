"""Damage to a data directory is survived or reported, and never gives wrong parameters."""

import collections
import contextlib
import copy
import os
import random
import re
import shutil
import signal
import subprocess

import stepwell
from tests.python.waiting import eventually
from tests.soak import full_disk
from tests.soak.clients import connect
from tests.soak.reference import Reference, Workload, train

CHECKPOINT = "early"
TARGETS = {
    "log": "db/*.log",
    "table file": "db/*.sst",
    "segment": "journal/*",
    "manifest": "db/MANIFEST-*",
}
REPORT = re.compile("damaged|corrupt|missing|checksum|ends early", re.IGNORECASE)
#: How each life of the sample's server ends, and which models train in it. A clean stop takes
#: snapshots, and recovery moves the log's entries to a table file. If the steps that "idle" took
#: last go missing, no later entry shows the gap.
LIVES = [
    (signal.SIGTERM, ["busy", "idle"]),
    (signal.SIGKILL, ["busy"]),
    (signal.SIGKILL, ["idle"]),
    (signal.SIGKILL, ["busy"]),
]


class Sample:
    """A data directory with a checkpoint, snapshots, and journal entries in each kind of file."""

    def __init__(self, data_dir, seed):
        self.data_dir = data_dir
        self._workload = Workload(seed, rows=300)
        self._latest = {name: Reference(self._workload) for name in ("busy", "idle")}
        for ending, names in LIVES:
            with stepwell.serve(data_dir, snapshot_every="1h") as server:
                client = connect(server.address)
                if ending == signal.SIGTERM:
                    self._train(client, "busy")
                    client.checkpoint("busy", CHECKPOINT)
                    self._early = copy.deepcopy(self._latest["busy"])
                for name in names:
                    self._train(client, name)
                os.kill(server.pid, ending)

    def _train(self, client, name):
        train(self._workload.open(client, name), self._workload, self._latest[name], steps=12)
        assert client.status(name).models[name].journal_bytes > 0

    def judge(self, data_dir):
        """Starts a server on a copy. The client is new, so it cannot be what notices a loss."""
        with started(data_dir) as address:
            if address is not None:
                return self._judge_server(connect(address))
        with started(data_dir) as address:
            assert address is None, "a second start hid what the first reported"
        return "refused to start"

    def _judge_server(self, client):
        for name, reference in self._latest.items():
            self._check(client, name, reference)
        assert [checkpoint.name for checkpoint in client.checkpoints("busy")] == [CHECKPOINT]
        try:
            client.restore("busy", CHECKPOINT)
        except stepwell.StateLost:
            self._check(client, "busy", self._latest["busy"])
            return "reported the checkpoint lost"
        self._check(client, "busy", self._early)
        return "recovered"

    def _check(self, client, name, reference):
        model = client.open(name)
        reference.check(model)
        reference.check_state(model)
        assert model.cursor == b"%d" % (reference.steps - 1)


@contextlib.contextmanager
def started(data_dir):
    """Yields a server's address, or None if it exits with an error. A crash is not a report."""
    ports, log = data_dir.with_name("ports"), data_dir.with_name("log")
    ports.unlink(missing_ok=True)
    command = [os.environ["STEPWELL_SERVER"], f"--data-dir={data_dir}", f"--port-file={ports}"]
    command += ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            eventually(lambda: ports.exists() or server.poll() is not None)
            if ports.exists():
                yield ports.read_text().split()[0]
            else:
                reason = log.read_text(errors="replace")
                assert server.returncode == 1 and REPORT.search(reason), reason
                yield None
        finally:
            server.kill()


def flip(path, offset, dice):
    contents = bytearray(path.read_bytes())
    contents[offset] ^= 1 << dice.randrange(8)
    path.write_bytes(contents)


def truncate(path, offset, dice):
    os.truncate(path, offset)


def choose_offset(size, dice):
    """Headers, indexes and footers are small, so the ends of a file get more than their share."""
    near = min(size, dice.choice([64, 2048]))
    return dice.choice(
        [dice.randrange(size), dice.randrange(near), size - 1 - dice.randrange(near)]
    )


def run(folder, seed, short):
    sample, dice = Sample(folder / "sample", seed), random.Random(seed)
    victim = folder / "victim"
    assert sample.judge(shutil.copytree(sample.data_dir, victim)) == "recovered"
    outcomes = collections.defaultdict(collections.Counter)
    for target, pattern in TARGETS.items():
        for harm in [flip, flip, truncate] * (1 if short else 25):
            shutil.rmtree(victim)
            shutil.copytree(sample.data_dir, victim)
            path = dice.choice([p for p in sorted(victim.glob(pattern)) if p.stat().st_size])
            size = path.stat().st_size
            offset = choose_offset(size, dice)
            harm(path, offset, dice)
            try:
                outcomes[f"{harm.__name__} {target}"][sample.judge(victim)] += 1
            except (AssertionError, stepwell.Error) as error:
                what = f"{harm.__name__} {path.relative_to(victim)} at {offset} of {size}"
                raise AssertionError(what) from error
    counts = {what: dict(outcome) for what, outcome in outcomes.items()}
    return counts | full_disk.run(folder, seed, short)
