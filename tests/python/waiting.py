"""Waiting for things that happen elsewhere."""

import os
import threading
import time
from concurrent.futures import Future

import stepwell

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


def despite_timeouts(call):
    """For a client whose timeout is so short that a busy machine may miss it."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call()
        except stepwell.Timeout:  # noqa: PERF203
            if time.monotonic() > deadline:
                raise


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
