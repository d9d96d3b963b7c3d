"""A worker process of the ledger job. It pushes until its input closes, and prints what it does.

Usage: ledger_worker ADDRESS MODE RANK FIRST_NUMBER

opened CURSOR          It has taken its seat. The cursor is the number of a push, or -1.
push NUMBER            It is about to send that push.
applied CONTRIBUTORS   The push is in a step, with that many in all.
turned-away            The push was too stale.
"""

import itertools
import os
import random
import sys
import time

import numpy as np

import stepwell
from tests.faults.worker import say
from tests.python.waiting import PATIENCE, in_background

MODEL = "ledger"
WORKERS = 3
MODES = {
    "elastic": stepwell.Elastic(min_workers=2, grace=0.005, lease=0.5),
    "async": stepwell.Async(max_staleness=3, max_ahead=8, lease=0.5),
    "buffered": stepwell.Async(pushes_per_step=2, lease=0.5),
}
#: A row for each of three shards. A push is -AMOUNT in one column, and 0 in the others.
SHAPE = (3, 65_536)
AMOUNT = 6  # Its mean over any number of the workers is whole.


def column(rank, number):
    return (number * WORKERS + rank) % SHAPE[1]


def main(address, mode, rank, first):
    told_to_finish = in_background(os.read, 0, 1)
    transport = "tcp" if rank % 2 else "auto"
    client = stepwell.connect(
        address, timeout=PATIENCE, connect_timeout=PATIENCE, transport=transport
    )
    zeros = np.zeros(SHAPE, np.float32)
    options = {"optimizer": stepwell.SGD(lr=1), "mode": MODES[mode], "worker": rank}
    dice = random.Random(f"{rank} {first}")
    with client.open(MODEL, {"ledger": zeros}, **options) as model:
        say("opened", int(model.cursor or -1))
        for number in itertools.count(first):
            if told_to_finish.done():
                return
            time.sleep(dice.choice([0, 0, 0, 0.03]))  # So that some pushes are late.
            gradient = zeros.copy()
            gradient[:, column(rank, number)] = -AMOUNT
            say("push", number)
            reply = model.step({"ledger": gradient}, cursor=b"%d" % number)
            say(*(("applied", len(reply.contributors)) if reply.applied else ("turned-away",)))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
