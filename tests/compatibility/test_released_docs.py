"""The Python in the first release's docs runs on today's server, with its client and today's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.markdown import ROOT, python_source
from tests.docs.running import run_page

pytestmark = pytest.mark.slow

PAGES = ["README.md", "docs/modes.md", "docs/python.md", "docs/pytorch.md", "docs/tables.md"]


@pytest.fixture(scope="module", params=["released", "current"])
def python_path(request, release):
    """A PYTHONPATH that is seen to give that client, and not the one that is installed."""
    folder = (release if request.param == "released" else ROOT) / "client" / "python"
    found = subprocess.check_output(
        [sys.executable, "-c", "import stepwell; print(stepwell.__file__)"],
        env=os.environ | {"PYTHONPATH": str(folder)},
        text=True,
    )
    assert Path(found.strip()).is_relative_to(folder)
    return str(folder)


@pytest.mark.parametrize("page", PAGES)
def test_a_released_pages_blocks_run_in_order(release, python_path, page, tmp_path):
    run_page(release / page, tmp_path, PYTHONPATH=python_path)


def test_no_released_page_with_python_is_left_out(release):
    pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
    assert [page for page in pages if python_source(page)] == [release / page for page in PAGES]
