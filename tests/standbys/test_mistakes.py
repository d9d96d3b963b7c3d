"""A copy with the wrong key or the wrong data says so, and overwrites nothing."""

import shutil

import pytest

import stepwell
from tests.faults.job import ending
from tests.python.waiting import eventually
from tests.sharding import job
from tests.standbys.copies import Copy, Role, found

pytestmark = pytest.mark.slow


def refusal(copy, **flags):
    """What a server says as it gives up, which may be after it has begun to listen."""
    try:
        copy.start(**flags)
    except stepwell.Unavailable as error:
        return str(error)
    eventually(lambda: ending(copy.server.pid))
    assert ending(copy.server.pid).si_status != 0
    log = copy.server.log()
    copy.kill()
    return log


def trained(copies, steps):
    model = job.join(copies.start().connect(), "m")
    job.advance(model, steps)
    return model


def test_a_wrong_key_is_refused(new_copies, shared_etcd):
    copies, others = new_copies(copies=1), new_copies(copies=1).start()
    model = trained(copies, 1)
    (copy,) = copies.all
    copy.stop()

    said = refusal(copy, arbiter=shared_etcd.url("mistyped"))
    assert "there is no record at" in said and "mistyped" in said
    said = refusal(copy, arbiter=others.all[0].flags["arbiter"])
    assert "is not the record that this data directory belongs to" in said
    assert others.connect().status().models == {}

    copies.start()
    job.advance(model, 2)
    assert job.digest(model) == job.expected(2)


def test_another_shards_directory_is_refused(new_copies):
    copies = new_copies(2, copies=1)
    model = trained(copies, 1)
    lead, follower = copies.all
    lead.stop()
    follower.stop()

    assert "shard" in refusal(follower, data_dir=lead.data_dir).splitlines()[-1]
    assert "shard" in refusal(lead, data_dir=follower.data_dir).splitlines()[-1]

    copies.start()
    job.advance(model, 2)
    assert job.digest(model) == job.expected(2)


def test_a_directory_that_is_put_back_from_a_copy_is_not_promoted(new_copies, tmp_path):
    copies = new_copies(lease="40s")
    model = trained(copies, 1)
    primary, standby = copies.primary(), copies.standby()
    standby.freeze()
    shutil.copytree(standby.data_dir, tmp_path / "old")
    standby.revive()
    job.advance(model, 2)
    copies.kill()
    standby.wipe()
    shutil.copytree(tmp_path / "old", standby.data_dir)

    # The arbiter's record still has the standby in sync, and the copy has the same label.
    standby.start(lease="200ms")
    found(lambda: "this copy is not in sync" in standby.replication().problem)
    assert found(standby.role) == Role.ROLE_CATCHING_UP

    primary.start(lease="1s")
    standby.kill()
    standby.start(lease="1s")
    copies.fail_over(0, Copy.kill).wipe()
    job.advance(model, 3)
    assert job.digest(model) == job.expected(3)
