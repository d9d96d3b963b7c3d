"""One worker's seat in a job."""

import contextlib
import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from stepwell._arguments import named_items, number
from stepwell._arrays import SPARSE, DType, reply_code, warn_if_rounded
from stepwell._attachments import Outgoing
from stepwell._call import Wait
from stepwell._connection import Connection
from stepwell._errors import (
    IN_DOUBT,
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
)
from stepwell._heartbeat import Heartbeat
from stepwell._link import WHEREVER_SMALLER
from stepwell._modes import Mode, Sync, to_mode
from stepwell._optimizers import Group, leave_groups, overrides
from stepwell._push import Packer, Push
from stepwell._reader import View
from stepwell._receiver import Receiver
from stepwell._replica import Replica
from stepwell._results import Reply, to_reply
from stepwell._row_writer import RowWriter
from stepwell._step_stream import StepStreams
from stepwell._tables import Device, Tables
from stepwell._upload import Aliases, OptimizerState, Tensors, Upload, optimizer_state_of
from stepwell.v1 import service_pb2, tensor_pb2

_log = logging.getLogger("stepwell")
_MOST_LATE_PUSHES = 3  # In a row, before a warning.


class Model(View, RowWriter):
    """A worker's handle on a model, from `Client.open`. For one thread at a time.

    Every call rides out a server restart, for up to the client's timeout. A push that ends in
    `Timeout`, `PermissionDenied` or Ctrl-C is in doubt, and the next call first carries it through.
    Repeat the push, which then counts once, or call `pull`. After any other failure the round is
    still open, and the worker may push again or skip.

    Until the handle is closed, left or dropped, a thread shows the server that the worker is alive.
    That keeps its seat from other processes and, outside `Sync`, renews its lease.
    """

    def __init__(
        self,
        connection: Connection,
        seat: service_pb2.OpenResponse.Opened,
        wire: DType,
        device: Device | None,
        wait: Wait,
        receiver: Receiver | None = None,
        extras: service_pb2.Encoding | None = None,
    ) -> None:
        """`extras` asks for more than values in each update, such as attachments."""
        self._encoding = service_pb2.Encoding(wire=reply_code(wire))
        if wire is SPARSE:  # Or the replies would be far larger than the pushes.
            self._encoding.changes_per_byte = WHEREVER_SMALLER
        self._encoding.MergeFrom(extras or service_pb2.Encoding())
        subject = service_pb2.PullRequest(session=seat.session, encoding=self._encoding)
        super().__init__(connection, subject, receiver)
        self._seat = seat
        self._device = device
        self._packer = Packer(self._replica, wire, connection.shards)
        self._cursor = seat.cursor if seat.HasField("cursor") else None
        self._sequence = 0
        self._late_pushes = 0  # In a row.
        # The latest step whose reply listed its contributors, and that list.
        self._contributors: tuple[int, Sequence[str]] = 0, ()
        # A push whose outcome the caller has not been told, and that outcome if it is known.
        self._unanswered: Push | None = None
        self._outcome: Reply | None = None
        self._stream: StepStreams | None = None
        self._closed = False
        self._mode = to_mode(seat.mode)
        self._heartbeat = Heartbeat(connection, seat.session)
        try:
            self._pull(wait)
        except BaseException:
            self._heartbeat.stop()
            raise

    @property
    def name(self) -> str:
        """The model's name on the server."""
        return self._seat.session.model

    @property
    def worker(self) -> str:
        """This worker's name."""
        return self._seat.session.worker

    @property
    def mode(self) -> Mode:
        """When rounds close, as it stood when this worker opened the model."""
        return self._mode

    @property
    def resumed(self) -> bool:
        """Whether the model was there before this worker opened it."""
        return self._seat.resumed

    @property
    def cursor(self) -> bytes | None:
        """The last cursor that this worker committed, in this process or an earlier one."""
        return self._cursor

    def step(
        self,
        grads: Tensors,
        *,
        lr: float | None = None,
        groups: Sequence[Group] | None = None,
        buffers: Tensors | None = None,
        values: Tensors | None = None,
        weight: float = 1.0,
        cursor: bytes | None = None,
        scalars: Mapping[str, float] | None = None,
    ) -> Reply:
        """Pushes gradients for any of the parameters, waits for the round, and refreshes `params`.

        Outside `Sync` a push may be turned away as too stale. Then the reply's `applied` is false,
        `cursor` stays as it was, and `params` is current.

        Args:
            grads: Gradients by name, as `Rows` for a table. What no worker sends is left alone.
            lr: The learning rate of every parameter and table, for this step only. Not under a
                schedule.
            groups: Options for the parameters that they name, for this step only. They override
                `lr`.
            buffers: Values of buffers, which are merged with the other workers'.
            values: New values of parameters or buffers, which are set just before the step and
                commit with it. The server takes the first worker's. In `Sync`, all workers that set
                a parameter must give the same value.
            weight: This push's share of the round's mean, such as its batch size.
            cursor: Bytes, such as a position in the data, that commit with the push.
            scalars: Numbers to average over the round, such as the loss.
        """
        wait = self._begin()
        try:
            request = self._new_request(cursor, number("weight", weight), scalars)
            self._echo_options(request.push)
            if lr is not None or groups:
                request.push.overrides.extend(overrides(lr, groups))
        except (TypeError, ValueError) as error:
            raise self._blame(InvalidArgument(error)) from None
        buffers, values = ({} if given is None else given for given in (buffers, values))
        return self._submit(request, wait, grads, buffers, values)

    def skip(self, *, cursor: bytes | None = None) -> Reply:
        """Sits this round out, waits for it, and refreshes `params`."""
        wait = self._begin()
        request = self._new_request(cursor)
        request.push.skip = True
        return self._submit(request, wait, {}, {}, {})

    def pull(self) -> None:
        """Refreshes `params` without joining a round.

        It settles any push in doubt, so the next push counts as a new one.
        """
        self._pull(self._begin())
        self._unanswered = None

    def add(
        self,
        params: Tensors | None = None,
        *,
        buffers: Tensors | None = None,
        aliases: Aliases | None = None,
        tables: Tables | None = None,
    ) -> None:
        """Adds parameters, buffers or tables to the model.

        A tensor or table that the model already has is kept, so every worker may add it. The first
        worker to do so sets its value: for a reproducible job, give them all the same value.
        """
        wait = self._begin()
        upload = Upload(params, buffers, None, aliases, self._device, tables)
        warn_if_rounded(params, buffers)
        self._upload(upload, wait)
        self._pull(wait)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """A copy of the optimizer's state: each stepped parameter's slots, scalars and "step"."""
        return optimizer_state_of(self._pull_state())

    def load_optimizer_state(self, state: OptimizerState) -> None:
        """Replaces the state of the parameters in `state`. Only at step 0."""
        self._upload(Upload(None, None, state), self._begin())

    def close(self) -> None:
        """Says that this worker has finished, so that rounds stop waiting for it.

        `params` stays readable. Closing again does nothing.
        """
        if self._closed:
            return
        wait = self._begin()
        self._drop_stream()
        self._lookups.cancel()
        request = service_pb2.CloseRequest(session=self._seat.session)
        self._connection.ask("Close", request, service_pb2.CloseResponse, wait)
        self._closed = True
        self._heartbeat.stop()

    def __enter__(self) -> "Model":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """A clean exit closes the model. After an exception the worker keeps its seat."""
        self._exit(kind, self.close)

    def __repr__(self) -> str:
        return f"<stepwell.Model {self.name!r}, worker {self.worker!r}, step {self.global_step}>"

    def _exit(self, kind: type[BaseException] | None, close: Callable[[], None]) -> None:
        """Leaves a `with` block, and calls `close` unless an exception of type `kind` ended it."""
        if self._connection.inherited:
            return
        try:
            if kind is None:
                with contextlib.suppress(NotFound):  # The block may have deleted the model.
                    close()
            elif issubclass(kind, SystemExit) and not self._closed:
                # Even status 0 may come from a handler of SIGTERM, in a worker that will return.
                _log.warning(
                    'worker "%s" of %s exits without close(), so it keeps its seat and rounds wait '
                    "for it; if it has finished, call close() before sys.exit()",
                    self.worker,
                    self.name,
                )
        finally:
            self._let_go()

    def _announce(self) -> None:
        if self.resumed:
            # A warning, so that it shows by default: the values that were passed in were ignored.
            _log.warning("resumed %s at step %d", self.name, self.global_step)

    def _gains_by_sending_ahead(self) -> bool:
        stream = self._stream
        return stream is not None and not stream.shares_memory and not self._connection.inherited

    def _send_ahead(self, grads: Tensors, await_values: Callable[[], None]) -> None:
        """Starts to send some of the next step's gradients, once they are ready. Never blocks.

        The step must then be given the same values, unless `_withdraw` comes first.
        """
        if self._stream is not None:
            part = self._packer.pack(service_pb2.StepRequest(), grads, {}, {})
            self._stream.send_ahead(set(grads), part, await_values)

    def _withdraw(self) -> None:
        """Takes back what was sent ahead: a push that is cut short has no effect."""
        if self._stream is not None and self._stream.ahead:
            self._drop_stream()

    def _begin(self) -> Wait:
        """Starts a user's call: settles any push in doubt, and returns the call's deadline."""
        wait = self._connection.start_wait()
        if self._closed:
            raise self._blame(InvalidArgument("the model is closed; open it again"))
        if self._unanswered is not None and self._outcome is None:
            self._carry_through(self._unanswered, wait, settling=True)
        return wait

    def _settle(self) -> Reply | None:
        """Completes the push in doubt and returns its outcome, or None if there is no such push."""
        if self._unanswered is None:
            return None
        self._begin()
        self._unanswered = None
        return self._outcome

    def _new_request(
        self,
        cursor: bytes | None,
        weight: float | None = None,
        scalars: Mapping[str, float] | None = None,
    ) -> service_pb2.StepRequest:
        request = service_pb2.StepRequest()
        push = request.push
        self._sequence += 1
        push.sequence = self._sequence
        push.encoding.CopyFrom(self._encoding)
        push.encoding.provisional = not self._encoding.changes_per_byte
        if isinstance(cursor, bytes | bytearray | memoryview):
            push.cursor = bytes(cursor)
        elif cursor is not None:
            raise InvalidArgument(f"a cursor is bytes, not {type(cursor).__name__}; encode it")
        if weight is not None:
            push.weight = weight
        if scalars is not None:
            for name, value in named_items("scalars", scalars):
                push.scalars[name] = number(name, value)
        return request

    def _echo_options(self, push: service_pb2.Push) -> None:
        """In `Sync`, adds this worker's options to `push`, for the server to compare.

        In other modes, the last worker to open the model sets the options. A table that was added
        after this worker opened the model is in none of these groups, even if it has the name of a
        dropped table, and so keeps the options that the model has for it.
        """
        if isinstance(self._mode, Sync):
            if dropped := self._replica.dropped:
                leave_groups(self._seat.hyperparameters, dropped.difference(self._replica.by_name))
            push.hyperparameters.CopyFrom(self._seat.hyperparameters)

    def _submit(
        self,
        request: service_pb2.StepRequest,
        wait: Wait,
        grads: Tensors,
        buffers: Tensors,
        values: Tensors,
        attachments: Sequence[Outgoing] = (),
    ) -> Reply:
        """Makes the push that `_new_request` began."""
        try:
            packed = self._packer.pack(request, grads, buffers, values)
            if self._stream is not None and (ahead := self._stream.ahead):
                rest = {name: grad for name, grad in grads.items() if name not in ahead}
                packed.rest = self._packer.pack(request, rest, buffers, values)
        except (TypeError, ValueError) as error:
            raise self._blame(InvalidArgument(error)) from None
        if self._unanswered is not None:
            return self._answer_repeat(self._unanswered, packed)
        if attachments:
            request.push.attachments.extend(attachment.spec for attachment in attachments)
        if framed := [attachment for attachment in attachments if attachment.contents]:
            upload = Upload(None, None, None, attachments=framed)
            self._send_upload(upload, wait, request.push.sequence)
        try:
            self._outcome, self._unanswered = None, packed
            reply = self._carry_through(packed, wait, settling=False)
        except BaseException:
            if self._unanswered is packed:
                packed.own_values(self._replica)
            raise
        # No call follows, so no signal's handler runs between this and the caller's next line.
        self._unanswered = None
        return reply

    def _answer_repeat(self, earlier: Push, push: Push) -> Reply:
        """Returns the outcome of `earlier`, a push that was in doubt, if `push` repeats it."""
        outcome, repeats = self._outcome, push.repeats(earlier)
        assert outcome is not None
        self._unanswered = None
        if repeats:
            return outcome
        raise self._blame(
            InvalidArgument(
                f"an earlier push was in doubt, and is settled at step {outcome.global_step}; "
                "this push differs from it and was not sent, so go on from global_step"
            )
        )

    def _carry_through(self, push: Push, wait: Wait, settling: bool) -> Reply:
        """Sends `push` until its outcome is known, or else leaves it in doubt."""
        try:
            self._connection.retry(wait, lambda: self._try_push(push, wait))
        except IN_DOUBT as error:
            doubt = (
                "an earlier push is still in doubt, so this call did nothing of its own"
                if settling
                else "the push is in doubt, so repeat it or call pull()"
            )
            raise self._blame(error.restated(f"{error}; {doubt}")) from None
        except Error as error:
            # Otherwise it stays in doubt, or the next push would be made from uncommitted values.
            if not self._replica.uncommitted:
                self._unanswered = None
            if settling:
                raise error.restated(
                    f"{error} (that was the push in doubt; this call did nothing of its own)"
                ) from None
            raise
        outcome = self._replica.header.outcome
        sent, reply = push.request.push, to_reply(outcome, self._contributors[1])
        if outcome.contributors:
            self._contributors = outcome.step, tuple(reply.contributors)
        if sent.HasField("cursor") and (reply.applied or reply.vetoed or sent.skip):
            self._cursor = sent.cursor
        self._note_lateness(not (reply.applied or reply.vetoed or sent.skip))
        self._outcome = reply
        return reply

    def _note_lateness(self, late: bool) -> None:
        self._late_pushes = self._late_pushes + 1 if late else 0
        if self._late_pushes == _MOST_LATE_PUSHES:
            _log.warning(
                'the last %d pushes of worker "%s" to %s came too late to count; raise the '
                "mode's grace or max_staleness, or give this worker less to do",
                self._late_pushes,
                self.worker,
                self.name,
            )

    def _try_push(self, push: Push, wait: Wait) -> None:
        if self._replica.uncommitted:
            self._repair(wait)
        if (held := self._replica.held) is not None:
            push.request.push.held.CopyFrom(held)
        push.request.push.known_contributors = self._contributors[0]
        if push.rest is None:
            self._withdraw()
        # The stream is put back only once it has answered, so Ctrl-C cannot leave it half read.
        stream, self._stream = self._stream, None
        # A follower can answer ahead only if this push is sure to make the next step that it takes.
        is_new, push.was_sent = stream is not None and not push.was_sent, True
        makes_step = isinstance(self._mode, Sync) and not push.request.push.between_steps
        stream = stream or StepStreams(self._connection, self._seat.session, wait)
        part = push.rest if push.rest and stream.ahead else push
        try:
            stream.exchange(part, self._replica, wait, is_new and makes_step and held is not None)
        except BaseException:
            stream.cancel()
            raise
        self._stream = stream
        if self._replica.mismatched:
            outcome = self._replica.header.outcome
            self._repair(wait)
            self._replica.header.outcome.CopyFrom(outcome)

    def _pull(self, wait: Wait, resend: Sequence[int] = ()) -> None:
        """`resend` are the positions of tensors to get even if they have not changed."""
        self._withdraw()  # The list of tensors may grow, and the caller may reuse what it lent.
        self._pull_into(self._replica, self._request_for(resend), wait)

    def _repair(self, wait: Wait) -> None:
        """Pulls again the tensors that are uncommitted, or whose deltas failed their checksums."""
        try:
            self._pull(wait, resend=sorted(self._replica.uncommitted))
        except ResourceExhausted as error:  # This must not be taken for a refusal of the push.
            raise Unavailable(str(error)) from None

    def _pull_exactly(self, receiver: Receiver, resend: Sequence[int]) -> None:
        """Pulls the tensors at the positions `resend` into `receiver`, always as float32."""
        request = self._request_for(resend)
        request.ClearField("encoding")
        self._pull_into(receiver, request, self._begin())

    def _request_for(self, resend: Sequence[int]) -> service_pb2.PullRequest:
        request = service_pb2.PullRequest(resend=resend)
        request.MergeFrom(self._subject)
        return request

    def _set_step_count(self, table: str, steps: int) -> None:
        """Sets the count of steps in a table's optimizer state. Only at step 0."""
        upload = Upload(None, None, None)
        upload.specs.append(copy.copy(self._replica.table(table).spec))
        upload.specs[0].steps = steps
        self._upload(upload, self._begin())

    def _pull_state(self) -> Replica:
        wait = self._begin()
        replica = Replica()
        request = service_pb2.PullRequest(session=self._seat.session, optimizer_state=True)
        self._pull_into(replica, request, wait)
        return replica

    def _upload(self, upload: Upload, wait: Wait) -> None:
        self._withdraw()  # It was staged against the list of tensors that is about to grow.
        self._send_upload(upload, wait)

    def _send_upload(self, upload: Upload, wait: Wait, sequence: int = 0) -> None:
        upload.send(self._connection, self._seat.session, wait, sequence)

    def _change_table(self, change: tensor_pb2.TableChange) -> None:
        self._withdraw()  # It was staged against the list of tensors that is about to change.
        super()._change_table(change)
        self._pull(self._begin())

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.cancel()

    def _let_go(self) -> None:
        """Ends the streams and the heartbeat. The worker keeps its seat."""
        self._drop_stream()
        self._lookups.cancel()
        self._heartbeat.stop()

    def _blame(self, error: Error) -> Error:
        """Adds the model's and the worker's names to an error, as the server does to its own."""
        return error.restated(f'model "{self.name}", worker "{self.worker}": {error}')
