"""The short form of every campaign."""

import os
import subprocess
import sys

import pytest

from tests.faults.job import ROOT

pytestmark = pytest.mark.slow


def test_the_short_campaigns_pass():
    """In a process of their own, since they fork workers."""
    command = [sys.executable, "-m", "tests.soak", "--short"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}, check=True)
