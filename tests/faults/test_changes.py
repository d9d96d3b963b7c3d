"""A server dies around a push that sets, amends and attaches, and the job ends on the same bits."""

import os

import numpy as np
import pytest

import stepwell
from tests.python.pushing import SPREAD, attachment, contents, join_two, noise, push, together
from tests.python.waiting import PATIENCE, eventually, in_background

RANDOM = np.random.default_rng(0).standard_normal((8, SPREAD), np.float32)


def work(model):
    """Five commits, of which the second has a gradient for the tensor that it removes."""
    rank = int(model.worker)
    grads = {"w": RANDOM[rank], "gone": RANDOM[2 + rank], "tied": RANDOM[4 + rank]}

    def attachments(seed):
        own = attachment("own", noise(100, seed + rank), worker=model.worker)
        return [attachment("frozen", noise(300_000, seed), parameter=True), own]

    push(model, grads, values={"w": RANDOM[6]}, attachments=attachments(10))
    amendments = [{"index": 0, "name": "v"}, {"index": 1, "remove": True}]
    push(model, grads, values={"w": RANDOM[7]}, attachments=attachments(20), amendments=amendments)
    push(model, None if rank else {"v": RANDOM[0]}, values={"n": [rank + 1.0]}, veto=rank == 1)
    push(model, {"v": RANDOM[rank]})
    push(
        model, values={"v": model.params["v"] / 2}, attachments=attachments(30), between_steps=True
    )


def start(client, name):
    params = dict.fromkeys(["w", "gone", "tied"], RANDOM[0])
    options = {"buffers": {"n": [0.0]}, "shares": {"tied": "w"}, "optimizer": stepwell.Adam(lr=0.1)}
    models = join_two(client, name, params, **options)
    return models, [in_background(work, model) for model in models]


def result(models, working):
    for future in working:
        future.result(PATIENCE)
    together(*(model.pull for model in models))
    first = models[0]
    state = {
        (k, s): np.asarray(v)
        for k, slots in first.optimizer_state().items()
        for s, v in slots.items()
    }
    arrays = {key: array.tobytes() for key, array in (first.params | first.buffers | state).items()}
    return first.global_step, arrays, [contents(model, "frozen", own=["own"]) for model in models]


@pytest.fixture(scope="module")
def undisturbed(client, new_name):
    return result(*start(client, new_name()))


def has_died(server):
    return os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None


@pytest.mark.parametrize(
    ("shards", "shard", "fail_at"),
    [
        (1, 0, "voted:2"),
        (1, 0, "committed:2"),
        (2, 0, "committed:2"),
        (2, 0, "voted:5"),
        (2, 1, "prepared:2"),
        (2, 1, "committed:2"),
        (2, 1, "prepared:5"),
    ],
)
def test_a_kill_and_a_replay_change_no_bit(new_cluster, undisturbed, shards, shard, fail_at):
    cluster = new_cluster(shards).start(shard, fail_at=fail_at).start()
    models, working = start(stepwell.connect(cluster.address, timeout=PATIENCE), "job")
    eventually(lambda: has_died(cluster.servers[shard]))
    cluster.kill(shard)
    cluster.start()
    assert result(models, working) == undisturbed

    cluster.kill()
    cluster.start()
    assert result(models, working) == undisturbed


def test_a_snapshot_has_all_that_the_journal_had(new_cluster, undisturbed):
    cluster = new_cluster(2).start()
    models, working = start(stepwell.connect(cluster.address, timeout=PATIENCE), "job")
    assert result(models, working) == undisturbed
    cluster.stop(0)
    cluster.kill()
    cluster.start()
    assert result(models, working) == undisturbed
