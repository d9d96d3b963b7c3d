"""Talking to every shard at once."""

import functools
from collections.abc import Callable, Sequence

from stepwell._call import Messages, Wait
from stepwell._connection import Connection
from stepwell._errors import Unavailable
from stepwell._threads import Task


def on_each_shard(
    connection: Connection, calls: Sequence[Messages], wait: Wait, work: Callable[[int, Wait], None]
) -> None:
    """Runs `work` for each shard on a thread of its own, where it may block on that one of `calls`.

    The first failure cancels all the calls, and is raised once no thread is left.
    """
    failures: list[Exception] = []

    def cancel_all() -> None:
        for call in calls:
            call.cancel()

    def run(shard: int) -> None:
        try:
            work(shard, wait.for_another(connection.describe(shard)))
        except Unavailable as error:
            failures.append(error.restated(f"{connection.describe(shard)}: {error}"))
            cancel_all()
        except Exception as error:
            failures.append(error)
            cancel_all()

    tasks = [Task("shard", functools.partial(run, shard)) for shard in range(1, len(calls))]
    try:
        for task in tasks:
            task.start()
        run(0)
        for task in tasks:
            task.result()
    except BaseException:  # Ctrl-C.
        cancel_all()
        for task in tasks:
            task.drop()
        raise
    if failures:
        raise failures[0]
