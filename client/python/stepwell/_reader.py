"""Reading a model without taking part in its training."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from stepwell._arguments import whole_number
from stepwell._arrays import Array
from stepwell._attachments import Take, is_framed, receive_contents, take_inline
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._link import Link
from stepwell._pulling import pull_into
from stepwell._receiver import Receiver
from stepwell._replica import Replica
from stepwell._row_reader import RowReader
from stepwell.v1 import service_pb2, tensor_pb2


class View(RowReader):
    """A copy of a model at exactly one step, refreshed in place."""

    def __init__(
        self,
        connection: Connection,
        subject: service_pb2.PullRequest,
        receiver: Receiver | None = None,
    ) -> None:
        """`subject` names the model. With a `receiver`, the values go there and not to `params`."""
        own = Replica()
        super().__init__(connection, subject, receiver or own)
        self._params = MappingProxyType(own.params)
        self._buffers = MappingProxyType(own.buffers)

    @property
    def params(self) -> Mapping[str, Array]:
        """The parameters, as read-only arrays. Copy one to keep its values past the next call.

        They are float32, but those of a published model have the types that were published.
        """
        return self._params

    @property
    def buffers(self) -> Mapping[str, Array]:
        """The buffers, as read-only float32 or int64 arrays."""
        return self._buffers

    @property
    def global_step(self) -> int:
        """The step that `params` shows, or the version of a published model."""
        return self._replica.header.version.step

    @property
    def generation(self) -> int:
        """A number that changes when the model is created, restored or rolled back."""
        return self._replica.header.version.generation

    def _fetch(self, specs: Iterable[tensor_pb2.Attachment], take: Take, wait: Wait) -> None:
        """Gives `take` the contents of attachments, which are the model's or this worker's."""
        request = service_pb2.PullRequest()
        for spec in specs:
            if is_framed(spec):
                (request.contents.own if spec.worker else request.contents.names).append(spec.name)
            else:
                take_inline([spec], take)
        if not request.HasField("contents"):
            return
        request.MergeFrom(self._subject)

        def converse(call: Call) -> None:
            call.send([request.SerializeToString()])
            call.end()
            receive_contents(call, wait, take)

        self._connection.exchange("Pull", wait, converse)

    def _pull_into(self, replica: Receiver, request: service_pb2.PullRequest, wait: Wait) -> None:
        pull_into(self._connection, replica, request, wait)


class Reader(View):
    """Follows a model. No round waits for it. For one thread at a time. See `Client.read`."""

    def __init__(self, connection: Connection, request: service_pb2.PullRequest) -> None:
        super().__init__(connection, request)
        self._link = None if request.checkpoint else Link(connection.address, widens=True)
        self.pull()
        self._subject.wait = False  # From here on, a model that is missing has been deleted.
        self._replica.stages = True

    @property
    def finished(self) -> bool:
        """Whether every worker had finished, at the step that `params` shows."""
        return self._replica.header.finished

    def __repr__(self) -> str:
        return f"<stepwell.Reader {self._subject.model!r}, step {self.global_step}>"

    def pull(self, after: int | None = None) -> None:
        """Refreshes `params`, moving only the differences where that is quicker.

        With `after`, first waits for a later step than that, for a new generation, or for every
        worker to finish. A failure leaves `params` whole, so the update is held until all has come.
        """
        request = service_pb2.PullRequest()
        if after is not None and (step := whole_number("after", after, range(-1, 2**63))) >= 0:
            request.after = step
        request.MergeFrom(self._subject)
        wait = self._connection.start_wait()
        pull_into(self._connection, self._replica, request, wait, self._link)
