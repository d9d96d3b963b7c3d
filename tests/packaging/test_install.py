"""The package as pip delivers it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path, PurePosixPath

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """Runs pip with nothing on PATH but git, so that it can find no compiler."""
    tools = tmp_path_factory.mktemp("tools")
    (tools / "git").symlink_to(shutil.which("git"))
    env = {key: value for key, value in os.environ.items() if key not in ("CC", "CXX")}

    def run(*args):
        command = [sys.executable, "-I", "-m", "pip", "--quiet", *args]
        subprocess.run(command, cwd=tools, env=env | {"PATH": str(tools)}, check=True, timeout=900)

    return run


@pytest.fixture(scope="module")
def wheel(pip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


@pytest.fixture
def python(tmp_path):
    """That of an empty virtual environment."""
    venv.create(tmp_path / "venv", symlinks=True)
    return tmp_path / "venv" / "bin" / "python"


def can_import(python, module):
    result = subprocess.run([python, "-I", "-c", f"import {module}"], capture_output=True)
    return result.returncode == 0


def test_the_wheel_is_pure_python_and_typed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {PurePosixPath(name) for name in archive.namelist() if ".dist-info/" not in name}

    assert wheel.name.endswith("-py3-none-any.whl")
    assert {file.parts[0] for file in files} == {"stepwell"}
    assert PurePosixPath("stepwell/torch/__init__.py") in files
    others = {str(file) for file in files if file.suffix not in (".py", ".pyi")}
    assert others == {"stepwell/py.typed"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_without_a_compiler_and_trains_without_pytorch(
    source, wheel, pip, python, assert_trains
):
    assert not can_import(python, "stepwell")

    # From git, pip takes the committed HEAD: this is what notices a file that was never added.
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    pip("--python", python, "install", "--no-compile", requirement)

    assert not can_import(python, "torch")
    assert_trains(python)
