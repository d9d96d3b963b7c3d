"""Signals, forks and exits, each in a Python process of its own."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import stepwell
from tests.python.waiting import PATIENCE, await_push, in_background

PLAIN = stepwell.SGD(lr=1)
PRELUDE = """
import os, signal, sys, stepwell
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
client = stepwell.connect(sys.argv[1], connect_timeout=60)
name = sys.argv[2]

def open_model(name=name, workers=1):
    return client.open(name, {"w": [0]}, optimizer=stepwell.SGD(lr=1), mode=stepwell.Sync(workers))
"""


@pytest.fixture
def python(server, name):
    """Starts a script, after the prelude."""
    started = []

    def start(script, **environment):
        command = [sys.executable, "-uc", PRELUDE + textwrap.dedent(script), server.address, name]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, text=True, env=os.environ | environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def output_of(process):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output.splitlines()


def join(client, name):
    return client.open(name, {"w": [0]}, optimizer=PLAIN, mode=stepwell.Sync(2), worker="1")


def test_ctrl_c_interrupts_every_wait_outside_a_round(python):
    process = python("""
        import threading, time

        def interrupt_once_blocked():
            main = threading.main_thread().ident
            while sys._current_frames()[main].f_code is not stepwell._call.Call.read.__code__:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        open_model()
        reader = client.read(name)
        for wait in (
            lambda: open_model(name + "-pair", workers=2),
            lambda: client.read(name + "-missing", wait=True),
            lambda: reader.pull(after=0),
        ):
            try:
                threading.Timer(0.1, interrupt_once_blocked).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        reader.pull()
    """)
    assert output_of(process) == ["interrupted"] * 3


def test_ctrl_c_interrupts_a_step_and_the_worker_keeps_its_seat(python, client, name):
    process = python("""
        with open_model(workers=2) as model:
            model.step({"w": [2]})
    """)
    join(client, name)
    await_push(client, name)
    process.send_signal(signal.SIGINT)

    assert process.communicate(timeout=PATIENCE)[1].endswith("KeyboardInterrupt\n")
    assert process.returncode == -signal.SIGINT
    workers = client.status(name).models[name].workers
    assert [(worker.name, worker.finished) for worker in workers] == [("0", False), ("1", False)]


def test_the_call_after_ctrl_c_settles_the_interrupted_push(python, client, name):
    process = python("""
        with open_model(workers=2) as model:
            try:
                model.step({"w": [2]}, cursor=b"kept")
            except KeyboardInterrupt:
                print("interrupted")
            model.pull()
            print(model.global_step, model.params["w"], model.cursor)
    """)
    other = join(client, name)
    await_push(client, name)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"

    other.step({"w": [4]})
    assert output_of(process) == ["1 [-3.] b'kept'"]


@pytest.mark.parametrize("seconds", [1.5, pytest.param(70, marks=pytest.mark.slow)])
def test_a_pause_longer_than_the_timeout_keeps_the_place(python, client, name, seconds):
    """The longer pause outlasts several keepalive pings too."""
    process = python(
        f"""
        import time
        from tests.python.waiting import despite_timeouts

        open_model(workers=2)
        client = stepwell.connect(client.address, timeout=1, connect_timeout=60)
        model = despite_timeouts(lambda: open_model(workers=2))
        for pause in (0, {seconds}):
            time.sleep(pause)
            try:
                model.step({{"w": [2]}})
            except stepwell.Timeout:
                despite_timeouts(model.pull)
    """,
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    other = join(client, name)
    replies = in_background(lambda: [other.step({"w": [4]}) for _ in range(2)])
    assert [reply.contributors for reply in replies.result(seconds + PATIENCE)] == [["0", "1"]] * 2
    assert other.params["w"].tolist() == [-6]
    output_of(process)


def test_a_forked_child_neither_uses_nor_breaks_the_connection(python, client, name):
    process = python("""
        with open_model() as model:
            model.step({"w": [1]})
            if os.fork() == 0:
                print(model.params["w"])
                for call in (model.skip, client.status, lambda: stepwell.connect(client.address)):
                    try:
                        call()
                    except stepwell.Error as error:
                        print("fork" in str(error))
            else:
                print(os.wait()[1], client.read(name).finished)
                model.step({"w": [1]})
    """)
    assert output_of(process) == ["[-1.]", "True", "True", "True", "0 False"]
    assert client.read(name).params["w"].tolist() == [-2]


def test_exiting_without_closing_is_quiet_and_keeps_the_seat(python, client, name):
    process = python("""
        import threading
        model = open_model()
        model.step({"w": [1]})
        threading.Thread(target=client.read(name).pull, args=[1], daemon=True).start()
    """)
    assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0
    assert not client.read(name).finished


def test_a_served_server_outlives_a_forked_child_and_ends_with_python(python):
    process = python("""
        server = stepwell.serve()
        pid, address = server.pid, server.address
        del server
        if (child := os.fork()) == 0:
            sys.exit()
        os.waitpid(child, 0)
        stepwell.connect(address, connect_timeout=60)
        print(pid)
    """)
    [pid] = output_of(process)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
