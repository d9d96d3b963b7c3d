import subprocess
from pathlib import Path

import pytest

ONE_STEP = Path(__file__).with_name("one_step.py")


@pytest.fixture
def assert_trains(server, name, tmp_path):
    """Checks that a Python takes a correct step, after importing any given modules in order."""

    def check(python, *modules):
        command = [python, "-I", ONE_STEP, server.address, name, *modules]
        output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
        assert output.splitlines()[-1] == "[0.5, 2.5]"

    return check
