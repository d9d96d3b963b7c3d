"""Runs the phases of an exchange on several shards. Each shard goes through them in order."""

import functools
from collections.abc import Callable, Mapping

from stepwell._call import Messages, Wait
from stepwell._connection import Connection
from stepwell._errors import Unavailable
from stepwell._threads import Task

#: Moving fewer bytes than this, over all shards, takes less time than starting threads for it.
LEAST_FOR_THREADS = 512 << 10

#: One phase for one shard. It may block on the call to that shard.
Phase = Callable[[int, Wait], None]


def in_turn(
    connection: Connection, calls: Mapping[int, Messages], wait: Wait, *phases: Phase
) -> None:
    """Runs each phase for every shard of `calls`, on this thread. The caller cancels the calls."""
    for phase in phases:
        for shard in calls:
            _run(connection, shard, wait, phase)


def at_once(
    connection: Connection, calls: Mapping[int, Messages], wait: Wait, *phases: Phase
) -> None:
    """Runs the phases on a thread for each shard of `calls`.

    The first failure cancels all the calls, and is raised once no thread is left.
    """
    failures: list[Exception] = []

    def cancel_all() -> None:
        for call in calls.values():
            call.cancel()

    def run(shard: int) -> None:
        try:
            for phase in phases:
                _run(connection, shard, wait, phase)
        except Exception as error:
            failures.append(error)
            cancel_all()

    first, *others = calls
    tasks = [Task("shard", functools.partial(run, shard)) for shard in others]
    try:
        for task in tasks:
            task.start()
        run(first)
        for task in tasks:
            task.result()
    except BaseException:  # Ctrl-C.
        cancel_all()
        for task in tasks:
            task.drop()
        raise
    if failures:
        raise failures[0]


def _run(connection: Connection, shard: int, wait: Wait, phase: Phase) -> None:
    try:
        phase(shard, wait.for_another(connection.describe(shard)))
    except Unavailable as error:
        raise error.restated(f"{connection.describe(shard)}: {error}") from None
