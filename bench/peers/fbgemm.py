"""FBGEMM's fused table on one thread, in the worker's own process: no network, and no disk.

Usage: python -m bench.peers.fbgemm
"""

import os

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for the table. PyTorch reads it only once.

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

from bench.row_workloads import DIM, LR, ROWS, ROWWISE, Ids, RowJob, RowWorkload
from bench.workloads import Floats


class _Table:
    def __init__(self, workload: RowWorkload) -> None:
        kinds = fbgemm.OptimType
        self._module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, DIM, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
            optimizer=kinds.EXACT_ROWWISE_ADAGRAD if workload.rowwise else kinds.EXACT_ADAGRAD,
            learning_rate=LR,
            eps=1e-10,
            # Bags of one id take less than half the time that its unpooled mode does.
            pooling_mode=fbgemm.PoolingMode.SUM,
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
            stochastic_rounding=False,
        )
        self._offsets = torch.arange(workload.batch + 1)
        self._rows = torch.empty(0)

    def look_up(self, ids: Ids) -> Floats:
        self._rows = self._module(torch.from_numpy(ids), self._offsets[: len(ids) + 1])
        return self._rows.detach().numpy()

    def push(self, _: Ids, grads: Floats) -> None:
        """For the ids of the last lookup."""
        torch.autograd.backward(self._rows, torch.from_numpy(grads))


def main() -> None:
    torch.set_num_threads(1)
    for workload in (ROWS, ROWWISE):
        table = _Table(workload)
        RowJob(workload, table.look_up, table.push).run("fbgemm").print()


if __name__ == "__main__":
    main()
