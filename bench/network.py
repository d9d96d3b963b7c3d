"""Where a server runs: on loopback, or in a network namespace at the end of a slow link."""

import contextlib
import ctypes
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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
        if self.namespace is None:  # Even to enter its own namespace, a thread needs privileges.
            yield
            return
        with _coming_back():
            _check(_libc.setns(self.namespace, _CLONE_NEWNET))
            yield


LOOPBACK = Link("127.0.0.1")
#: This namespace's address, to those at the end of `bridged_links`.
BRIDGE = "198.51.100.1"


def _shape(device: str, rate: str | None) -> None:
    if rate is not None:
        _run(f"tc qdisc add dev {device} root tbf rate {rate} burst 512kb latency 20ms")


@contextlib.contextmanager
def _link(near: str, host: str, rate: str | None) -> Iterator[Link]:
    """A veth pair from the device `near` to one called "far" in a new namespace."""
    with _coming_back():
        _check(_libc.unshare(_CLONE_NEWNET))
        namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        link = Link(host, namespace)
        _run(f"ip link add {near} type veth peer name far netns /proc/{os.getpid()}/fd/{namespace}")
        _run(f"ip link set {near} up")
        _shape(near, rate)
        with link.far_end():
            _run("ip link set lo up")
            _run(f"ip address add {host}/24 dev far")
            _run("ip link set far up")
            _shape("far", rate)
        yield link
        _run(f"ip link delete {near}")  # The kernel would, but in its own time.
    finally:
        os.close(namespace)


@contextlib.contextmanager
def shaped_link(rate: str) -> Iterator[Link]:
    """A link to a new namespace, limited to `rate` each way."""
    with _link("near", "192.0.2.2", rate) as link:
        _run("ip address add 192.0.2.1/24 dev near")
        yield link


@contextlib.contextmanager
def bridged_links(count: int, rate: str | None = None) -> Iterator[list[Link]]:
    """Links from a bridge in this namespace to new ones, each limited to `rate` each way."""
    with contextlib.ExitStack() as stack:
        # With no address of its own, a bridge takes one from a port, and changes it as they come.
        _run("ip link add name switch address 02:00:00:00:00:01 type bridge")
        stack.callback(_run, "ip link delete switch")
        _run(f"ip address add {BRIDGE}/24 dev switch")
        _run("ip link set switch up")
        links = []
        for port in range(count):
            links.append(stack.enter_context(_link(f"port{port}", f"198.51.100.{10 + port}", rate)))
            _run(f"ip link set port{port} master switch")
        yield links


def join_directly(one: Link, other: Link, rate: str) -> None:
    """Gives two far ends a link for the traffic between them, which lasts as long as they do."""
    with one.far_end():
        peer = f"peer name direct netns /proc/{os.getpid()}/fd/{other.namespace}"
        _run(f"ip link add direct type veth {peer}")
    for here, there in (one, other), (other, one):
        with here.far_end():
            _run("ip link set direct up")
            _run(f"ip route add {there.host}/32 dev direct src {here.host}")
            _shape("direct", rate)


def device_bytes(name: str) -> int:
    """What a device in this namespace has received and sent so far."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()[2:]
    fields = {line.split(":")[0].strip(): line.split(":")[1].split() for line in lines}[name]
    return int(fields[0]) + int(fields[8])


def socket_bytes(address: str) -> tuple[int, int]:
    """What the open TCP connections to `address` have sent to it so far, and have received."""
    listed = subprocess.check_output(["ss", "--tcp", "--info", "-n", "dst", address], text=True)

    def total(counter: str) -> int:
        return sum(map(int, re.findall(rf"{counter}:(\d+)", listed)))

    return total("bytes_acked"), total("bytes_received")
