"""Calls to the servers, and riding out a restart or a change of primary."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from google.protobuf.message import Message

from stepwell._addresses import proxy_variable, split_addresses
from stepwell._call import Call, Route, Wait, method_path
from stepwell._channels import Channels
from stepwell._credentials import Credentials
from stepwell._errors import Error, InvalidArgument, Unavailable
from stepwell._primaries import AFTER_FAILURE, ROUTINELY, Primaries

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_EDITION = 1  # Of the protocol. See GetClusterResponse.


@functools.cache
def _grpc_process() -> int:
    """The id of the process that started gRPC. A forked child lacks gRPC's threads for good."""
    return os.getpid()


def _keep_frames_mapped() -> None:
    """Keeps glibc from returning each frame's memory to the kernel, only to fault it in again.

    Freeing one large block raises its thresholds, unless the application has set them itself.
    """
    bytes(30 << 20)


class Connection:
    """Makes calls to a lone server or to every shard of a cluster, and to their standbys.

    Thread-safe, and only for the process that made it.
    """

    def __init__(
        self, address: str, timeout: float, transport: str, credentials: Credentials
    ) -> None:
        if transport not in ("auto", "tcp"):
            raise InvalidArgument(f'transport must be "auto" or "tcp", not {transport!r}')
        self._given = split_addresses(address)
        self.address = address
        if os.getpid() != _grpc_process():
            raise Error(
                "this process was forked from one that had connected, and gRPC does not survive "
                'that; start it with multiprocessing\'s "spawn", or fork before connecting'
            )
        _keep_frames_mapped()
        self.transport = transport
        self._credentials = credentials
        self._timeout = timeout
        self._pid = os.getpid()
        self._answer = f"the server at {address} to answer"
        self._channels = Channels(credentials)
        self._primaries = Primaries(self._given, self._channels, credentials)
        self._check_channels(self._given)

    @property
    def shards(self) -> int:
        return len(self._primaries.current)

    @property
    def has_arbiter(self) -> bool:
        return self._primaries.has_arbiter

    def learn_layout(self, wait: Wait) -> None:
        """Learns the cluster's servers. Call it before the connection is shared between threads."""
        if self._primaries.greet(wait).edition < _EDITION:
            raise InvalidArgument(
                f"the server at {self.address} is older than this client; upgrade it"
            )
        self._check_channels(primary.address for primary in self._primaries.current)
        if self.has_arbiter:
            self._answer = f"the primary of the servers at {self.address} to answer"
        elif self.shards > 1:
            self._answer = f"{self.describe(0)} to answer"

    def describe(self, shard: int) -> str:
        return f"shard {shard} at {self._primaries.current[shard].address}"

    def proxy_advice(self) -> str:
        """Text to append to an error if a proxy may be why a server does not answer, or ""."""
        addresses = [*self._given, *(primary.address for primary in self._primaries.current)]
        if (variable := next(filter(None, map(proxy_variable, addresses)), None)) is None:
            return ""
        return f"; calls go through the proxy in ${variable}, unless $no_proxy lists the server"

    def recover(self, reason: str | None = None) -> None:
        """Reconnects and looks for a new primary, after a call has failed for that `reason`."""
        self._channels.reopen()
        # A server that was alone may have been started again with an arbiter.
        if self.has_arbiter or len(self._given) > 1 or reason == "not_primary":
            self._primaries.survey(AFTER_FAILURE)

    def _check_channels(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            self._channels.to(address)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return os.getpid() != self._pid

    def start_wait(self, timeout: float | None = None) -> Wait:
        """Starts the deadline of a user's call. Raises in a forked child."""
        if self.inherited:
            raise Error("a forked child cannot use its parent's Stepwell connection")
        if self._primaries.has_arbiter:
            self._primaries.survey(ROUTINELY)
        return Wait(self._timeout if timeout is None else timeout, self._answer)

    def start(self, method: str, shard: int | None = 0) -> Call:
        return Call(self.route(method, shard))

    def route(self, method: str, shard: int | None = 0) -> Route:
        """Says where to send a call to `shard`, of which 0 is the lead.

        None stands for any server, preferably one whose address the user gave.
        """
        primaries, metadata, watch = self._primaries, self._credentials.metadata(), None
        if shard is None:
            address = primaries.any_server()
        else:
            primary = primaries.current[shard]
            address = primary.address
            if primaries.has_arbiter:
                watch = functools.partial(primaries.watch, shard, primary)
            if self.shards > 1:
                metadata += (("stepwell-shard", str(shard)),)
        try:
            return Route(self._channels.to(address), method_path(method), metadata, watch)
        # Worth a retry: the primary may change, or a certificate may be half written.
        except InvalidArgument as error:
            raise Unavailable(str(error)) from None

    def retry(self, wait: Wait, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` for as long as the server is unavailable and there is time."""
        pause = 0.01
        while True:
            try:
                return attempt()
            except Unavailable as error:
                wait.trouble = f" ({error}{self.proxy_advice()})"
                wait.reason = self._answer + wait.trouble
                self.recover(error.reason)
            time.sleep(max(0, min(pause, wait.remaining())))
            if wait.remaining() <= 0:
                raise wait.expired()
            pause = min(2 * pause, 0.25)

    def exchange(
        self, method: str, wait: Wait, converse: Callable[[Call], T], shard: int | None = 0
    ) -> T:
        """Runs `converse` on a new call, and starts over while the server is unavailable."""

        def attempt() -> T:
            call = self.start(method, shard)
            try:
                return converse(call)
            finally:
                call.cancel()

        return self.retry(wait, attempt)

    def ask(
        self,
        method: str,
        request: Message,
        response: type[M],
        wait: Wait | None = None,
        shard: int | None = 0,
    ) -> M:
        """Makes a call with one message each way, with retries."""
        wait = wait or self.start_wait()
        return self.exchange(
            method, wait, lambda call: one_answer(call, request, response, wait), shard
        )


def one_answer(call: Call, request: Message, response: type[M], wait: Wait) -> M:
    call.send([request.SerializeToString()])
    call.end()
    return response.FromString(call.read(wait))
