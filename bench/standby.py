"""A server with a standby, and the etcd that they need."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import stepwell
from bench.network import BRIDGE, Link
from bench.servers import metric, metric_at, running_server

_ETCD = f"{BRIDGE}:2379"
_PATIENCE = 60


def _wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError, LookupError):  # Until the server listens, and has the metric.
            if condition():
                return
        time.sleep(0.05)
    raise RuntimeError(f"{what} took over {_PATIENCE} s")


@contextmanager
def _running_etcd() -> Iterator[None]:
    urls = [f"--{kind}-client-urls=http://{_ETCD}" for kind in ("listen", "advertise")]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            ["etcd", f"--data-dir={folder}", "--election-timeout=500", *urls],
            stderr=subprocess.DEVNULL,
        ) as etcd,
    ):
        try:
            _wait_until(lambda: metric_at(_ETCD, "etcd_server_has_leader") == 1, "starting etcd")
            yield
        finally:
            etcd.kill()


@contextmanager
def running_pair(first: Link, second: Link, **flags: object) -> Iterator[stepwell.Server]:
    """Runs a copy at the end of each bridged link, and yields the primary once both are in sync.

    Raises afterwards if the arbiter's record has changed, as it does when a standby is dropped.
    """
    flags["arbiter"] = f"etcd://{_ETCD}/bench"
    with _running_etcd(), ExitStack() as stack:

        def start(link: Link, role: str) -> stepwell.Server:
            server = stack.enter_context(running_server(link, listen=f"{link.host}:7450", **flags))
            series = f'stepwell_copy_role{{shard="0",role="{role}"}}'
            with link.far_end():
                _wait_until(lambda: metric(server, series) == 1, f"becoming {role}")
            return server

        primary = start(first, "primary")
        start(second, "in_sync")
        swaps = metric_at(_ETCD, "etcd_mvcc_put_total")
        yield primary
        if metric_at(_ETCD, "etcd_mvcc_put_total") != swaps:
            raise RuntimeError("the standby did not stay in sync, so the times mean nothing")
