"""The launchers that pip puts on PATH for the programs in this package's `bin` folder."""

import os
import signal
import sys
from typing import NoReturn


def run_server() -> NoReturn:
    """Replaces this process with stepwell-server."""
    _become("stepwell-server")


def run_command() -> NoReturn:
    """Replaces this process with the stepwell command."""
    _become("stepwell")


def _become(name: str) -> NoReturn:
    # Python ignores these two signals, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin", name)
    os.execv(program, [program, *sys.argv[1:]])
