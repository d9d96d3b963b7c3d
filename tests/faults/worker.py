"""A worker process. It trains until it is killed, and prints a line for each thing that it sees.

opened STEP            It has taken its seat.
step STEP DIGEST       It holds these parameters.
rolled-back            It was told to open the model again.
stage NAME             It is about to kill or stop itself there.
"""

import argparse
import os
import signal
import threading
import time

import stepwell
from stepwell._replica import Replica
from stepwell._step_stream import StepStreams, _Stream
from stepwell.v1 import service_pb2
from tests.faults import training
from tests.python.waiting import flush

TIMEOUT = 600  # The test loses patience first.


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def die(stage):
    say("stage", stage)
    os.kill(os.getpid(), signal.SIGKILL)


def stop_before_pushing():
    say("stage", "idle")
    os.kill(os.getpid(), signal.SIGSTOP)


def die_uploading():
    """Every shard has been sent values, and none the end of the push."""
    send, sent = _Stream.send, threading.Barrier(3, action=lambda: die("uploading"))

    def hook(stream, plan, arrays, last, wait):
        send(stream, plan, arrays, b"", wait)
        flush(stream.call)
        sent.wait()

    _Stream.send = hook


def die_staged():
    """The followers have the push, and the lead has not been told."""
    stage = StepStreams._stage

    def hook(*arguments):
        stage(*arguments)
        die("staged")

    StepStreams._stage = hook


def die_on_hearing(field, stage):
    """The lead has the push, and has answered it with an Update that has `field`."""

    def hook(replica, lead, wait, followers):
        while not service_pb2.Update.FromString(lead.call.read(wait)).HasField(field):
            pass
        die(stage)

    Replica.receive = hook


def die_downloading():
    """The lead's part of the update has been read, and the followers' only claimed."""
    read_part = Replica._read_part

    def hook(replica, shard, *arguments):
        if shard > 0:
            threading.Event().wait()
        read_part(replica, shard, *arguments)
        die("downloading")

    Replica._read_part = hook


HOOKS = {
    "idle": stop_before_pushing,
    "uploading": die_uploading,
    "staged": die_staged,
    "waiting": lambda: die_on_hearing("waiting", "waiting"),
    "committed": lambda: die_on_hearing("header", "committed"),
    "downloading": die_downloading,
}


class CppModel:
    """As much of a Model as the job needs, on the C++ client."""

    def __init__(self, actor, rank):
        self._actor = actor
        actor.open(
            model=training.MODEL,
            params=training.initial(),
            optimizer={"kind": "AdamW", "lr": training.LR},
            clip={"max_norm": training.MAX_NORM},
            workers=training.WORKERS,
            worker=str(rank),
        )
        self._look()

    def step(self, grads):
        self._actor.step(grads)
        self._look()

    def _look(self):
        view = self._actor.view()
        self.global_step, self.params = view.global_step, view.params


def connect(options):
    """Returns a function that takes the worker's seat."""
    patience = {"timeout": TIMEOUT, "connect_timeout": TIMEOUT}
    if options.client == "cpp":
        from tests.conformance.actor import Actor
        from tests.conformance.drivers import DRIVERS

        actor = Actor(DRIVERS["cpp"]())
        actor.connect(address=options.address, transport=options.transport, **patience)
        return lambda: CppModel(actor, options.rank)

    client = stepwell.connect(options.address, transport=options.transport, **patience)

    def take_seat():
        model = training.take_seat(client, options.rank)
        assert all(model._replica.by_name["spanning"].part(shard) for shard in range(3))
        return model

    return take_seat


def train(model, options):
    say("opened", model.global_step)
    while True:
        say("step", model.global_step, training.digest(model.params))
        if options.hook and model.global_step == options.hook_step:
            HOOKS[options.hook]()
        time.sleep(options.pause)
        training.take_step(model, options.rank)


def end_with_the_test():
    os.read(0, 1)
    os._exit(1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--client", choices=["python", "cpp"], default="python")
    parser.add_argument("--transport", default="tcp")
    parser.add_argument("--pause", type=float, default=0, help="seconds before each step")
    parser.add_argument("--hook", choices=HOOKS)
    parser.add_argument("--hook-step", type=int)
    options = parser.parse_args()

    threading.Thread(target=end_with_the_test, daemon=True).start()
    take_seat = connect(options)
    while True:
        try:
            train(take_seat(), options)
        except stepwell.RolledBack:  # noqa: PERF203
            say("rolled-back")


if __name__ == "__main__":
    main()
