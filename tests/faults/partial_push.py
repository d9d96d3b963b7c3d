"""A worker process that sends all the values of a push, and is hit before it sends the end.

Usage: partial_push ADDRESS MODEL SHARDS SIGNAL. If it is continued, it prints its reply.
"""

import os
import signal
import sys
import threading

import numpy as np

import stepwell
from stepwell._step_stream import _Stream
from tests.python.waiting import PATIENCE, flush

#: The lease never runs out, so that only the grace can close a round.
MODE = stepwell.Elastic(min_workers=3, grace=0.2, lease=3600)
SIZE = 3 * 65_536 * 2  # Two frames on one server, and a part on each of three.


def take_seat(client, model, worker):
    zeros = {"w": np.zeros(SIZE, np.float32)}
    return client.open(model, zeros, optimizer=stepwell.SGD(lr=1), mode=MODE, worker=worker)


def push(model, value):
    return model.step({"w": np.full(SIZE, value, np.float32)}, cursor=b"pushed")


def main(address, name, shards, signal_name):
    send = _Stream.send
    sent = threading.Barrier(int(shards), lambda: os.kill(os.getpid(), signal.Signals[signal_name]))

    def send_in_two(stream, plan, arrays, last, wait):
        send(stream, plan, arrays, b"", wait)
        flush(stream.call)
        sent.wait()
        _Stream.send = send
        stream.call.send([last] if last else [])

    _Stream.send = send_in_two
    client = stepwell.connect(address, transport="tcp", timeout=PATIENCE, connect_timeout=PATIENCE)
    model = take_seat(client, name, "victim")
    reply = push(model, 1000)
    print(reply.applied, reply.global_step, *np.unique(model.params["w"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
