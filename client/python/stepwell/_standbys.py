"""The calls that must tell a primary from a standby, because a standby answers some of them."""

import contextlib

from stepwell._call import Call, Wait
from stepwell._connection import Connection, one_answer
from stepwell._errors import InvalidArgument, Timeout, Unavailable
from stepwell.v1 import service_pb2 as pb

_PRIMARY = pb.ReplicationStatus.ROLE_PRIMARY
_FAILOVER = 10.0  # In seconds. A failover takes less, with the default lease.


def lead_status(
    connection: Connection, request: pb.GetStatusRequest, wait: Wait
) -> pb.GetStatusResponse:
    """Gets the status from the lead's primary, which is the only server that knows the models."""

    def attempt() -> pb.GetStatusResponse:
        term = _await_term(connection, 0, 0, wait) if connection.has_arbiter else 0
        status = connection.ask("GetStatus", request, pb.GetStatusResponse, wait)
        roles = [copy.role for copy in status.replication.copies]
        if roles and (roles[0], status.replication.term) != (_PRIMARY, term):
            raise _standby(connection, 0)
        return status

    return connection.retry(wait, attempt)


def best_status(connection: Connection, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
    """Gets the primary's status or, if there is no primary, that of any server, which says why."""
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
    if not request.term:
        raise InvalidArgument(
            f"the server at {connection.address} has no standbys, as it has no --arbiter"
        )
    connection.ask("Switchover", request, pb.SwitchoverResponse, wait, shard)
    _await_term(connection, shard, request.term, wait)


def _await_term(connection: Connection, shard: int, after: int, wait: Wait) -> int:
    """Waits for a primary in a term above `after`. Returns the term, or 0 with no arbiter."""

    def converse(call: Call) -> int:
        view = one_answer(call, pb.GetClusterRequest(), pb.GetClusterResponse, wait)
        if not view.copies:
            return 0
        if not view.is_primary:
            raise _standby(connection, shard)
        if (term := view.copies[shard].term) <= after:
            raise Unavailable(f"{connection.describe(shard)} has yet to hand over")
        return term

    return connection.exchange("GetCluster", wait, converse, shard)


def _standby(connection: Connection, shard: int) -> Unavailable:
    error = Unavailable(f"{connection.describe(shard)} is not serving as the primary")
    error.reason = "not_primary"
    return error
