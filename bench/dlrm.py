"""A DLRM-style recommender on Stepwell's tables, beside the same on `nn.EmbeddingBag`."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

import stepwell.torch
from bench.network import socket_bytes
from bench.row_workloads import DIM, EXPONENT, LR
from bench.servers import cpu_seconds, recycle_logs, running_server, until_snapshot
from bench.workers import MODEL
from bench.workloads import Result, seconds_of
from stepwell._lookup import Lookups

WORKLOAD = "dlrm"
OURS, LOCAL = "dlrm/stepwell", "dlrm/nn.EmbeddingBag"
#: Names in `Result.counts`.
LOOKUPS, SENT, RECEIVED = "lookups a batch", "MiB sent a batch", "MiB received a batch"

#: Each table, and the ids in each of its bags.
_BAGS = {f"t{index}": ids for index, ids in enumerate([20, 20, 40, 60, 80, 100, *[1] * 20])}
_ROWS, _BATCH, _DENSE = 100_000, 2048, 13
_POOL = 4_000_000
_WARMUPS, _LOCAL_REPEATS = 10, 30
_MIB = 1 << 20

_Bags = dict[str, torch.Tensor]


class _Batch(NamedTuple):
    dense: torch.Tensor
    bags: _Bags
    labels: torch.Tensor


def _batches() -> Iterator[_Batch]:
    """Windows on one pool of ids, so that no batch comes twice and none takes time to make."""
    random = np.random.default_rng(0)
    pool = torch.from_numpy(random.zipf(EXPONENT, _POOL) % _ROWS)
    dense = torch.from_numpy(random.standard_normal((_BATCH, _DENSE), np.float32))
    while True:
        bags = {}
        for name, ids in _BAGS.items():
            start = random.integers(_POOL - _BATCH * ids)
            bags[name] = pool[start : start + _BATCH * ids].view(_BATCH, ids)
        # A table alone can learn these, so the losses depend on its rows.
        yield _Batch(dense, bags, (bags[name] % 2).float())


class _LocalTables(nn.ModuleDict):
    def forward(self, bags: _Bags) -> _Bags:
        return {name: self[name](ids) for name, ids in bags.items()}


class _Net(nn.Module):
    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables = tables
        self.bottom = nn.Sequential(nn.Linear(_DENSE, DIM), nn.ReLU(), nn.Linear(DIM, DIM))
        self.top = nn.Sequential(nn.Linear((len(_BAGS) + 1) * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: _Batch) -> torch.Tensor:
        features = torch.cat([self.bottom(batch.dense), *self.tables(batch.bags).values()], 1)
        return nn.functional.binary_cross_entropy_with_logits(self.top(features), batch.labels)


class _Trainer:
    def __init__(self, net: _Net, optimizer: torch.optim.Optimizer) -> None:
        self.losses: list[float] = []
        self._net, self._optimizer = net, optimizer
        self._batches = _batches()

    def take_steps(self, count: int) -> list[float]:
        """The seconds that each takes."""
        return [seconds_of(self._step) for _ in range(count)]

    def _step(self) -> None:
        self._optimizer.zero_grad()
        loss = self._net(next(self._batches))
        loss.backward()
        self._optimizer.step()
        self.losses.append(loss.item())


def measure() -> Iterator[Result]:
    """Both start from the same values, and must have the same losses."""
    torch.set_num_threads(1)
    ours, initial, our_losses = _on_stepwell()
    local, losses = _in_process(initial)
    if not np.allclose(our_losses[: len(losses)], losses, rtol=0.01):
        raise RuntimeError(f"dlrm: the losses are {our_losses[: len(losses)]}, and not {losses}")
    yield from (ours, local)


def _on_stepwell() -> tuple[Result, _Bags, list[float]]:
    """Times a whole period between snapshots. Also returns the first rows, and the losses."""
    net = _Net(stepwell.torch.EmbeddingBagCollection(dict.fromkeys(_BAGS, stepwell.Table(DIM))))
    adagrad = torch.optim.Adagrad(net.parameters(), lr=LR)
    with (
        running_server() as server,
        stepwell.torch.RemoteOptimizer(
            net, adagrad, MODEL, address=server.address, transport="tcp"
        ) as optimizer,
    ):
        with torch.no_grad():
            initial = dict(net.tables(dict.fromkeys(_BAGS, torch.arange(_ROWS)[:, None])))
        client, trainer = stepwell.connect(server.address), _Trainer(net, optimizer)
        trainer.take_steps(_WARMUPS)
        recycle_logs(client)  # Its snapshot starts the period.

        def used() -> np.typing.NDArray[np.float64]:
            return np.array(
                [time.process_time(), cpu_seconds(server), *socket_bytes(server.address)]
            )

        before = used()
        with _counting_lookups() as lookups:
            seconds = until_snapshot(client, trainer.take_steps, watch_every=1)
        worker, serving, sent, received = (used() - before) / len(seconds)
        result = Result.of_timed(OURS, WORKLOAD, seconds, server.pid)
    counts = {LOOKUPS: len(lookups) / len(seconds), SENT: sent / _MIB, RECEIVED: received / _MIB}
    result = dataclasses.replace(
        result,
        worker_cpu_ms=1e3 * worker,
        server_cpu_ms=1e3 * serving,
        counts=counts | {"timed steps": len(seconds)},
    )
    return result, initial, trainer.losses


@contextlib.contextmanager
def _counting_lookups() -> Iterator[list[None]]:
    """Yields a list with an item for each. The server counts a lookup once for each table."""
    calls: list[None] = []
    find = Lookups.find

    def counted(*arguments: Any, **options: Any) -> Any:
        calls.append(None)
        return find(*arguments, **options)

    with mock.patch.object(Lookups, "find", counted):
        yield calls


def _in_process(initial: _Bags) -> tuple[Result, list[float]]:
    tables = {
        name: nn.EmbeddingBag(_ROWS, DIM, mode="sum", sparse=True, _weight=rows)
        for name, rows in initial.items()
    }
    net = _Net(_LocalTables(tables))
    trainer = _Trainer(net, torch.optim.Adagrad(net.parameters(), lr=LR))
    with torch.sparse.check_sparse_tensor_invariants(False):  # type: ignore[no-untyped-call]
        trainer.take_steps(_WARMUPS)
        before = time.process_time()
        seconds = trainer.take_steps(_LOCAL_REPEATS)
        cpu_ms = 1e3 * (time.process_time() - before) / len(seconds)
    result = dataclasses.replace(Result.of_timed(LOCAL, WORKLOAD, seconds), worker_cpu_ms=cpu_ms)
    return result, trainer.losses
