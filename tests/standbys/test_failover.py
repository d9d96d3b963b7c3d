"""Whatever becomes of a primary, its standby has all that it acknowledged, and the job goes on."""

import numpy as np
import pytest

import stepwell
from tests.arbiters import etcd
from tests.compatibility import golden
from tests.python import pushing
from tests.python.waiting import PATIENCE, eventually, in_background
from tests.sharding import job
from tests.soak.reference import Reference, Workload, train
from tests.standbys.copies import Copies, Copy, found
from tests.standbys.trio import Trio

pytestmark = pytest.mark.slow


def lose_machine(copies, shard):
    copies.fail_over(shard, Copy.kill).wipe()


def switch_over(copies, client, shard):
    """Tries again if the standby has just been dropped."""

    def attempt():
        copies.await_in_sync(shard or 0)
        try:
            client.switchover(shard)
        except stepwell.InvalidArgument as error:
            assert "in sync" in str(error)
            return False
        return True

    found(attempt)


@pytest.mark.parametrize(("shards", "shard"), [(1, 0), (3, 0), (3, 2)])
def test_a_job_ends_on_the_same_bits(new_copies, shards, shard):
    copies = new_copies(shards).start()
    trio = Trio(copies)
    blows = [
        lambda: lose_machine(copies, shard),
        lambda: copies.fail_over(shard, Copy.freeze),
        lambda: switch_over(copies, trio.client, shard),
        lambda: copies.fail_over(shard, Copy.stop),
    ]
    for blow in blows:
        copies.start()
        trio.step()
        term = copies.term(shard)
        trio.step(meanwhile=blow)
        assert copies.term(shard) > term
        trio.check()


@pytest.mark.parametrize("shards", [1, 3])
def test_a_standby_follows_all_that_is_done_to_models(new_copies, shards):
    copies = new_copies(shards).start()
    client, workload = copies.connect(), Workload(seed=2, rows=100)
    model, kept, later = workload.open(client, "m"), Reference(workload), Reference(workload)
    train(model, workload, kept, 2)
    client.checkpoint("m", "kept")
    client.checkpoint("m", "dropped")
    for push in range(2):
        later.step(push)
    train(model, workload, later, 2)
    restored = client.restore("m", "kept")
    client.delete_checkpoint("m", "dropped")

    old, new = pushing.noise(300_000, 1), pushing.noise(300_000, 2)
    tables = {"t": stepwell.Table(1, init=None)}
    other = pushing.join(
        client, "other", {"w": [0]}, tables=tables, attachments=[pushing.attachment("a", old)]
    )
    pushing.push(other, {"w": [1]}, attachments=[pushing.attachment("b", new)])
    other.load_rows("t", np.arange(9), np.ones((9, 1)))
    other.delete_rows("t", np.arange(3))
    client.open("deleted", {"w": [0]}, optimizer=pushing.SGD).close()
    client.delete("deleted")

    for shard in copies.shards:
        lose_machine(copies, shard)
    assert client.status("m").models["m"].generation == restored.generation
    assert client.status().models.keys() == {"m", "other"}
    kept.check(client.read("m"))
    assert {each.name for each in client.checkpoints("m")} == {"kept", restored.saved_as}
    later.check(client.read("m", checkpoint=restored.saved_as))
    with pytest.raises(stepwell.RolledBack):
        model.step(workload.gradients(0))
    assert pushing.contents(other, "a", "b") == {"a": old, "b": new}
    assert other.lookup("t", np.arange(9)).ravel().tolist() == [0] * 3 + [1] * 6


@pytest.mark.parametrize("shards", [1, 3])
def test_a_standby_has_every_kind_of_data_from_records_and_from_logs(new_copies, shards):
    expected, copies = golden.record_expected(), new_copies(shards)
    for copy in copies.all[:shards]:
        copy.start()
    client = copies.connect()
    golden.run_lap(client, 0)

    for lap in (1, 2):
        copies.start()  # The standbys have empty disks, so they copy the earlier laps.
        golden.run_lap(client, lap)
        for shard in copies.shards:
            lose_machine(copies, shard)
        assert golden.describe_all(client) == expected[lap]


def test_a_standby_joins_from_nothing_during_training_and_has_the_same_hashes(new_copies):
    copies = new_copies(snapshot_every="100ms")
    copies.all[0].start()
    client, workload = copies.connect(), Workload(seed=3, rows=100)
    model, reference = workload.open(client, "m"), Reference(workload)
    train(model, workload, reference, 3)
    client.checkpoint("m", "early")
    assert client.status().copies == 1

    joining = in_background(copies.all[1].start)

    def has_compared():
        train(model, workload, reference, 1)
        status = client.status()
        assert not any(each.mismatches for each in status.replication.copies)
        return status.copies == 2 and any(each.comparisons for each in status.replication.copies)

    found(has_compared)
    joining.result(PATIENCE)
    lose_machine(copies, 0)
    train(model, workload, reference, 1)
    reference.check(model)
    assert client.read("m", checkpoint="early").global_step == 3


def test_with_two_copies_required_a_primary_waits_for_its_standby(new_copies):
    copies = new_copies(min_copies=2).start()
    client = copies.connect()
    model = job.join(client, "m")
    job.advance(model, 1)
    copies.standby().kill()

    stepping = in_background(job.advance, model, 2)
    (survivor,) = (copy for copy in copies.all if copy.server)
    found(lambda: survivor.replication().problem)
    with pytest.raises(stepwell.Timeout):
        copies.connect(timeout=1).checkpoint("m", "unsafe")
    assert not stepping.done()
    copies.start()
    stepping.result(PATIENCE)
    assert job.digest(model) == job.expected(2)
    assert client.status().replication.min_copies == 2


def test_training_goes_on_while_the_arbiter_is_down(tmp_path):
    with etcd(tmp_path) as arbiter, Copies(tmp_path, arbiter.url(), lease="40s") as copies:
        model = job.join(copies.start().connect(), "m")
        arbiter.kill()
        job.advance(model, 1)
        client = copies.connect()
        client.checkpoint("m", "meanwhile")
        assert client.read("m").global_step == 1

        arbiter.restart()
        switch_over(copies, client, None)
        job.advance(model, 2)
        assert job.digest(model) == job.expected(2)


def test_an_idle_workers_heartbeat_leaves_a_frozen_primary(new_copies):
    copies = new_copies().start()
    options = {"optimizer": pushing.SGD, "mode": stepwell.Elastic(1, grace=0, lease=0.5)}
    idle, silent = (copies.connect().open("m", {"w": [0]}, worker=w, **options) for w in "ab")
    silent._heartbeat.stop()
    copies.fail_over(0, Copy.freeze)

    def lapsed():
        return {worker.name for worker in client.status("m").models["m"].workers if worker.lapsed}

    client = copies.connect()
    eventually(lambda: lapsed() == {"b"}, patience=25)  # A heartbeat gives up by itself after 30.
    assert idle.worker == "a"
