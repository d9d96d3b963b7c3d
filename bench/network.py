"""Where a server runs: on loopback, or in a network namespace at the end of a slow link."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), "cannot change network namespace")


@contextlib.contextmanager
def _coming_back() -> Iterator[None]:
    with open("/proc/thread-self/ns/net", "rb") as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@dataclass(frozen=True)
class Link:
    host: str  # The address of the far end.
    namespace: int | None = None  # A descriptor of it.

    @contextlib.contextmanager
    def far_end(self) -> Iterator[None]:
        """Sockets and processes that this thread makes meanwhile are at the far end."""
        with _coming_back():
            if self.namespace is not None:
                _check(_libc.setns(self.namespace, _CLONE_NEWNET))
            yield


LOOPBACK = Link("127.0.0.1")


@contextlib.contextmanager
def shaped_link(rate: str) -> Iterator[Link]:
    """A veth pair to a new namespace, limited to `rate` each way. It goes with the namespace."""
    with _coming_back():
        _check(_libc.unshare(_CLONE_NEWNET))
        namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    link = Link("192.0.2.2", namespace)

    def bring_up(device: str, address: str) -> None:
        _run(f"ip address add {address}/30 dev {device}")
        _run(f"ip link set {device} up")
        _run(f"tc qdisc add dev {device} root tbf rate {rate} burst 512kb latency 20ms")

    try:
        _run(f"ip link add near type veth peer name far netns /proc/{os.getpid()}/fd/{namespace}")
        bring_up("near", "192.0.2.1")
        with link.far_end():
            _run("ip link set lo up")
            bring_up("far", link.host)
        yield link
    finally:
        os.close(namespace)
