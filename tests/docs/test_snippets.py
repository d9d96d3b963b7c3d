"""The Python in the docs runs as it is written."""

import os
import subprocess
import sys

import pytest

import stepwell
from tests.docs.markdown import PAGES, ROOT, page_id, python_source


@pytest.mark.parametrize("page", [page for page in PAGES if python_source(page)], ids=page_id)
def test_a_pages_blocks_run_in_order(page, tmp_path):
    script = tmp_path / f"{page.name}.py"
    script.write_text(python_source(page), "utf-8")

    with stepwell.serve() as server:
        result = subprocess.run(
            [sys.executable, script],
            cwd=tmp_path,
            env=os.environ | {"STEPWELL_ADDRESS": server.address},
            capture_output=True,
            text=True,
            timeout=600,
        )

    assert result.returncode == 0, f"the line numbers are the page's:\n{result.stderr}"


def test_the_readme_shows_the_change_to_a_pytorch_script():
    assert "RemoteOptimizer(" in python_source(ROOT / "README.md")
