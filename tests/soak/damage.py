"""Damage to a data directory is survived or reported, and stays in the model that it hit."""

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

MODELS = ("busy", "idle")
CHECKPOINT = "early"
STEPS = 12
REPORT = re.compile("(?i)damaged|corrupt|missing|no such file|checksum|ends early|bytes instead of")
#: How each life of the sample's server ends, and which models train in it. A clean stop takes
#: snapshots. If the steps that a model took last go missing, no later frame shows the gap.
LIVES = [
    (signal.SIGTERM, ["busy", "idle"]),
    (signal.SIGKILL, ["busy"]),
    (signal.SIGKILL, ["idle"]),
    (signal.SIGKILL, ["busy"]),
]


class Sample:
    """A data directory of two models, with a checkpoint, snapshots and logs to replay."""

    def __init__(self, data_dir, seed):
        self._data_dir = data_dir
        self._workload = Workload(seed, rows=300)
        self._latest = {name: Reference(self._workload) for name in MODELS}
        self._folders = {}
        for ending, names in LIVES:
            with stepwell.serve(data_dir, snapshot_every="1h") as server:
                client = connect(server.address)
                if ending == signal.SIGTERM:
                    self._train(client, "busy")
                    client.checkpoint("busy", CHECKPOINT)
                    [self._early_record] = data_dir.glob("models/*/records/state-*")
                    self._early = copy.deepcopy(self._latest["busy"])
                for name in names:
                    self._train(client, name)
                os.kill(server.pid, ending)
            if ending == signal.SIGTERM:
                self._snapshots = copy.deepcopy(self._latest)

    def _train(self, client, name):
        train(self._workload.open(client, name), self._workload, self._latest[name], STEPS)
        status = client.status(name).models[name]
        assert status.journal_bytes > 0
        self._folders[name] = f"models/{status.generation}/"

    def copy_to(self, data_dir):
        """With its hard links, so that damage reaches every record that shares a file."""
        shutil.rmtree(data_dir, ignore_errors=True)
        subprocess.run(["cp", "-a", self._data_dir, data_dir], check=True)

    def judge(self, data_dir, hit=""):
        """Starts servers on a copy, in which the file `hit` is damaged.

        Each client is new, so it cannot be what notices a loss.
        """
        with started(data_dir) as address:
            if address is not None:
                lost = self._find_lost(connect(address), hit)
                if not lost:
                    return self._judge_checkpoints(connect(address), hit)
        if address is None:
            return self._judge_refusal(data_dir, hit)
        with started(data_dir) as address:
            assert address is not None, "a second start was refused"
            client = connect(address)
            assert self._find_lost(client, hit) == lost, "a second start hid a loss"
            return self._judge_quarantine(client, lost[0], hit)

    def _find_lost(self, client, hit):
        """Every model has the right bits, or is the one that was hit and is quarantined."""
        lost = []
        for name, reference in self._latest.items():
            try:
                self._check(client, name, reference)
            except stepwell.StateLost as error:
                assert hit.startswith(self._folders[name]), f"{name} is not damaged: {error}"
                assert "/checkpoints/" not in hit and REPORT.search(str(error)), error
                lost.append(name)
            problem = client.status(name).models[name].problem
            assert REPORT.search(problem) if name in lost else not problem, f"{name}: {problem!r}"
        return lost

    def _judge_refusal(self, data_dir, hit):
        assert hit == "label", log_of(data_dir)
        with started(data_dir) as address:
            assert address is None, "a second start hid what the first reported"
        assert re.search('"label" is damaged.*remove it', log_of(data_dir)), log_of(data_dir)
        (data_dir / "label").unlink()
        assert self.judge(data_dir) == "recovered"
        return "refused to start, and named a way out"

    def _judge_checkpoints(self, client, hit):
        [name] = [checkpoint.name for checkpoint in client.checkpoints("busy")]
        assert not client.checkpoints("idle")
        assert name == CHECKPOINT or name == f"damaged-{hit.partition('/checkpoints/')[2]}", name
        if self._restores(client, "busy", name, self._early):
            return "recovered"
        assert "/checkpoints/" in hit or self._is_in_checkpoint(hit)
        self._check(client, "busy", self._latest["busy"])
        return "reported the checkpoint lost"

    def _judge_quarantine(self, client, name, hit):
        """The other model trains on, and this one goes back to what is sound, or is deleted."""
        [other] = set(MODELS) - {name}
        self._train_on(client, other, self._latest[other])
        if other == "busy":
            assert self._restores(client, other, CHECKPOINT, self._early)

        names = [checkpoint.name for checkpoint in client.checkpoints(name)]
        kept = {n: self._snapshots[name] for n in names if n.startswith("before-damage-")}
        assert kept or "/records/" in hit, "the sound snapshot is out of reach"
        ways_back = kept | ({CHECKPOINT: self._early} if name == "busy" else {})
        assert sorted(names) == sorted(ways_back), names
        restored = [n for n, state in ways_back.items() if self._restores(client, name, n, state)]
        assert kept.keys() <= set(restored), "a damaged snapshot was kept"
        assert len(restored) == len(ways_back) or self._is_in_checkpoint(hit), (
            "a checkpoint was lost"
        )
        if restored:
            assert not client.status(name).models[name].problem
            self._train_on(client, name, ways_back[restored[-1]])
            return "quarantined, then restored"
        client.delete(name)
        assert list(client.status().models) == [other]
        return "quarantined, then deleted"

    def _is_in_checkpoint(self, hit):
        return any(map((self._data_dir / hit).samefile, self._early_record.iterdir()))

    def _restores(self, client, name, checkpoint, reference):
        try:
            client.restore(name, checkpoint)
        except stepwell.StateLost:
            return False
        self._check(client, name, reference)
        return True

    def _train_on(self, client, name, reference):
        reference = copy.deepcopy(reference)
        train(client.open(name), self._workload, reference, steps=1)
        self._check(client, name, reference)

    def _check(self, client, name, reference):
        model = client.open(name)
        reference.check(model)
        reference.check_state(model)
        assert model.cursor == b"%d" % (reference.steps - 1)


def log_of(data_dir):
    return data_dir.with_name("log").read_text(errors="replace")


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
                assert server.poll() is None, log_of(data_dir)
            else:
                reason = log_of(data_dir)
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


def blank(path, offset, dice):
    """All of it, and so both copies in a file that has two."""
    path.write_bytes(bytes(path.stat().st_size))


def remove(path, offset, dice):
    path.unlink()


#: The files of each kind, and a harm for them besides flips and truncations. Removing an entry is
#: how the server itself deletes a model or a checkpoint, so that is no damage.
TARGETS = {
    "log": ("models/*/logs/*/*", remove),
    "table file": ("models/*/records/state-*/*.sst", remove),
    "record's contents": ("models/*/records/state-*/contents", remove),
    "model's entry": ("models/*/entry", blank),
    "checkpoint's entry": ("models/*/checkpoints/*", blank),
    "label": ("label", blank),
}


def choose_offset(path, dice):
    """Headers, indexes and footers are small, so the ends of a file get more than their share.

    The room that a log has reserved gets none.
    """
    size = len(path.read_bytes().rstrip(b"\0"))
    near = min(size, dice.choice([64, 2048]))
    return dice.choice(
        [dice.randrange(size), dice.randrange(near), size - 1 - dice.randrange(near)]
    )


def run(folder, seed, short):
    sample, dice = Sample(folder / "sample", seed), random.Random(seed)
    victim = folder / "victim"
    sample.copy_to(victim)
    assert sample.judge(victim) == "recovered"
    outcomes = collections.defaultdict(collections.Counter)
    for target, (pattern, worst) in TARGETS.items():
        for harm in [flip, flip, truncate] * (1 if short else 25) + [worst] * (1 if short else 10):
            sample.copy_to(victim)
            path = dice.choice([p for p in sorted(victim.glob(pattern)) if p.stat().st_size])
            hit, size = str(path.relative_to(victim)), path.stat().st_size
            offset = choose_offset(path, dice)
            harm(path, offset, dice)
            try:
                outcomes[f"{harm.__name__} {target}"][sample.judge(victim, hit)] += 1
            except (AssertionError, stepwell.Error) as error:
                what = f"{harm.__name__} {hit} at {offset} of {size}"
                raise AssertionError(f"{what}\n{log_of(victim)[-2000:]}") from error
    counts = {what: dict(outcome) for what, outcome in outcomes.items()}
    return counts | full_disk.run(folder, seed, short)
