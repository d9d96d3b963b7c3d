"""Talking to every shard at once."""

import threading
from collections.abc import Callable, Sequence

from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import Unavailable


def on_each_shard(
    connection: Connection, calls: Sequence[Call], wait: Wait, work: Callable[[int, Wait], None]
) -> None:
    """Runs `work` for each shard on a thread of its own, where it may block on that one of `calls`.

    The first failure aborts all the calls, and is raised once no thread is left.
    """
    failures: list[BaseException] = []

    def fail(error: BaseException) -> None:
        failures.append(error)
        for call in calls:
            call.abort()

    def run(shard: int) -> None:
        try:
            work(shard, wait.for_another(connection.describe(shard)))
        except Unavailable as error:
            fail(error.restated(f"{connection.describe(shard)}: {error}"))
        except BaseException as error:
            fail(error)

    threads = [
        threading.Thread(target=run, args=[shard], name="stepwell-shard", daemon=True)
        for shard in range(1, len(calls))
    ]
    try:
        for thread in threads:
            thread.start()
        run(0)
        for thread in threads:
            thread.join()
    except BaseException as error:  # Ctrl-C.
        fail(error)
        for thread in threads:
            if thread.is_alive():
                thread.join()
        raise
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
