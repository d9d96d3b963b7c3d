"""A real server on a disk that a test can shrink and enlarge."""

import contextlib
import os
import shlex
import shutil
import subprocess

import stepwell


@contextlib.contextmanager
def serve_on_small_disk(folder, monkeypatch, **flags):
    """Yields the server, and a function that leaves so many MiB of its disk free."""
    disk, wrapper = folder / "disk", folder / "server"
    disk.mkdir()
    program = os.environ["STEPWELL_SERVER"]
    script = f'mount -t tmpfs -o size=128m tmpfs {disk} && exec {program} "$@"'
    wrapper.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote(script)} sh "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("STEPWELL_SERVER", str(wrapper))

    with stepwell.serve(disk / "data", **flags) as server:

        def leave_free(mebibytes):
            size = shutil.disk_usage(f"/proc/{server.pid}/root{disk}").used + (mebibytes << 20)
            remount = ["mount", "-o", f"remount,size={size}", disk]
            subprocess.run(["nsenter", "-m", "-t", str(server.pid), *remount], check=True)

        yield server, leave_free
