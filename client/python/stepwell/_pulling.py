"""Pull calls that bring a receiver up to date, through restarts and failed checksums."""

import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import Error
from stepwell._link import Link
from stepwell._receiver import Fetched, Followers, Receiver, Source, claim_parts, read_first_frame
from stepwell.v1 import service_pb2

T = TypeVar("T")


def fetch_update(
    connection: Connection,
    receiver: Receiver,
    request: service_pb2.PullRequest,
    wait: Wait,
    link: Link | None = None,
) -> Fetched:
    """Gets an update that `receiver.apply` can store, and changes none of the receiver's values.

    `request` has no `held`. With a `link`, deltas are asked for as it advises, and it learns from
    the transfer. Tensors whose deltas fail their checksums are asked for again, whole.
    """
    resend = set(receiver.mismatched)
    while True:
        fetched = _pull(connection, receiver, request, resend, wait, link, receiver.fetch)
        if not fetched.mismatched:
            return fetched
        if fetched.mismatched <= resend:
            raise _not_whole()
        resend |= fetched.mismatched
        del fetched


def pull_into(
    connection: Connection,
    receiver: Receiver,
    request: service_pb2.PullRequest,
    wait: Wait,
    link: Link | None = None,
) -> None:
    """As `fetch_update`, but stores the update: as it comes, unless the receiver `stages`."""
    if receiver.stages:
        receiver.apply(fetch_update(connection, receiver, request, wait, link))
        return
    while True:
        resend = set(receiver.mismatched)
        failed = _pull(connection, receiver, request, resend, wait, link, receiver.receive)
        if failed & resend:
            raise _not_whole()
        receiver.mismatched = failed
        if not failed:
            return
        request = service_pb2.PullRequest.FromString(request.SerializeToString())
        request.ClearField("after")  # The receiver now holds that later step.


def pull_header(
    connection: Connection, request: service_pb2.PullRequest, wait: Wait
) -> service_pb2.Update.Header:
    """Makes a Pull call whose request is `list_only`, and returns the header that answers it."""

    def converse(call: Call) -> service_pb2.Update.Header:
        call.send([request.SerializeToString()])
        call.end()
        return read_first_frame(call, wait)[2].header

    return connection.exchange("Pull", wait, converse)


def _pull(
    connection: Connection,
    receiver: Receiver,
    request: service_pb2.PullRequest,
    resend: Collection[int],
    wait: Wait,
    link: Link | None,
    read: Callable[[Source, Wait, Followers | None], T],
) -> T:
    def converse(call: Call) -> T:
        attempt = service_pb2.PullRequest(held=receiver.held, resend=resend)
        attempt.MergeFrom(request)
        if link:
            attempt.encoding.changes_per_byte = link.changes_per_byte_for(
                receiver.entries, request.encoding.wire
            )
        call.send([attempt.SerializeToString()])
        call.end()
        with contextlib.ExitStack() as calls:

            def pull_parts(claim: bytes) -> list[Source]:
                return list(map(Source, claim_parts(connection, attempt, claim, calls)))

            followers = Followers(connection, pull_parts) if connection.shards > 1 else None
            return read(Source(call), wait, followers)

    result = connection.exchange("Pull", wait, converse)
    if link:
        link.note(*receiver.last_transfer)
    return result


def _not_whole() -> Error:
    return Error("the server sent a delta that fails its checksum, when asked for the whole tensor")
