"""Talking to several shards. Work comes in phases, which each shard goes through in order."""

import functools
from collections.abc import Callable, Mapping

from stepwell._call import Messages, Wait
from stepwell._connection import Connection
from stepwell._errors import Unavailable
from stepwell._threads import Task

#: Moving fewer bytes than this, over all shards, takes less time than starting threads for it.
LEAST_FOR_THREADS = 512 << 10

#: Is given a shard, and may block on the call to it.
Phase = Callable[[int, Wait], None]


def in_turn(
    connection: Connection, calls: Mapping[int, Messages], wait: Wait, *phases: Phase
) -> None:
    """Runs each phase for every shard of `calls`, on this thread. The caller cancels them."""
    for phase in phases:
        for shard in calls:
            _run(connection, shard, wait, phase)


def at_once(
    connection: Connection, calls: Mapping[int, Messages], wait: Wait, *phases: Phase
) -> None:
    """Gives each shard of `calls` a thread.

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
