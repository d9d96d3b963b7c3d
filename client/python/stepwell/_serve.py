"""A server of one's own, for notebooks, tests and single machines."""

import atexit
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stepwell._errors import Unavailable

# A shell script that stops the server and removes its folder when its input ends, which happens
# however Python dies.
_GUARD = """
read -r _
kill "$1"
for _ in $(seq 600); do kill -0 "$1" && sleep 0.1; done
rm -rf "$2"
"""


def serve(data_dir: str | os.PathLike[str] | None = None, **flags: object) -> "Server":
    """Runs stepwell-server on free loopback ports, and returns once it is ready.

    The program is $STEPWELL_SERVER, or else that of the `stepwell_server` wheel, or else the one on
    PATH or beside Python.

    Args:
        data_dir: Where it keeps its models. Default: a temporary folder that goes with the server.
        **flags: Its other flags, with underscores for dashes: `durability="snapshot"`. One that
            is None is left out.
    """
    return Server(data_dir, flags)


def _find_program() -> str:
    folders = [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    if chosen := os.environ.get("STEPWELL_SERVER"):
        problem = f"STEPWELL_SERVER is {chosen!r}, which is not a program"
    else:
        folders = _wheel_folders() + folders
        problem = (
            "stepwell-server is not installed. In a clone of Stepwell, run `scripts/wheels` and "
            f"then `{sys.executable} -m pip install dist/stepwell_server-*.whl`. If you have the "
            "program already, put it on PATH or name it in STEPWELL_SERVER"
        )
    program = shutil.which(chosen or "stepwell-server", path=os.pathsep.join(folders))
    if program is None:
        raise Unavailable(problem)
    return program


def _wheel_folders() -> list[str]:
    """Where the `stepwell_server` wheel keeps its programs, if it is installed."""
    # It is not imported, since a user's own script may have this name.
    package = importlib.util.find_spec("stepwell_server")
    locations = package.submodule_search_locations if package else None
    return [os.path.join(location, "bin") for location in locations or []]


class Server:
    """A running stepwell-server, from `serve`. It stops on leaving `with`, or with Python."""

    def __init__(self, data_dir: str | os.PathLike[str] | None, flags: dict[str, object]) -> None:
        program = _find_program()
        self._owner = os.getpid()
        self._scratch = Path(tempfile.mkdtemp(prefix="stepwell-"))
        self.data_dir = Path(data_dir) if data_dir is not None else self._scratch / "data"
        self._log = self._scratch / "log"
        ports = self._scratch / "ports"
        given = {name: value for name, value in flags.items() if value is not None}
        flags = {"listen": "127.0.0.1:0", "admin": "127.0.0.1:0", **given}
        flags |= {"data_dir": self.data_dir, "port_file": ports}
        command = [program, *(f"--{k.replace('_', '-')}={value}" for k, value in flags.items())]
        # STEPWELL_INSECURE is meant for clients here. A server would take it as permission to let
        # anyone in.
        variables = {k: v for k, v in os.environ.items() if k != "STEPWELL_INSECURE"}
        with self._log.open("wb") as log:
            # In a session of its own, so that Ctrl-C interrupts the training and not the server.
            self._process = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "stepwell-guard", str(self.pid), self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        atexit.register(self.stop)
        try:
            while not ports.exists():
                if self._process.poll() is not None:
                    raise Unavailable(f"stepwell-server did not start: {self.log().strip()}")
                time.sleep(0.01)
        except BaseException:
            self.stop()
            raise
        #: HOST:PORT for `connect`, and HOST:PORT of the metrics and probes.
        self.address, self.admin_address = ports.read_text("utf-8").split()

    @property
    def pid(self) -> int:
        """The server's process id."""
        return self._process.pid

    def log(self) -> str:
        """Returns what the server has logged. The log is gone after `stop`."""
        return self._log.read_text("utf-8", "replace")

    def stop(self) -> None:
        """Stops the server cleanly, and waits for it."""
        if os.getpid() == self._owner:  # And not a forked child.
            self._process.terminate()
            # End the guard first, before another process can get the server's id.
            with self._guard:
                self._guard.kill()
            self._process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)
            atexit.unregister(self.stop)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
