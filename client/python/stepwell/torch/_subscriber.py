"""`Subscriber`: keeps a module at exactly one version of a model, and moves it on when told to."""

import threading
import warnings
from typing import Any

from torch import nn

import stepwell
from stepwell._arguments import text
from stepwell.torch._download import Download
from stepwell.torch._downloader import Downloader
from stepwell.torch._weights import Weights
from stepwell.v1 import service_pb2


class Subscriber:
    """Loads the versions of a published model, or the steps of a trained one, into a module.

    The module's tensors keep their memory, and there is no second copy of them. Only `update` and
    `apply` write to them, so only those must not overlap a forward pass. Calls from several
    threads take turns.

    Args:
        module: It must have the model's names, shapes and types, but floats of 16 bits or more are
            cast as `load_state_dict` casts them. Nothing is loaded until the first `update`.
        name: The model's name on the server.
        address: As for `stepwell.connect`.
        **options: Those of `stepwell.connect`, such as `timeout` and `token`.
    """

    def __init__(
        self, module: nn.Module, name: str, *, address: str | None = None, **options: Any
    ) -> None:
        self._name, module = text("the model's name", name), Weights(module).survey.module
        self._connection = stepwell.connect(address, **options)._connection
        self._turn = threading.Lock()
        self._downloader = Downloader(self._connection, name, module)
        self._version: int | None = None
        self._fetched: Download | None = None  # Yet to be applied.
        # The version at which the workers had finished.
        self._final: service_pb2.Version | None = None
        self._has_warned = False

    @property
    def version(self) -> int | None:
        """The version or step that was last loaded, if any has been."""
        return self._version

    @property
    def finished(self) -> bool:
        """Whether the last fetch found that a trained model's workers had finished at `version`."""
        return self._final == self._downloader.header.version

    def update(self, wait: bool = True) -> int:
        """Loads the newest version, and returns it. It is `fetch` and `apply` in one."""
        with self._turn:
            self._fetch(wait)
            return self._apply()

    def fetch(self, wait: bool = True) -> int:
        """Gets the newest version ready for `apply`, and returns it. It only reads the module.

        With `wait`, it first waits for a version that has not been loaded, or until `finished`.
        Without, it raises `NotFound` if there is no version at all. Tensors that have been edited
        since they were loaded come whole. If the model does not match the module, it raises
        `InvalidArgument`. After any failure, what was fetched before can still be applied.
        """
        with self._turn:
            return self._fetch(wait)

    def apply(self) -> int:
        """Writes what was fetched into the module, if it has not yet, and returns `version`.

        It makes no call to the server, and writes all or nothing. If an edit since the fetch would
        survive it, it raises `InvalidArgument`, and the next fetch gets those tensors whole.
        """
        if self._fetched is None and self.version is not None:
            return self.version  # Without waiting for another thread's fetch to end.
        with self._turn:
            if (download := self._fetched) is not None:
                download.follow()
                if edited := download.wanting():
                    names = sorted(download.values[key].names[0] for key in edited)
                    raise stepwell.InvalidArgument(
                        f"the module's {names} have been edited since fetch(), so nothing was "
                        "written; fetch() again, which gets them whole"
                    )
            return self._apply()

    def __repr__(self) -> str:
        return f"<stepwell.torch.Subscriber {self._name!r}, version {self.version}>"

    def _fetch(self, patient: bool) -> int:
        downloader, wait = self._downloader, self._connection.start_wait()
        patient = bool(patient) and self._fetched is None
        listing = downloader.latest(wait, patient)
        latest = listing.version
        self._final = latest if listing.finished else None
        if self._fetched is None:
            if downloader.has(latest):
                return latest.step
        elif self._fetched.header.version == latest:
            self._fetched.follow()
            if not self._fetched.wanting():
                return latest.step

        download = downloader.download(latest, wait)
        self._warn_if_rounded(download)
        self._fetched, header = download, download.header
        self._final = header.version if header.finished else None
        return header.version.step

    def _apply(self) -> int:
        if (download := self._fetched) is not None:
            try:
                self._downloader.write(download)
            finally:
                if self._downloader.header is download.header:
                    self._version, self._fetched = download.header.version.step, None
        if self._version is None:
            raise stepwell.InvalidArgument("there is nothing to apply; call fetch() first")
        return self._version

    def _warn_if_rounded(self, download: Download) -> None:
        if self._has_warned:
            return
        for entry in (entry for entry in download.entries if entry.is_published):
            value = download.values[entry.index]
            for member in value.members:
                if member.is_parameter and value.is_rounded_in(member):
                    own, self._has_warned = member.value.dtype, True
                    warnings.warn(
                        f"{member.name!r} is published as {value.dtype}, and rounded to {own} "
                        "here, so it and any like it come whole in every update; give the "
                        f"Publisher dtype={own}",
                        stacklevel=4,
                    )
                    return
