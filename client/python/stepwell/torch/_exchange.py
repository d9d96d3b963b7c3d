"""One push of a DiLoCo site, from its start until its result has been merged."""

import stepwell
from stepwell._threads import Task
from stepwell.torch._error_buffer import Unsent
from stepwell.torch._fragments import Sent
from stepwell.torch._parcel import Parcel
from stepwell.torch._resume import Commit
from stepwell.torch._seat import Seat


class Exchange:
    """A push and its reply. Nothing else may use the model's handle until it has finished."""

    def __init__(
        self, seat: Seat, sent: Sent, unsent: Unsent, parcel: Parcel, commit: Commit
    ) -> None:
        self._seat = seat
        self.sent = sent
        self.unsent = unsent  #: The error buffer, if the push counts.
        self.parcel = parcel
        self.commit = commit
        self._background: Task[stepwell.Reply] | None = None
        self._reply: stepwell.Reply | None = None

    def start_in_background(self) -> None:
        task = Task("exchange", self._carry_on)
        self._background = task
        try:
            task.start()
        except BaseException:
            task.drop()
            self._background = None
            raise

    def finish(self) -> stepwell.Reply:
        """Waits for the outcome. If the push is left in doubt, call it again."""
        if (task := self._background) is None:
            return self._carry_on()
        task.wait()  # Ctrl-C here leaves the thread to carry on.
        self._background = None
        return task.result()

    def _carry_on(self) -> stepwell.Reply:
        if self._reply is None:
            self._reply = self._seat.model._settle()
        if self._reply is None:
            self._reply = self._seat.push(self.parcel)
        return self._reply
