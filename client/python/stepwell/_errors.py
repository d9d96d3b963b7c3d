"""The errors of every call. Each but `Diverged` and `FeedBroken` is one gRPC status code."""

from collections.abc import Iterable

from stepwell.v1 import service_pb2

_DETAIL_KEY = "stepwell-error-bin"


class Error(Exception):
    """The base of all Stepwell's errors. The message is for people, and the attributes for code."""

    #: Narrows the kind of error, if the server said more: "short_of_memory", "short_of_disk",
    #: "options_differ", "values_differ", "gradient_edits_differ", "diverged", "feed_broken",
    #: "wrong_server", "not_primary" or "wrong_base".
    reason: str | None = None
    #: The name of the tensor at fault, if the server gave one.
    tensor: str | None = None

    def restated(self, message: str) -> "Error":
        """A copy of this error with another message."""
        error = type(self)(message)
        error.reason, error.tensor = self.reason, self.tensor
        return error


class InvalidArgument(Error, ValueError):
    """The call cannot be carried out as it is. The message gives the remedy."""


class NonFinite(Error, ArithmeticError):
    """A push held a NaN, an infinity, or a gradient too large to square. Push again, or skip."""


class Diverged(Error, ArithmeticError):
    """A step has left a value that is not finite. No push is taken until the model is restored."""


class NotFound(Error, LookupError):
    """There is no such model or checkpoint."""


class AlreadyExists(Error):
    """The name belongs to another run, process or checkpoint."""


class Unavailable(Error, ConnectionError):
    """No server answers at the address."""


class Timeout(Error, TimeoutError):
    """The time ran out. The message says who was awaited."""


class PermissionDenied(Error):
    """The caller may not do this."""


class ResourceExhausted(Error):
    """The server is short of memory or disk, or a stated limit was reached."""


class Fenced(Error):
    """This worker has opened the model again elsewhere. The handle is of no further use."""


class RolledBack(Error):
    """The model was restored or rolled back. Open it again, and resume from its cursor."""


class FeedBroken(RolledBack):
    """The server cannot tell which rows have changed since that step. Scan the whole table."""


class StateLost(Error):
    """The server has less than it acknowledged: its volume is empty, older or damaged.

    `DiLoCo` also raises it for a site that has lost its own file of state.
    """


#: After these, a push may still be in its round. A token can be withdrawn while it waits there.
IN_DOUBT = (Timeout, PermissionDenied)

_BY_CODE: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": InvalidArgument,
    "OUT_OF_RANGE": NonFinite,
    "NOT_FOUND": NotFound,
    "ALREADY_EXISTS": AlreadyExists,
    "UNAVAILABLE": Unavailable,
    "CANCELLED": Unavailable,  # A server that is stopping cancels its calls.
    "DEADLINE_EXCEEDED": Timeout,
    "PERMISSION_DENIED": PermissionDenied,
    "UNAUTHENTICATED": PermissionDenied,
    "RESOURCE_EXHAUSTED": ResourceExhausted,
    "FAILED_PRECONDITION": Fenced,
    "ABORTED": RolledBack,
    "DATA_LOSS": StateLost,
}


def from_status(code: str, message: str, trailers: Iterable[tuple[str, str | bytes]] = ()) -> Error:
    """The error for a gRPC status, whose code is given by name, and its trailing metadata."""
    error = _for_code(code, message)
    for key, value in trailers:
        if key == _DETAIL_KEY and isinstance(value, bytes):
            detail = service_pb2.ErrorDetail.FromString(value)
            if detail.reason == detail.REASON_DIVERGED:
                error = Diverged(message)
            elif detail.reason == detail.REASON_FEED_BROKEN:
                error = FeedBroken(message)
            error.tensor = detail.tensor or None
            if detail.reason and detail.reason in detail.Reason.values():
                error.reason = detail.Reason.Name(detail.reason).removeprefix("REASON_").lower()
    return error


def _for_code(code: str, message: str) -> Error:
    if code in _BY_CODE:
        return _BY_CODE[code](message)
    # gRPC reports a connection that breaks in the middle of a message under these.
    if code in ("INTERNAL", "UNKNOWN"):
        return Unavailable(message)
    return Error(f"the server answered {code}: {message}")
