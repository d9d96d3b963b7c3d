"""Ways to call a server: a patient client, and plain gRPC for what a client would never do."""

import contextlib
import logging
import threading

import grpc
from google.protobuf.empty_pb2 import Empty

import stepwell
from tests.python.waiting import PATIENCE

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A socket for each channel.
    ("grpc.max_receive_message_length", -1),
]


def connect(address, timeout=PATIENCE, transport="auto"):
    """For a campaign's own processes, in which it turns off the warning at each reopening."""
    logging.getLogger("stepwell").setLevel(logging.ERROR)
    return stepwell.connect(address, timeout=timeout, connect_timeout=timeout, transport=transport)


def two_way(channel, method, response_type):
    """On the wire, every kind of call is a two-way stream."""
    return channel.stream_stream(
        f"/stepwell.v1.ParameterServer/{method}",
        lambda request: request.SerializeToString(),
        response_type.FromString,
    )


class Raw:
    def __init__(self, address, *options):
        self._channel = grpc.insecure_channel(address, [*CHANNEL_OPTIONS, *options])

    def start(self, method, requests, response_type, timeout):
        """Returns the call, which yields its responses."""
        return two_way(self._channel, method, response_type)(iter(requests), timeout=timeout)

    @contextlib.contextmanager
    def hold(self, method, request, timeout):
        """Yields a call that has sent one request, and keeps its side open."""
        ended = threading.Event()

        def requests():
            yield request
            ended.wait()

        call = self.start(method, requests(), Empty, timeout)
        try:
            yield call
        finally:
            call.cancel()
            ended.set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._channel.close()
