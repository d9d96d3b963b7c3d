"""The calls that read rows, which every handle on a model has."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, overload

from stepwell._arguments import named_items, text, whole_number
from stepwell._arrays import Array
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import InvalidArgument
from stepwell._lookup import Lookups
from stepwell._receiver import Listing, Receiver, Source
from stepwell._rows import as_ids, record_width, split_records
from stepwell._scan import scan_rows
from stepwell._tables import RowBatch, RowRecords
from stepwell.v1 import service_pb2, tensor_pb2

T = TypeVar("T")


class RowReader:
    """The base of `Model`, `Reader` and `Editor`."""

    def __init__(
        self, connection: Connection, subject: service_pb2.PullRequest, replica: Receiver
    ) -> None:
        """`subject` names the model, and `replica` has its list of tensors."""
        self._connection = connection
        self._subject = subject
        self._replica = replica
        session = subject.session if subject.HasField("session") else None
        lookup = service_pb2.LookupRequest(
            model=subject.model, checkpoint=subject.checkpoint, session=session
        )
        self._lookups = Lookups(connection, lookup, subject.encoding)
        # The list of tensors that `_relist` last fetched, and the replica's header at that time.
        # Once the replica has another header, its own list is the newer one.
        self._listing = replica.header, replica
        self._scanned: dict[str, tuple[int, int]] = {}  # The step and generation last read whole.

    @overload
    def lookup(self, table: str, ids: Any) -> Array: ...
    @overload
    def lookup(self, table: Mapping[str, Any]) -> dict[str, Array]: ...
    def lookup(self, table: str | Mapping[str, Any], ids: Any = None) -> Array | dict[str, Array]:
        """The rows of `ids`, as a new float32 array of shape `ids.shape + (dim,)`.

        Given a dict of ids by table, it returns a dict of rows, all of one step. That step is the
        server's latest, which may be later than `global_step`. A lookup creates no rows.
        """
        if isinstance(table, str) == (ids is None):
            raise InvalidArgument('call lookup("table", ids), or lookup({"table": ids, ...})')
        given = [(table, ids)] if isinstance(table, str) else named_items("ids", table)
        wanted = {name: as_ids(name, value) for name, value in given}

        def find(listed: Receiver, wait: Wait) -> dict[str, Array]:
            dims = {name: listed.table(name).shape[1] for name in wanted}
            found = self._lookups.find(wanted, dims, wait).floats
            return {name: found[name].reshape(*wanted[name].shape, dims[name]) for name in wanted}

        rows = self._with_tables(find)
        return rows[table] if isinstance(table, str) else rows

    def get_rows(self, table: str, ids: Any) -> RowRecords:
        """The rows of `ids` with their optimizer state, in float32 whatever the wire."""
        wanted, wait = as_ids(table, ids), self._begin()
        spec = self._latest_spec(table, wait)
        found = self._lookups.find({table: wanted}, {table: record_width(spec)}, wait, records=True)
        return split_records(spec, wanted, found.steps[table], found.floats[table])

    def scan(
        self, table: str, since: int | None = None, *, generation: int | None = None
    ) -> Iterator[RowBatch]:
        """The rows that a table holds at one step, in bounded memory and in no set order.

        At least one batch comes, and no id twice. A scan that fails after its first batch raises,
        since it could not go on at the same step.

        Args:
            table: The table's name.
            since: The `global_step` of an earlier scan. Only the rows that have changed after it
                come, and as `deleted` the ids that have gone. Raises `FeedBroken` if the server
                cannot tell which those are.
            generation: The `generation` of that earlier scan. It is not needed if this handle read
                that scan to its end.
        """
        self._begin()
        request = service_pb2.PullRequest()
        request.CopyFrom(self._subject)
        request.encoding.CopyFrom(service_pb2.Encoding(wire=self._subject.encoding.wire))
        request.scan.table = text("the table's name", table)
        if since is not None:
            request.scan.since = whole_number("since", since, range(2**63))
            step, remembered = self._scanned.get(table, (None, 0))
            if generation is not None:
                request.scan.generation = whole_number("generation", generation, range(2**64))
            elif step == request.scan.since:
                request.scan.generation = remembered
        return self._scan(request)

    def _scan(self, request: service_pb2.PullRequest) -> Iterator[RowBatch]:
        for batch in scan_rows(self._connection, request):
            yield batch
        self._scanned[request.scan.table] = batch.global_step, batch.generation

    def _begin(self) -> Wait:
        return self._connection.start_wait()

    def _with_tables(self, work: Callable[[Receiver, Wait], T]) -> T:
        """Runs `work` on the model's list of tensors, and on a fresh list if it is refused.

        Others may have added or dropped tables since this handle last heard from the server.
        """
        wait = self._begin()
        header, listed = self._listing
        if header is not self._replica.header:
            listed = self._replica
        try:
            return work(listed, wait)
        except InvalidArgument:
            latest = self._relist(wait)
            if [e.spec for e in latest.entries] == [e.spec for e in listed.entries]:
                raise
        return work(latest, wait)

    def _latest_spec(self, table: str, wait: Wait) -> tensor_pb2.Tensor:
        """Fetches a table's description, for reading or writing records.

        A cached one will not do: a table that was made again may have other slots of the same
        width.
        """
        return self._relist(wait).table(table).spec

    def _relist(self, wait: Wait) -> Receiver:
        request = service_pb2.PullRequest(list_only=True)
        request.MergeFrom(self._subject)
        request.ClearField("encoding")
        listing = Listing()

        def converse(call: Call) -> None:
            call.send([request.SerializeToString()])
            call.end()
            listing.receive(Source(call), wait)

        self._connection.exchange("Pull", wait, converse)
        self._listing = self._replica.header, listing
        return listing
