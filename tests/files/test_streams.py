"""A backup goes to standard output and comes back from standard input."""

import os
import pty
import subprocess

import numpy as np
import pytest

import stepwell
from tests.conformance.drivers import BIN
from tests.files.samples import WEIGHT
from tests.python.waiting import run_command


def run(server, *words, scratch="", **streams):
    """In a folder that not even root can write to, which is also the default `scratch`."""
    command = [BIN / "stepwell", "--address", server.address, *words]
    variables = os.environ | {"TMPDIR": str(scratch or "/proc")}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return run_command(command, cwd="/proc", env=variables, **streams)


@pytest.mark.parametrize("writable", [False, True])
def test_a_backup_needs_no_folder_to_write_in(server, cli, client, name, path, writable):
    model = client.open(
        name, {"w": WEIGHT}, tables={"t": stepwell.Table(3)}, optimizer=stepwell.Adam()
    )
    model.step({"w": WEIGHT, "t": stepwell.Rows([5], WEIGHT[1:])})
    scratch = path.parent if writable else ""
    backup = run(server, "export", name, "-", scratch=scratch)
    assert (backup.returncode, backup.stderr) == (0, f'exported step 1 of "{name}"\n'.encode())
    assert not list(path.parent.iterdir())
    cli("export", name, path)
    assert backup.stdout == path.read_bytes()

    cut = run(server, "import", f"{name}-twin", "-", input=backup.stdout[:-1], scratch=scratch)
    assert b"cut short" in cut.stderr
    run(server, "import", f"{name}-twin", "-", input=backup.stdout, scratch=scratch)
    twin = client.read(f"{name}-twin")
    np.testing.assert_array_equal(twin.params["w"], model.params["w"])
    np.testing.assert_array_equal(twin.lookup("t", [5]), model.lookup("t", [5]))


def test_the_backup_of_a_diverged_model_comes_with_a_warning(server, client, name):
    model = client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(lr=1e30))
    with pytest.raises(stepwell.Diverged):
        model.step({"w": np.full_like(WEIGHT, 1e18)})
    spoiled = run(server, "export", name, "-")
    assert (spoiled.returncode, b"has diverged" in spoiled.stderr) == (0, True)
    assert run(server, "import", f"{name}-twin", "-", input=spoiled.stdout).returncode == 1

    (kept,) = client.checkpoints(name)
    backup = run(server, "export", name, "-", "--checkpoint", kept.name)
    assert b"warning" not in backup.stderr
    assert run(server, "import", f"{name}-twin", "-", input=backup.stdout).returncode == 0


def test_a_full_disk_or_a_terminal_fails_the_backup(server, client, name):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD())
    with open("/dev/full", "wb") as full:
        failed = run(server, "export", name, "-", stdout=full)
    assert (failed.returncode, b"No space left" in failed.stderr) == (1, True)
    master, slave = pty.openpty()
    with open(master, "rb"), open(slave, "wb") as terminal:
        assert b"is a terminal" in run(server, "export", name, "-", stdout=terminal).stderr
