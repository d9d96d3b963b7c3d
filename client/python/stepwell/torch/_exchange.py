"""One push of a DiLoCo site, from its start until its result has been merged."""

import threading
from concurrent.futures import Future

import stepwell
from stepwell.torch._fragments import Sent
from stepwell.torch._parcel import Parcel
from stepwell.torch._resume import Commit
from stepwell.torch._seat import Seat


class Exchange:
    """While it is open, it has the use of the model's handle."""

    def __init__(self, seat: Seat, sent: Sent, parcel: Parcel, commit: Commit) -> None:
        self._seat = seat
        self.sent = sent
        self.parcel = parcel
        self.commit = commit
        self._background: Future[stepwell.Reply] | None = None
        self._reply: stepwell.Reply | None = None

    def start_in_background(self) -> None:
        future = self._background = Future()

        def run() -> None:
            try:
                future.set_result(self._carry_on())
            except BaseException as error:
                future.set_exception(error)

        # Not in an executor, whose threads hold up the exit of a script that has failed.
        threading.Thread(target=run, name="stepwell-exchange", daemon=True).start()

    def finish(self) -> stepwell.Reply:
        """Waits for the outcome. If the push is left in doubt, call it again."""
        if (future := self._background) is None:
            return self._carry_on()
        future.exception()  # Waits. Ctrl-C here leaves the thread to carry on.
        self._background = None
        return future.result()

    def _carry_on(self) -> stepwell.Reply:
        if self._reply is None:
            self._reply = self._seat.model._settle()
        if self._reply is None:
            self._reply = self._seat.push(self.parcel)
        return self._reply
