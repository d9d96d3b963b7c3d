"""A worker of the kills campaign. It adds a line to the job's log for each thing that it sees."""

import itertools
import json
import random
import time

import numpy as np
import xxhash

import stepwell
from tests.faults import ledger_worker
from tests.faults.ledger_worker import AMOUNT, WORKERS
from tests.soak.clients import connect
from tests.soak.reference import Workload

MODEL = "kills"
MODES = {"sync": stepwell.Sync(WORKERS), **ledger_worker.MODES}
#: The ledger has an element for each push, whose gradient is -AMOUNT there. With a momentum of 1,
#: its state is the push's share of its step, and its value that share times the steps since.
PUSHES = 16_384


def record(log, kind, **facts):
    """One write to a file in append mode, so lines are in order across processes."""
    with open(log, "ab", buffering=0) as file:
        file.write(f"{json.dumps({'kind': kind, **facts})}\n".encode())


def parse(line):
    """SIGKILL can cut a write off at the end of a page, and the next record shares its line."""
    return json.loads(line[line.rindex(b"{") :])


def digest(params):
    return xxhash.xxh3_64_intdigest(params["narrow"]) ^ xxhash.xxh3_64_intdigest(params["wide"])


def take_seat(client, workload, mode, rank, takeover=False):
    return client.open(
        MODEL,
        workload.params() | {"ledger": np.zeros(PUSHES, "f")},
        optimizer=workload.optimizer,
        groups=[{"params": ["ledger"], "momentum": 1}],
        tables=workload.tables(),
        mode=MODES[mode],
        worker=rank,
        takeover=takeover,
    )


def rest_file(log, rank):
    """While it exists the worker seldom pushes, since the job is only waiting for another."""
    return log.with_name(f"rest-{rank}")


def _rest(file):
    for _ in range(15):
        if not file.exists():
            return
        time.sleep(0.01)


def main(address, mode, seed, rank, pushes_made, takeover, log, stop_file):
    transport = "tcp" if rank % 2 else "auto"
    client = connect(address, transport=transport)
    workload, dice = Workload(seed), random.Random(f"{seed} {rank} {pushes_made}")
    pushes = itertools.count(pushes_made * WORKERS + rank, WORKERS)

    def work(model):
        def say(kind, **facts):
            seen = {"step": model.global_step, "digest": digest(model.params)}
            record(log, kind, rank=rank, generation=model.generation, **seen, **facts)

        say("opened", cursor=int(model.cursor or -1))
        while not stop_file.exists():
            _rest(rest_file(log, rank))
            time.sleep(dice.choice([0, 0, 0, 0.03]))  # So that some pushes are late.
            push, entry = next(pushes), np.zeros(PUSHES, "f")
            entry[push] = -AMOUNT
            gradients = workload.gradients(push) | {"ledger": entry}
            say("push", push=push)
            reply = model.step(gradients, cursor=b"%d" % push)
            if reply.applied:
                ranks = [int(name) for name in reply.contributors]
                say("applied", push=push, made=reply.global_step, contributors=ranks)
            else:
                say("turned-away", push=push)

    while True:
        try:
            with take_seat(client, workload, mode, rank, takeover) as model:
                work(model)
            return
        except stepwell.RolledBack:  # noqa: PERF203
            record(log, "rolled-back", rank=rank)
