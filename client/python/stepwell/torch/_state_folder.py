"""The files on a site's own disk that hold its state. Each is named by its digest."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

import stepwell
from stepwell._arrays import Array
from stepwell.v1 import service_pb2

StatePath = str | os.PathLike[str]

_REMEDY = "give DiLoCo another state_dir=, or state_on_server=True"


class StateRoot:
    """The folder that has a `StateFolder` for each seat."""

    def __init__(self, state_dir: StatePath | None) -> None:
        if state_dir is not None and not isinstance(state_dir, str | os.PathLike):
            raise stepwell.InvalidArgument(f"state_dir must be a path, not {state_dir!r}")
        path = _default_root() if state_dir is None else os.path.expanduser(state_dir)
        self._lacks_home = state_dir is None and not os.path.isabs(path)
        self.path = Path(path).absolute()

    def prepare(self) -> None:
        """Raises unless files can be written there."""
        if self._lacks_home:  # It would be a folder called "~", wherever the site is started.
            raise stepwell.InvalidArgument(
                f"this user has no home folder to keep the site's state in; set $HOME, or {_REMEDY}"
            )
        try:
            _make_folder(self.path)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise stepwell.InvalidArgument(
                f"cannot keep this site's state in {self.path} ({error}); {_REMEDY}"
            ) from None


class StateFolder:
    """One seat's files. Generations share them, since a restore brings back an earlier digest."""

    def __init__(self, root: StateRoot, session: service_pb2.Session) -> None:
        seat = xxh3_128(json.dumps([session.volume, session.model, session.worker]).encode())
        label = re.sub(r"[^\w-]", "_", session.model, flags=re.ASCII)[:64]
        self.path = root.path / f"{label}-{seat.hexdigest()}"
        # Only these files and this process's own are ever removed, since a process that takes over
        # the seat may be writing here.
        self._known = {each.name for each in self.path.glob("*")}

    def read(self, digest: bytes) -> Array:
        """Raises OSError if the file is missing or damaged."""
        path = self.path / digest.hex()
        contents = np.fromfile(path, np.uint8)
        if xxh3_128(contents.data).digest() != digest:
            raise OSError(f"{path} is damaged")
        return contents

    def write(self, parts: Iterable[Array]) -> bytes:
        """Returns the digest of the bytes, once they are durable."""
        digest = xxh3_128()
        try:
            _make_folder(self.path)
            descriptor, temporary = tempfile.mkstemp(dir=self.path)
            try:
                with open(descriptor, "wb") as file:
                    for part in parts:
                        digest.update(part.data)
                        file.write(part.data)
                    file.flush()
                    os.fsync(descriptor)
                self._known.add(digest.hexdigest())
                os.replace(temporary, self.path / digest.hexdigest())
            finally:
                Path(temporary).unlink(missing_ok=True)
            _sync_folder(self.path)
        except OSError as error:
            raise stepwell.ResourceExhausted(
                f"cannot write this site's state to {self.path} ({error}), so nothing was pushed; "
                f"make room, or {_REMEDY}"
            ) from None
        return digest.digest()

    def remove(self, digest: bytes) -> None:
        self._remove({digest.hex()})

    def keep_only(self, digest: bytes | None) -> None:
        self._remove(self._known - {digest.hex() if digest else ""})

    def _remove(self, names: set[str]) -> None:
        self._known -= names
        for name in names:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()


def _default_root() -> str:
    home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home):  # The XDG specification says to ignore a relative path.
        home = os.path.expanduser("~/.local/state")
    return os.path.join(home, "stepwell", "sites")


def _make_folder(path: Path) -> None:
    """Creates `path` and its parents, readable only by this user, and syncs each."""
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
