"""Running the Python in a page of the docs."""

import os
import subprocess
import sys
from pathlib import Path

import stepwell
from tests.docs.markdown import python_source


def run_page(page, folder, **variables):
    """Checks that the page's blocks run in `folder`, on a new server, with any more variables."""
    script = folder / f"{page.name}.py"
    script.write_text(python_source(page), "utf-8")
    programs = Path(os.environ["STEPWELL_SERVER"]).parent
    variables["PATH"] = f"{programs}{os.pathsep}{variables.get('PATH', os.environ['PATH'])}"

    with stepwell.serve() as server:
        result = subprocess.run(
            [sys.executable, script],
            cwd=folder,
            env=os.environ | {"STEPWELL_ADDRESS": server.address} | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )

    assert result.returncode == 0, f"the line numbers are the page's:\n{result.stderr}"
