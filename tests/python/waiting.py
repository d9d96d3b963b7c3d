"""Waiting for things that happen elsewhere.

On a busy machine any process, and any fsync, may stall for seconds. So a short timeout may cover
only a call that is meant to expire. Whatever must succeed gets PATIENCE, or is repeated.
"""

import contextlib
import functools
import os
import re
import subprocess
import threading
import time
from concurrent.futures import Future

import stepwell
from stepwell._call import Wait

PATIENCE = 60


def in_background(function, *args, **kwargs):
    """A future of the call. If it never returns, it does not keep pytest from exiting."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def is_stopped(pid):
    """Whether all of a child's threads have stopped, which may be a while after SIGSTOP."""
    return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None


def despite_timeouts(call, error=stepwell.Timeout):
    """For a client whose timeout is so short that a busy machine may miss it."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call()
        except error:  # noqa: PERF203
            if time.monotonic() > deadline:
                raise


def despite_stalls(experiment, longest_pause=1):
    """Runs an experiment about the server's timers, which a pause of the machine makes void.

    It is repeated only if it fails and such a pause was seen. Any other failure is the test's.
    """

    def watch(pauses, ended):
        last = time.monotonic()
        while not ended.wait(0.05):
            pauses.append(time.monotonic() - last)
            last += pauses[-1]

    while True:
        pauses, ended = [0], threading.Event()
        in_background(watch, pauses, ended)
        try:
            return experiment()
        except AssertionError:
            if max(pauses) < longest_pause:
                raise
        finally:
            ended.set()


def despite_silence(ask):
    """Repeats a request for a status that lacks a shard's part, as it does after 2 s of silence.

    A shard that a test has frozen stays silent, so in the end that status is returned.
    """

    @functools.wraps(ask)
    def ask_until_whole(*args, **kwargs):
        deadline = time.monotonic() + PATIENCE / 4
        while True:
            status = ask(*args, **kwargs)
            if "it does not answer" not in str(status) or time.monotonic() > deadline:
                return status
            time.sleep(0.05)

    return ask_until_whole


class _HeldWait(Wait):
    """Its time starts to run once the future `start` is done."""

    def __init__(self, timeout, reason, start):
        super().__init__(timeout, reason)
        self._start = start

    def for_another(self, reason):
        return _HeldWait(self.timeout, reason + self.trouble, self._start)

    def remaining(self):
        if not self._start.done():
            return self.timeout
        return self._start.result() + self.timeout - time.monotonic()


@contextlib.contextmanager
def timing_out(handle, once=lambda: True, after=0.2, match=None):
    """Expects a Timeout of a patient Python client, or of a model of one, in the block.

    Its calls there expire `after` seconds from when `once()` comes true, however late that is.
    """
    connection = handle._connection
    start = in_background(lambda: eventually(once) or time.monotonic())
    usual = connection.start_wait
    connection.start_wait = lambda timeout=None: _HeldWait(after, usual().reason, start)
    try:
        yield
    except stepwell.Timeout as error:
        assert re.search(match or "", str(error)), error
    else:
        raise AssertionError("nothing timed out")
    finally:
        del connection.start_wait


def await_timeout(call, match="", until=lambda: True):
    """Repeats a call of a hasty client, in any language. It must time out every time.

    It may do so before it has got anywhere, so this goes on until the error has `match` and
    `until()` holds.
    """
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            call()
        except stepwell.Timeout as error:  # noqa: PERF203
            if re.search(match, str(error)) and until():
                return
            assert time.monotonic() < deadline, error
        else:
            raise AssertionError("the call did not time out")


def run_command(command, **options):
    """Runs `stepwell` on a server that is up, and again if it gave up connecting, after 3 s."""
    deadline = time.monotonic() + PATIENCE
    while True:
        done = subprocess.run(command, check=False, **options)
        if "no Stepwell server at" not in str(done.stderr) or time.monotonic() > deadline:
            return done


def has_pushed(client, model):
    """Whether the open round holds a push."""
    return any(worker.pushed for worker in client.status(model).models[model].workers)


def await_push(client, model):
    """Returns once a push is waiting for its round."""
    eventually(lambda: client.status(model).models[model].waiting_for)


def flush(call):
    """Returns once all that was given to the call's `send` has gone out."""
    sent = threading.Event()

    def mark():
        sent.set()
        yield from ()

    call.send(mark())
    assert sent.wait(PATIENCE)
