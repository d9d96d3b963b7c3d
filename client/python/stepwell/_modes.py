"""The modes, which decide when a round closes."""

import os
from dataclasses import KW_ONLY, dataclass

from stepwell._arguments import number, seconds, whole_number
from stepwell._errors import InvalidArgument
from stepwell.v1 import service_pb2 as pb

_WORKER_COUNTS = range(1, 2**32)


@dataclass(frozen=True)
class Sync:
    """A round closes once each of `workers` workers has pushed, skipped or finished."""

    workers: int


@dataclass(frozen=True)
class Elastic:
    """A round closes once every live worker has pushed, or `grace` after the `min_workers`-th has.

    A push that comes after its round is turned away.

    Args:
        min_workers: No round closes with fewer pushes. Each worker that finishes lowers this by
            one.
        grace: How many seconds a round waits for the others once it has `min_workers` pushes.
        lease: A worker that has not been heard from for this many seconds is not waited for.
    """

    min_workers: int
    grace: float
    _: KW_ONLY
    lease: float = 10.0


@dataclass(frozen=True)
class Async:
    """Each push is a step, whatever step its worker started from.

    Args:
        max_staleness: A push made from parameters more steps old than this is turned away.
        max_ahead: A worker that leads the slowest by more pushes than this waits for its reply.
        pushes_per_step: How many pushes are averaged into a step.
        staleness_exponent: Gradients are multiplied by `(1 + staleness) ** -staleness_exponent`.
        lease: A worker that has not been heard from for this many seconds is not waited for.
    """

    max_staleness: int | None = None
    max_ahead: int | None = None
    pushes_per_step: int = 1
    _: KW_ONLY
    staleness_exponent: float = 0.0
    lease: float = 10.0


Mode = Sync | Elastic | Async


def default_mode(worker: str | int | None) -> Sync | None:
    """The mode for a worker that gives none, if the model is new or `Sync`. None keeps the model's.

    A script that has neither a launcher nor a worker's name is alone, whoever came before it.
    """
    size = os.environ.get("WORLD_SIZE")
    if not size:
        return Sync(1) if worker is None else None
    if not size.isdecimal():
        raise InvalidArgument(f"WORLD_SIZE must be a number of workers, not {size!r}")
    return Sync(int(size))


def mode_message(mode: Mode) -> pb.Mode:
    if isinstance(mode, Sync):
        workers = whole_number("workers", mode.workers, _WORKER_COUNTS)
        return pb.Mode(sync=pb.Mode.Sync(workers=workers))
    if isinstance(mode, Elastic):
        elastic = pb.Mode.Elastic(
            min_workers=whole_number("min_workers", mode.min_workers, _WORKER_COUNTS),
            grace=number("grace", mode.grace),
            lease=seconds("lease", mode.lease),
        )
        return pb.Mode(elastic=elastic)
    if isinstance(mode, Async):
        asynchronous = pb.Mode.Async(
            max_staleness=_bound("max_staleness", mode.max_staleness),
            max_ahead=_bound("max_ahead", mode.max_ahead),
            pushes_per_step=whole_number("pushes_per_step", mode.pushes_per_step, _WORKER_COUNTS),
            staleness_exponent=number("staleness_exponent", mode.staleness_exponent),
            lease=seconds("lease", mode.lease),
        )
        return pb.Mode(asynchronous=asynchronous)
    raise InvalidArgument(
        "mode must be like stepwell.Sync(workers=2), Elastic(min_workers=2, grace=5) or Async(), "
        f"not {mode!r}"
    )


def to_mode(message: pb.Mode) -> Mode:
    if message.HasField("elastic"):
        elastic = message.elastic
        return Elastic(elastic.min_workers, elastic.grace, lease=elastic.lease)
    if message.HasField("asynchronous"):
        options = message.asynchronous.ListFields()
        return Async(**{field.name: value for field, value in options})
    return Sync(message.sync.workers)


def worker_name(worker: str | int | None, mode: Mode | None) -> str:
    if worker is not None:
        return str(worker)
    if isinstance(mode, Elastic | Async):
        raise InvalidArgument(
            f"{type(mode).__name__} needs worker=, a name that no other worker has and that stays "
            "the same when this one restarts"
        )
    return os.environ.get("RANK") or "0"


def _bound(what: str, value: int | None) -> int | None:
    return None if value is None else whole_number(what, value, range(2**64))
