"""The channels to the servers, and riding out a restart."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from stepwell._addresses import check_address, is_this_host, proxy_variable
from stepwell._call import Call, Route, Wait
from stepwell._credentials import Credentials
from stepwell._errors import Error, InvalidArgument, Unavailable
from stepwell._grpc import grpc, keep_in_children
from stepwell.v1 import service_pb2 as pb

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_EDITION = 1  # Of the protocol. See GetClusterResponse.
_MAX_MESSAGE_BYTES = 32 << 20
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    # Workers in one process should not share a socket, nor each other's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's own retries would hold on to every frame of a push.
    ("grpc.enable_retries", 0),
    # Find a restarted server at once, even if its name now stands for another machine.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Notice a machine that vanishes without closing its sockets.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@functools.cache
def _grpc_process() -> int:
    """The process that started gRPC. Its threads outlive every channel, and no child has them."""
    return os.getpid()


def _keep_frames_mapped() -> None:
    """Keeps glibc from returning each frame's memory to the kernel, only to fault it in again.

    Freeing one large block raises its thresholds, unless the application has set them itself.
    """
    bytes(30 << 20)


class Connection:
    """Channels to every shard of a cluster, or to a server that is alone.

    Thread-safe, and only for the process that made it.
    """

    def __init__(
        self, address: str, timeout: float, transport: str, credentials: Credentials
    ) -> None:
        if transport not in ("auto", "tcp"):
            raise InvalidArgument(f'transport must be "auto" or "tcp", not {transport!r}')
        self.address = check_address(address)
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
        self._addresses = [address]
        self._open_channels()

    @property
    def shards(self) -> int:
        return len(self._addresses)

    def learn_layout(self, wait: Wait) -> None:
        """Asks the server for the others. Before the connection is shared between threads."""
        layout = self.ask("GetCluster", pb.GetClusterRequest(), pb.GetClusterResponse, wait)
        if layout.edition < _EDITION:
            raise InvalidArgument(
                f"the server at {self._addresses[0]} is older than this client; upgrade it"
            )
        if layout.addresses:
            self._addresses = [check_address(address) for address in layout.addresses]
            self._open_channels()
            self._answer = f"{self.describe(0)} to answer"

    def describe(self, shard: int) -> str:
        return f"shard {shard} at {self._addresses[shard]}"

    def proxy_advice(self) -> str:
        """For the end of a message, if a proxy may be why a server does not answer."""
        variables = filter(None, map(proxy_variable, (self.address, *self._addresses)))
        if (variable := next(variables, None)) is None:
            return ""
        return f"; calls go through the proxy in ${variable}, unless $no_proxy lists the server"

    def _open_channels(self) -> None:
        self._opened_at = time.monotonic()
        channels = {each: self._new_channel(each) for each in {self.address, *self._addresses}}
        self._entry = channels[self.address]
        self._channels = [channels[address] for address in self._addresses]

    def _new_channel(self, address: str) -> grpc.Channel:
        self._credentials.check_is_private(address)
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_this_host(address)))]
        if self._credentials.tls:
            channel = grpc.secure_channel(address, self._credentials.for_channel(), options)
        else:
            channel = grpc.insecure_channel(address, options)
        keep_in_children(channel)
        return channel

    def reopen_channels(self) -> None:
        """A channel never reads its certificates again, waits up to two minutes after a name has
        failed to resolve, and stays with an address that may by now be another server's."""
        if time.monotonic() > self._opened_at + 1:
            with contextlib.suppress(InvalidArgument):  # A file may be in the middle of a change.
                self._open_channels()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return os.getpid() != self._pid

    def start_wait(self, timeout: float | None = None) -> Wait:
        """Every call of the user's starts here."""
        if self.inherited:
            raise Error("a forked child cannot use its parent's Stepwell connection")
        return Wait(self._timeout if timeout is None else timeout, self._answer)

    def start(self, method: str, shard: int | None = 0) -> Call:
        return Call(self.route(method, shard))

    def route(self, method: str, shard: int | None = 0) -> Route:
        """Shard 0 is the lead, and None the server whose address the user gave."""
        path = f"/stepwell.v1.ParameterServer/{method}"
        signed = self._credentials.metadata()
        if shard is None or self.shards == 1:
            return Route(self._entry, path, signed)
        return Route(self._channels[shard], path, (*signed, ("stepwell-shard", str(shard))))

    def retry(self, wait: Wait, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` for as long as the server is unavailable and there is time."""
        pause = 0.01
        while True:
            try:
                return attempt()
            except Unavailable as error:
                wait.trouble = f" ({error}{self.proxy_advice()})"
                wait.reason = self._answer + wait.trouble
            self.reopen_channels()
            time.sleep(max(0, min(pause, wait.remaining())))
            if wait.remaining() <= 0:
                raise wait.expired()
            pause = min(2 * pause, 0.25)

    def exchange(
        self, method: str, wait: Wait, converse: Callable[[Call], T], shard: int | None = 0
    ) -> T:
        """Has a whole conversation on a new call, starting over if the server restarts."""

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
        """A call with one message each way."""
        wait = wait or self.start_wait()
        return self.exchange(
            method, wait, lambda call: one_answer(call, request, response, wait), shard
        )


def one_answer(call: Call, request: Message, response: type[M], wait: Wait) -> M:
    call.send([request.SerializeToString()])
    call.end()
    return response.FromString(call.read(wait))
