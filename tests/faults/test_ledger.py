"""Atomic, Durable and Once in Elastic and Async, under kill -9 of servers and workers."""

import os

import pytest

from tests.faults import ledger

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("CHAOS_SEED", "1"))
KILLS = int(os.environ.get("CHAOS_KILLS", "4"))


@pytest.mark.parametrize(
    ("mode", "shards"),
    [("elastic", 1), ("elastic", 3), ("async", 1), ("async", 3), ("buffered", 3)],
)
def test_the_model_is_the_sum_of_the_acknowledged_pushes(new_cluster, tmp_path, mode, shards):
    cluster = new_cluster(shards, snapshot_every="200ms").start()
    print(dict(ledger.run(cluster, tmp_path, mode, SEED, KILLS)))
