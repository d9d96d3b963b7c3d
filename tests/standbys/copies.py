"""The copies of one shard or of several, as real servers that a test may kill, wipe and freeze.

    with etcd(tmp_path) as arbiter, Copies(tmp_path, arbiter.url("job"), shards=3) as copies:
        client = copies.start().connect()
        lost = copies.fail_over(0, Copy.kill)
        lost.wipe()

On a busy machine a standby may be dropped, or promoted, at any time. So ask for `primary` anew
each time, and end one with `fail_over`, which allows for both.
"""

import os
import shutil
import signal
import time

import grpc

import stepwell
from bench.network import LOOPBACK
from stepwell._credentials import Credentials
from stepwell.v1 import service_pb2 as pb
from tests.cluster import private_address
from tests.faults.job import ending
from tests.python.waiting import PATIENCE, eventually, is_stopped

Role = pb.ReplicationStatus.Role


def found(search):
    """Waits until `search` returns something, and returns that. It may call servers."""
    deadline = time.monotonic() + PATIENCE
    while not (result := search()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.08)
    return result


class Copy:
    """One server. It keeps its address, its data directory and its log across restarts."""

    def __init__(self, folder, shard, address, flags, credentials):
        self.shard, self.address, self.flags = shard, address, flags
        self.data_dir = folder
        self.log_file = folder.with_suffix(".log")
        self.link = LOOPBACK  # It starts at the far end.
        self.server = None
        self.is_frozen = False
        self._credentials = credentials

    def start(self, **flags):
        """`flags` replace the usual ones this time."""
        usual = {"data_dir": self.data_dir, "listen": self.address, **self.flags}
        with self.link.far_end():
            self.server = stepwell.serve(**usual | flags)

    def freeze(self):
        os.kill(self.server.pid, signal.SIGSTOP)
        eventually(lambda: is_stopped(self.server.pid))
        self.is_frozen = True

    def stop(self, how=signal.SIGTERM):
        os.kill(self.server.pid, how)
        eventually(lambda: ending(self.server.pid))
        self.log_file.write_text(f"{self.log()}--- ended by {how.name}\n")
        self.server.stop()
        self.server, self.is_frozen = None, False

    def kill(self):
        self.stop(signal.SIGKILL)

    def wipe(self):
        """It must be down."""
        shutil.rmtree(self.data_dir)

    def revive(self):
        """Thaws it or starts it, if it needs either."""
        if self.server is None:
            self.start()
        elif self.is_frozen:
            os.kill(self.server.pid, signal.SIGCONT)
            self.is_frozen = False

    def log(self):
        """Of all its lives."""
        earlier = self.log_file.read_text() if self.log_file.exists() else ""
        return earlier + (self.server.log() if self.server else "")

    def ask(self, method, request, response, timeout=2):
        """The answer of this very server, or None if it is unavailable."""
        is_awake = self.server is not None and not self.is_frozen
        return self.call(method, request, response, timeout) if is_awake else None

    def call(self, method, request, response, timeout):
        """As `ask`, even if it is frozen. Of several messages, returns the first."""
        credentials = self._credentials
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        options += [("grpc.enable_retries", 0)]  # One that is refused can hang past its deadline.
        if credentials.tls:
            channel = grpc.secure_channel(self.address, credentials.for_channel(), options)
        else:
            channel = grpc.insecure_channel(self.address, options)
        with channel:
            call = channel.unary_stream(f"/stepwell.v1.ParameterServer/{method}")
            try:
                answer = next(call(request.SerializeToString(), timeout, credentials.metadata()))
            except grpc.RpcError as error:
                if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
                    return None
                raise
        return response.FromString(answer)

    def replication(self):
        """As this server sees it, with itself first. Empty if it does not answer."""
        status = self.ask("GetStatus", pb.GetStatusRequest(), pb.GetStatusResponse)
        if status is None:
            return pb.ReplicationStatus()
        own = status.shards[self.shard].replication if status.shards else status.replication
        return own if own.copies else status.replication

    def role(self):
        return next((each.role for each in self.replication().copies), Role.ROLE_UNSPECIFIED)

    def term_led(self):
        """The term of which it says that it is the primary, or 0."""
        view = self.ask("GetCluster", pb.GetClusterRequest(), pb.GetClusterResponse)
        return view.copies[self.shard].term if view and view.is_primary else 0


class Copies:
    """Leaving `with` kills them all, and after an exception prints their logs.

    `flags` are for every server. `credentials` are options of `stepwell.connect`.
    """

    def __init__(
        self, folder, arbiter, shards=1, copies=2, credentials=None, addresses=None, **flags
    ):
        folder.mkdir(parents=True, exist_ok=True)
        addresses = addresses or [private_address() for _ in range(shards * copies)]
        flags = {"arbiter": arbiter, "lease": "1s", **flags}
        self.shards = range(shards)
        self._credentials = credentials or {}
        signer = Credentials(**self._credentials)
        self._leaders = {}  # By shard and term.
        self.all = []
        for number, address in enumerate(addresses):
            copy, shard = divmod(number, shards)
            place = {"cluster": ",".join(addresses[:shards]), "shard": shard} if shards > 1 else {}
            data_dir = folder / f"shard-{shard}-copy-{copy}"
            self.all.append(Copy(data_dir, shard, address, flags | place, signer))

    @property
    def address(self):
        """The list of them all."""
        return ",".join(copy.address for copy in self.all)

    def of(self, shard=0):
        return [copy for copy in self.all if copy.shard == shard]

    def connect(self, address=None, **options):
        usual = {"timeout": PATIENCE, "connect_timeout": PATIENCE, **self._credentials}
        return stepwell.connect(address or self.address, **usual | options)

    def start(self):
        """Starts or thaws any that need it, and waits until all are in sync."""
        for copy in self.all:
            copy.revive()
        for shard in self.shards:
            self.await_in_sync(shard)
        return self

    def primary(self, shard=0):
        """Waits for one."""
        return self._await_primary(shard)[1]

    def term(self, shard=0):
        return self._await_primary(shard)[0]

    def standby(self, shard=0):
        primary = self.primary(shard)
        return next(copy for copy in self.of(shard) if copy is not primary)

    def await_in_sync(self, shard=0):
        """Waits until every copy of the shard that is running has all that was acknowledged."""
        running = [copy for copy in self.of(shard) if copy.server and not copy.is_frozen]
        roles = [Role.ROLE_PRIMARY] + [Role.ROLE_IN_SYNC] * (len(running) - 1)

        def agree():
            views = [copy.replication() for copy in running]
            own = sorted(view.copies[0].role for view in views if view.copies)
            # A primary that has just handed over is still in sync in the term that it knows of.
            return own == roles and len({view.term for view in views}) == 1

        found(agree)

    def fail_over(self, shard, blow, undo=lambda: None):
        """Calls `blow` on the primary, and returns that copy once another has taken its place.

        If the standbys turn out to have been dropped just before, it is revived and struck again.
        `undo` is for a blow that reviving does not undo.
        """
        for _ in range(5):
            self.await_in_sync(shard)
            term, victim = self._await_primary(shard)
            blow(victim)
            if self.is_replaced(victim, term):
                return victim
            undo()
            victim.revive()
        raise AssertionError("no standby was ever in sync when its primary failed")

    def is_replaced(self, victim, term):
        """Waits until another copy leads a later term, or all have learned that they cannot."""
        others = [copy for copy in self.of(victim.shard) if copy is not victim and copy.server]

        def outcome():
            if any(copy.term_led() > term for copy in others):
                return "replaced"
            return all(copy.role() == Role.ROLE_CATCHING_UP for copy in others)

        return found(outcome) == "replaced"

    def kill(self):
        for copy in self.all:
            if copy.server:
                copy.kill()

    def logs(self):
        return "".join(f"--- {c.log_file} at {c.address}\n{c.log()[-4000:]}" for c in self.all)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.kill()
        if kind:
            print(self.logs())

    def _await_primary(self, shard):
        def search():
            claims = [(term, copy) for copy in self.of(shard) if (term := copy.term_led())]
            for term, copy in claims:
                assert self._leaders.setdefault((shard, term), copy) is copy, "two led one term"
            return max(claims, key=lambda claim: claim[0], default=None)

        return found(search)
