"""Ctrl-C, or any signal whose handler raises, is safe at any moment of any call."""

import collections
import contextlib
import gc
import logging
import pathlib
import queue
import random
import signal
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import numpy as np
import pytest

import stepwell
from stepwell._primaries import Primaries
from stepwell._threads import spawn
from tests.python.waiting import PATIENCE

INTERRUPTS = 250  # On one server, and as many on three.
PACKAGE = str(pathlib.Path(stepwell.__file__).parent)
SIZE = 40_000


class Interrupter:
    """Interrupts calls at drawn moments, with a real signal."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._has_raised = False
        self.counts = collections.Counter()

    def handle(self, number, frame):
        stack = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if any(file.startswith(PACKAGE) for file in stack):
            self._has_raised = True
            raise KeyboardInterrupt

    def repeat(self, call, *arguments, **options):
        """Makes the call until it returns, as a script might. Only the first try is interrupted."""
        self._has_raised = False
        signal.setitimer(signal.ITIMER_REAL, 10 ** self._random.uniform(-5.3, -2.3))
        try:
            result = call(*arguments, **options)
        except KeyboardInterrupt:
            self.counts[call.__name__] += 1
            return call(*arguments, **options)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not self._has_raised, "the interrupt was swallowed"
        return result


@contextlib.contextmanager
def interrupting(seed):
    interrupter = Interrupter(seed)
    previous = signal.signal(signal.SIGALRM, interrupter.handle)
    try:
        yield interrupter
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.fixture
def no_foreign_code(monkeypatch):
    """Keeps what others have left in this process from running in the middle of our calls.

    Python ignores an exception in a finalizer or a gc callback, such as Hypothesis's and JAX's.
    One in `logging` can leave the lock of pytest's handler held, and hang a later test's threads.
    """
    monkeypatch.setattr(logging.getLogger("stepwell"), "disabled", True)
    gc.collect()
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:0] = callbacks


@pytest.mark.usefixtures("no_foreign_code")
@pytest.mark.parametrize("servers", ["server", "three_shards"])
def test_the_model_is_the_sum_of_the_acknowledged_pushes(request, name, servers):
    running = request.getfixturevalue(servers)
    address = running.address if servers == "server" else running.addresses[0]
    client = stepwell.connect(address, timeout=60)
    options = {"optimizer": stepwell.SGD(lr=1), "tables": {"t": stepwell.Table(1, init=None)}}
    client.open(name, {"w": np.zeros(SIZE)}, **options)
    steps = total = 0
    with interrupting(seed=servers) as interrupter:
        while interrupter.counts.total() < INTERRUPTS:
            model = interrupter.repeat(client.open, name)
            for _ in range(2):
                assert interrupter.repeat(model.lookup, "t", [7]).tolist() == [[-total]]
                steps, total = steps + 1, total + steps % 3
                size = np.float32((steps - 1) % 3)
                grads = {"w": np.full(SIZE, size), "t": stepwell.Rows([7], [[size]])}
                assert interrupter.repeat(model.step, grads).global_step == steps
                assert (model.params["w"] == -total).all()
            interrupter.repeat(model.close)
    assert interrupter.counts.keys() == {"open", "lookup", "step", "close"}
    assert (client.read(name).params["w"] == -total).all()


def test_a_brief_thread_is_never_finalized_by_its_starter(monkeypatch):
    """That runs a weak reference's callback, in which an interrupt would be lost."""
    finalizers, interval = queue.SimpleQueue(), sys.getswitchinterval()

    class Watched(threading.Thread):
        def __del__(self):
            finalizers.put(threading.get_ident())

    monkeypatch.setattr("stepwell._threads.threading", SimpleNamespace(Thread=Watched))
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(300):
            spawn("brief", int)
            assert finalizers.get(timeout=PATIENCE) != threading.get_ident()
    finally:
        sys.setswitchinterval(interval)


def test_a_pause_of_this_process_does_not_use_up_the_time_to_connect(server, monkeypatch):
    pauses, survey = [], Primaries.survey
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(pauses))

    def survey_after_a_pause(*arguments):
        if pauses:
            survey(*arguments)
        else:
            pauses.append(2 * PATIENCE)

    monkeypatch.setattr(Primaries, "survey", survey_after_a_pause)
    monkeypatch.setattr("stepwell._primaries.time", clock)
    client = stepwell.connect(server.address, connect_timeout=PATIENCE)
    assert pauses and client.status().version == stepwell.__version__


def test_an_open_that_arrives_after_its_successor_does_not_fence_it(client, name, monkeypatch):
    model = client.open(name, {"w": [0.0]}, optimizer=stepwell.SGD(lr=1))
    with monkeypatch.context() as patch, pytest.raises(stepwell.Fenced):
        patch.setattr(stepwell._opening, "time", SimpleNamespace(monotonic_ns=lambda: 1))
        client.open(name)
    assert model.step({"w": [1.0]}).global_step == 1
