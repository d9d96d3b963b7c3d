"""The calls that must tell a primary from a standby, because a standby answers some of them."""

import contextlib

from stepwell._call import Call, Wait
from stepwell._connection import Connection, one_answer
from stepwell._errors import InvalidArgument, Timeout, Unavailable
from stepwell.v1 import service_pb2 as pb

_FAILOVER = 10.0  # Seconds. One takes less, with the default lease.


def lead_status(
    connection: Connection, request: pb.GetStatusRequest, wait: Wait
) -> pb.GetStatusResponse:
    """From the lead's primary, which is the server that knows the models."""

    def converse(call: Call) -> pb.GetStatusResponse:
        status = one_answer(call, request, pb.GetStatusResponse, wait)
        copies = status.replication.copies
        if copies and copies[0].role != pb.ReplicationStatus.ROLE_PRIMARY:
            raise _standby(connection, 0)
        return status

    return connection.exchange("GetStatus", wait, converse)


def best_status(connection: Connection, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
    """While a shard has no primary, another server's status says why."""
    wait = connection.start_wait()
    if connection.has_arbiter:
        if request.model:
            return lead_status(connection, request, wait)
        with contextlib.suppress(Timeout):
            brief = connection.start_wait(min(_FAILOVER, wait.timeout / 2))
            return lead_status(connection, request, brief)
    return connection.ask("GetStatus", request, pb.GetStatusResponse, wait, shard=None)


def switch_over(connection: Connection, shard: int, wait: Wait) -> None:
    request = pb.SwitchoverRequest(term=_await_term(connection, shard, 0, wait))
    connection.ask("Switchover", request, pb.SwitchoverResponse, wait, shard)
    _await_term(connection, shard, request.term, wait)
    # For a term that has ended this does nothing, but only a primary that serves answers it.
    connection.ask("Switchover", request, pb.SwitchoverResponse, wait, shard)


def _await_term(connection: Connection, shard: int, after: int, wait: Wait) -> int:
    """Waits for a primary of a later term than `after`, and returns that term."""

    def converse(call: Call) -> int:
        view = one_answer(call, pb.GetClusterRequest(), pb.GetClusterResponse, wait)
        if not view.copies:
            raise InvalidArgument(
                f"the server at {connection.address} has no standbys, as it has no --arbiter"
            )
        if not view.is_primary:
            raise _standby(connection, shard)
        if (term := view.copies[shard].term) <= after:
            raise Unavailable(f"{connection.describe(shard)} has yet to hand over")
        return term

    return connection.exchange("GetCluster", wait, converse, shard)


def _standby(connection: Connection, shard: int) -> Unavailable:
    error = Unavailable(f"{connection.describe(shard)} is a standby")
    error.reason = "not_primary"
    return error
