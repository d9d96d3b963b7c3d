"""Trains a DLRM with two workers on three shards, while a serving process follows its tables' feed.

    python examples/pytorch/dlrm.py

It starts its own servers, and kills one midway. It exits with 0 if the trained model has the bits
of an undisturbed run, the served copy equals it, and its quality is that of local training.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from dlrm_model import Dlrm, LocalBags, served_bags
from follow_feed import Copy, follow
from movielens import Ratings, load

import stepwell.torch

SHARDS, WORKERS, BATCH = 3, 2, 2048
TOLERANCE = 0.002  # Of the test RMSE, since local training rounds its sums in another order.


def batch_of(train: Ratings, step: int, share: slice = slice(None)) -> Ratings:
    generator = torch.Generator().manual_seed(step)
    return train[torch.randint(len(train.stars), (BATCH,), generator=generator)[share]]


def work(address: str, name: str, rank: int, steps: int, killed: Connection | None) -> None:
    """A worker process. It has no code for failures.

    Its last step waits for word from `killed`, so that a quick run cannot end before the kill.
    """
    train, _ = load()
    net = Dlrm(served_bags(), train)
    with stepwell.torch.RemoteOptimizer(
        net, net.new_optimizer(), name, address=address, mode=stepwell.Sync(WORKERS), worker=rank
    ) as optimizer:
        while (step := optimizer.global_step) < steps:
            if killed and step == steps - 1:
                killed.poll(None)
            net.learn(optimizer, batch_of(train, step, slice(rank, None, WORKERS)))


class Cluster:
    """Shards on this machine, each of which keeps its address and its data when it restarts."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with contextlib.ExitStack() as probes:
            free = [
                probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(SHARDS)
            ]
            self.addresses = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in free]
        self._servers = [self._start(shard) for shard in range(SHARDS)]

    def kill_and_restart(self, shard: int) -> None:
        os.kill(self._servers[shard].pid, signal.SIGKILL)
        self._servers[shard].stop()
        self._servers[shard] = self._start(shard)

    def _start(self, shard: int) -> stepwell.Server:
        flags = {"listen": self.addresses[shard], "cluster": ",".join(self.addresses)}
        server = stepwell.serve(self._folder / str(shard), shard=shard, **flags)
        return self._stack.enter_context(server)


def run_jobs(cluster: Cluster, steps: int, victim: int) -> tuple[Copy, int]:
    """Trains "calm" and then "disturbed". Returns the served copy, and the step of the kill."""
    address = cluster.addresses[0]
    # Leaving the pool ends its processes, so a failure of one does not leave the others waiting.
    with multiprocessing.get_context("spawn").Pool(WORKERS + 1) as pool:
        pool.starmap(work, [(address, "calm", rank, steps, None) for rank in range(WORKERS)])

        killed, announcer = multiprocessing.Pipe(duplex=False)
        serving = pool.apply_async(follow, ("disturbed", address))
        training = pool.starmap_async(
            work, [(address, "disturbed", rank, steps, killed) for rank in range(WORKERS)]
        )
        reader = stepwell.connect(address).read("disturbed", wait=True)
        reader.pull(after=steps // 2 - 1)
        cluster.kill_and_restart(victim)
        announcer.send(victim)
        training.get()
        return serving.get(), reader.global_step


def train_locally(address: str, train: Ratings, test: Ratings, steps: int) -> Dlrm:
    """The same batches in this process. The server only supplies the first rows."""
    untrained = Dlrm(served_bags(), train)
    with stepwell.torch.RemoteOptimizer(
        untrained, untrained.new_optimizer(), "untrained", address=address
    ):
        net = Dlrm(LocalBags(untrained.bags, train, test), train)
    optimizer = net.new_optimizer()
    with torch.sparse.check_sparse_tensor_invariants(False):  # type: ignore[no-untyped-call]
        for step in range(steps):
            net.learn(optimizer, batch_of(train, step))
    return net


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains and serves a DLRM on MovieLens through a shard's death, and checks it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--steps", type=int, default=200, help="the length of each run")
    parser.add_argument("--kill", type=int, choices=range(SHARDS), default=1, help="0 is the lead")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # For the other processes.
    torch.set_num_threads(1)

    train, test = load()
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack)
        address = cluster.addresses[0]
        served, killed_at = run_jobs(cluster, args.steps, args.kill)
        calm, trained = follow("calm", address), follow("disturbed", address)
        net = Dlrm(served_bags(), train)
        stepwell.torch.attach(net, "disturbed", address=address)
        rmse = net.rmse(test)
        local_rmse = train_locally(address, train, test, args.steps).rmse(test)

    guessing = (test.stars - net.mean).square().mean().sqrt()
    print(f"test RMSE {rmse:.4f}; locally {local_rmse:.4f}; guessing the mean gives {guessing:.4f}")
    print(
        f"the tables have {trained.rows_read} rows; the serving process read {served.rows_read} "
        f"in {served.updates} updates"
    )
    print(f"shard {args.kill} was killed after step {killed_at} of {args.steps}")
    checks = {
        "the trained model has the bits of the undisturbed run": trained == calm,
        "the served copy equals the trained model": served == trained,
        "its quality matches local training": abs(rmse - local_rmse) < TOLERANCE,
    }
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
