"""The first release's files, from git."""

import subprocess

import pytest

from tests.docs.markdown import ROOT

RELEASE = "ab21bfb2f35fe99c048ae81798a5d9fe87eda970"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The docs and the Python client as they were released."""
    command = ["git", "archive", RELEASE, "README.md", "docs", "client/python"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, (
        "this test needs a clone with its history, which `git fetch --unshallow` gives:\n"
        + archive.stderr.decode()
    )
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
