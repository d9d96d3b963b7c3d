"""A snapshot that takes long holds up neither pushes nor the snapshots of other models."""

import contextlib
import fcntl
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE, eventually
from tests.small_disk import serve_on_small_disk
from tests.soak.usage import MIB

ONE = {"w": np.ones(4, "f4")}
DISK_MARGIN = 32  # In MiB, which the server always leaves free.


@contextlib.contextmanager
def next_snapshot_held(data_dir):
    """Stops the only model's next snapshot part way. Yields a test of whether it has got there.

    Once a snapshot has written its rows, it opens the last one's list of contents, to see which
    files they can share. A lease on that file makes the kernel hold the call, for up to 45 s.
    The last snapshot must have every change, or another may be under way.
    """
    (contents,) = data_dir.glob("models/*/records/state-*/contents")
    with contents.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The usual SIGIO would end this process.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK


def snapshot_step(client, name):
    return client.status(name).models[name].snapshot_step


def step_and_await_snapshot(client, name, model):
    step = model.step(ONE).global_step
    eventually(lambda: snapshot_step(client, name) == step)


@pytest.mark.parametrize("durability", ["journal", "snapshot"])
def test_one_models_snapshot_does_not_delay_anothers(durability):
    with stepwell.serve(durability=durability, snapshot_every="10ms") as server:
        client = stepwell.connect(server.address, timeout=PATIENCE)
        slow = client.open("slow", ONE, optimizer=stepwell.SGD())
        step_and_await_snapshot(client, "slow", slow)
        with next_snapshot_held(server.data_dir) as is_held:
            slow.step(ONE)
            eventually(is_held)

            quick = client.open("quick", ONE, optimizer=stepwell.SGD())
            for _ in range(3):
                step_and_await_snapshot(client, "quick", quick)
            assert snapshot_step(client, "slow") == 1
        eventually(lambda: snapshot_step(client, "slow") == 2)


@pytest.mark.slow
def test_pushes_go_on_while_a_snapshot_takes_the_room_that_was_kept_for_it(tmp_path, monkeypatch):
    size, spare = 16, 6  # In MiB: the table's, and what the disk has beyond its needs.
    ids = np.arange(size * MIB // 4096)
    rows = np.random.default_rng(0).integers(1 << 20, size=(len(ids), 1024)).astype("f4")
    with serve_on_small_disk(tmp_path, monkeypatch, snapshot_every="10ms") as (server, leave_free):
        data_dir = Path(f"/proc/{server.pid}/root{server.data_dir}")
        client = stepwell.connect(server.address, timeout=PATIENCE)
        sgd = stepwell.SGD(lr=1)
        tables = {"t": stepwell.Table(1024, sgd)}
        model = client.open("m", ONE, optimizer=sgd, tables=tables, rows={"t": (ids, rows)})
        step_and_await_snapshot(client, "m", model)
        leave_free(size + size + DISK_MARGIN + spare)  # A step of every row, and its snapshot.

        with next_snapshot_held(data_dir) as is_held:
            model.step({"t": stepwell.Rows(ids, np.ones_like(rows))})
            eventually(is_held)
            # It has taken its room, so a server that asked for that again would refuse a push.
            assert shutil.disk_usage(data_dir).free < (DISK_MARGIN + spare) * MIB

            for _ in range(10):
                model.step({"t": stepwell.Rows(ids[:1], np.ones_like(rows[:1]))})
            assert snapshot_step(client, "m") == 1

        eventually(lambda: snapshot_step(client, "m") == 12)
        assert "could not snapshot" not in server.log()
        np.testing.assert_array_equal(model.lookup("t", ids[:2]), rows[:2] - [[11], [1]])
