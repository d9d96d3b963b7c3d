"""The tutorial's own commands, typed into one shell, end on the hash that it promises."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import stepwell
from tests.cluster import private_address
from tests.docs.markdown import ROOT, python_source, shell_blocks
from tests.python.waiting import PATIENCE, eventually

TUTORIAL = ROOT / "docs/tutorial.md"
SHOW_STATUS = 'echo "<status $?>"'


class Terminal:
    """A shell in `folder` that finds Python and the server, as the tutorial's environment does."""

    def __init__(self, folder, address):
        programs = [Path(os.environ["STEPWELL_SERVER"]).parent, Path(sys.executable).parent]
        variables = {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "STEPWELL_LISTEN": address,
            "STEPWELL_ADMIN": "127.0.0.1:0",
            "STEPWELL_ADDRESS": address,
        }
        self._screen = folder / "screen"
        with self._screen.open("w") as screen:
            self._shell = subprocess.Popen(
                ["bash"],
                cwd=folder,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                text=True,
                start_new_session=True,
            )

    @property
    def text(self):
        return self._screen.read_text()

    def enter(self, commands):
        """Returns when the prompt would. That may be after 500 steps, each of them synced."""
        prompts = self.text.count("<prompt>")
        print(commands, "echo '<prompt>'", sep="\n", file=self._shell.stdin, flush=True)
        eventually(lambda: self.text.count("<prompt>") > prompts, 10 * PATIENCE)

    def close(self):
        """Ends the shell, and whatever it has left running."""
        with self._shell:
            os.killpg(self._shell.pid, signal.SIGKILL)
        print(self.text)  # For pytest to show if the test has failed.


@pytest.fixture
def address():
    return private_address()


@pytest.fixture
def terminal(tmp_path, address):
    (tmp_path / "train.py").write_text(python_source(TUTORIAL), "utf-8")
    with contextlib.closing(Terminal(tmp_path, address)) as opened:
        yield opened


def test_killing_the_server_and_a_worker_leaves_the_same_hash(terminal, address):
    # tests/packaging covers the first block, which builds and installs the wheels.
    _, start, calm, rough, kill_server, restart, kill_worker, finish, stop = shell_blocks(TUTORIAL)

    def step():
        models = client.status().models
        return models["rough"].global_step if "rough" in models else 0

    terminal.enter(start)
    client = stepwell.connect(address, timeout=PATIENCE)
    terminal.enter(calm)
    terminal.enter(rough)
    eventually(lambda: step() > 0)
    terminal.enter(kill_server + SHOW_STATUS)
    terminal.enter(restart)
    recovered = step()
    eventually(lambda: step() > recovered)
    terminal.enter(kill_worker + SHOW_STATUS)
    interrupted = step()
    terminal.enter(finish)
    assert 0 < recovered < interrupted < step()
    terminal.enter(stop)

    hashes = dict(re.findall(r"(\w+) ended with hash (\w{16})", terminal.text))
    assert hashes["rough"] == hashes["calm"]
    assert terminal.text.count(f"<status {128 + signal.SIGKILL}>") == 2
    assert "Traceback" not in terminal.text
