"""A gRPC channel to each server that a client talks to."""

import contextlib
import time

from stepwell._addresses import is_this_host
from stepwell._credentials import Credentials
from stepwell._errors import InvalidArgument
from stepwell._grpc import grpc, keep_in_children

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


class Channels:
    """The channels by address. Thread-safe. A call keeps its channel even if that is replaced."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._by_address: dict[str, grpc.Channel] = {}
        self._reopened_at = time.monotonic()

    def to(self, address: str) -> grpc.Channel:
        """Returns the channel to `address`, and opens it if need be.

        Raises InvalidArgument if a token would travel unencrypted, or a certificate cannot be read.
        """
        channel = self._by_address.get(address)
        return channel or self._by_address.setdefault(address, self._open(address))

    def forget(self, address: str) -> None:
        """Drops the channel to `address`, so that the next one has no back-off to wait out."""
        self._by_address.pop(address, None)

    def reopen(self) -> None:
        """Replaces every channel, at most once a second.

        A channel never reads its certificates again, waits up to two minutes after a name has
        failed to resolve, and stays with an address that may by now be another server's.
        """
        if time.monotonic() > self._reopened_at + 1:
            self._reopened_at = time.monotonic()
            with contextlib.suppress(InvalidArgument):  # A file may be in the middle of a change.
                self._by_address = {each: self._open(each) for each in self._by_address.copy()}

    def _open(self, address: str) -> grpc.Channel:
        self._credentials.check_is_private(address)
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_this_host(address)))]
        if self._credentials.tls:
            channel = grpc.secure_channel(address, self._credentials.for_channel(), options)
        else:
            channel = grpc.insecure_channel(address, options)
        keep_in_children(channel)
        return channel
