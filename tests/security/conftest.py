import os
import subprocess
from pathlib import Path

import pytest

from tests.python.waiting import run_command
from tests.security.secrets import TOKENS, Authority


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """An authority that nobody has been told to trust."""
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture
def tokens_file(tmp_path):
    lines = [f"{token} {grant}" for grant, token in TOKENS.items()]
    (tmp_path / "tokens").write_text("\n".join(lines))
    return tmp_path / "tokens"


@pytest.fixture
def run_cli():
    """Runs the stepwell command, which is the C++ client, with variables such as token=."""

    def run(address, *arguments, **variables):
        program = Path(os.environ["STEPWELL_SERVER"]).with_name("stepwell")
        added = {f"STEPWELL_{name.upper()}": str(value) for name, value in variables.items()}
        command = [program, "--address", address, *map(str, arguments)]
        runner = subprocess.run if "--timeout" in arguments else run_command
        return runner(command, env=os.environ | added, capture_output=True, text=True)

    return run
