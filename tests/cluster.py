"""A cluster of real servers, which a test may stop, kill and start again."""

import itertools
import os
import shutil
import signal
import socket

import stepwell
from tests.python.waiting import eventually, is_stopped

_hosts = itertools.count(1)


def private_address():
    """A free port on a loopback address that no other test has, so that nothing can take it."""
    host = f"127.{1 + os.getpid() % 250}.{os.getpid() // 250 % 250}.{1 + next(_hosts) % 250}"
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


class Cluster:
    """Each shard keeps its address and its data directory, which is under `folder`."""

    def __init__(self, folder, shards, **flags):
        self.addresses = [private_address() for _ in range(shards)]
        self.data_dirs = [folder / f"shard-{shard}" for shard in range(shards)]
        self.servers = [None] * shards
        self._flags = flags
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def address(self):
        """That of the last shard, since any will do."""
        return self.addresses[-1]

    def start(self, *shards, **flags):
        """Starts those shards, or all that are down. `flags` replace the usual ones this time."""
        for shard in shards or [s for s, server in enumerate(self.servers) if server is None]:
            usual = {"data_dir": self.data_dirs[shard], "listen": self.addresses[shard]}
            usual |= {"cluster": ",".join(self.addresses), "shard": shard, **self._flags}
            self.servers[shard] = stepwell.serve(**usual | flags)
        return self

    def send(self, shard, number):
        pid = self.servers[shard].pid
        os.kill(pid, number)
        if number == signal.SIGSTOP:
            eventually(lambda: is_stopped(pid))

    def stop(self, *shards, how=signal.SIGTERM):
        """Ends those shards, or all that are up, at once."""
        shards = shards or [s for s, server in enumerate(self.servers) if server is not None]
        for shard in shards:
            self.send(shard, how)
        for shard in shards:
            self.servers[shard].stop()
            self.servers[shard] = None

    def kill(self, *shards):
        self.stop(*shards, how=signal.SIGKILL)

    def wipe(self, *shards):
        """Empties the data directories of those shards, or of all. They must be down."""
        for shard in shards or range(len(self.servers)):
            shutil.rmtree(self.data_dirs[shard])
