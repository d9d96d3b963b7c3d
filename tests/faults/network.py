"""Machines on a private network, with paths that can be cut and names that can be moved."""

import contextlib
import functools
import os
import socket
import subprocess
import sys

from bench.network import bridged_links
from tests.cluster import Cluster
from tests.faults.job import ROOT

_INSIDE = "FAULT_TEST_IS_ISOLATED"
_PORT = 7450
_NOBODY = "02:00:00:00:00:ff"


def isolated(test):
    """Runs the test in another pytest, which has network and mount namespaces of its own."""

    @functools.wraps(test)
    def run(**fixtures):
        if _INSIDE in os.environ:
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            test(**fixtures)
            return
        command = ["unshare", "--net", "--mount"]
        command += ["--user", "--map-root-user"] if os.geteuid() != 0 else []
        command += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        command += ["-m", "pytest", "-q", "-rP", "--tb=short", "-p", "no:cacheprovider", name]
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment |= {_INSIDE: "1", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        inner = subprocess.run(command, cwd=ROOT, env=environment, check=False)
        assert inner.returncode == 0, "see the captured output; this needs scripts/setup --extras"

    return run


def _reaches(source, target):
    """A refusal is an answer too, so this does not depend on anything listening."""
    with source.far_end(), socket.socket() as probe:
        probe.settimeout(0.2)
        try:
            probe.connect((target.host, 9))
        except TimeoutError:
            return False
        except ConnectionRefusedError:
            pass
    return True


@contextlib.contextmanager
def partition(pairs):
    """Drops every packet between each pair of links, and tells neither end."""
    paths = [path for a, b in pairs for path in ((a, b), (b, a))]

    def change(verb, *details):
        for source, target in paths:
            with source.far_end():
                command = ["ip", "neighbour", verb, target.host, "dev", "far", *details]
                subprocess.run(command, check=True)

    change("replace", "lladdr", _NOBODY, "nud", "permanent")
    assert not _reaches(*paths[0])
    yield
    change("delete")


class SpreadCluster(Cluster):
    """Three shards that know each other by name. Each runs at the far end of its one of `links`."""

    def __init__(self, folder, links, **flags):
        super().__init__(folder, 3, **flags)
        self.links = list(links)
        self._names = [f"shard-{shard}.stepwell.test" for shard in range(3)]
        self.addresses = [f"{name}:{_PORT}" for name in self._names]
        self._hosts = folder / "hosts"
        self.publish()
        assert _INSIDE in os.environ
        subprocess.run(["mount", "--bind", self._hosts, "/etc/hosts"], check=True)

    def start(self, *shards):
        for shard in shards or [s for s, server in enumerate(self.servers) if server is None]:
            with self.links[shard].far_end():
                super().start(shard, listen=f"{self.links[shard].host}:{_PORT}", insecure=True)
        return self

    def move(self, destinations):
        """Points the names of shards that are down at other links, where they will next start."""
        for shard, link in destinations.items():
            assert self.servers[shard] is None
            self.links[shard] = link
        self.publish()

    def publish(self):
        """Points every name at the link of its shard."""
        lines = [
            f"{link.host} {name}\n" for link, name in zip(self.links, self._names, strict=True)
        ]
        # In place, since a mount holds on to the file, and never shorter, so never seen empty.
        with open(os.open(self._hosts, os.O_WRONLY | os.O_CREAT, 0o644), "w") as hosts:
            hosts.write("".join(["127.0.0.1 localhost\n", *lines]))


@contextlib.contextmanager
def spread_cluster(folder, spare_links, **flags):
    """Yields a running SpreadCluster, and that many more links on its network."""
    with bridged_links(3 + spare_links) as links:
        cluster = SpreadCluster(folder / "cluster", links[:3], **flags)
        try:
            yield cluster.start(), links[3:]
        except BaseException:
            for shard, server in enumerate(cluster.servers):
                print(f"--- shard {shard}\n{server and server.log()[-3000:]}")
            raise
        finally:
            cluster.kill()
