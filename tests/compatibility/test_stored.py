"""What an earlier build stored opens whole, and trains on to the same bits."""

import os

import pytest

import stepwell
from tests.cluster import Cluster
from tests.compatibility import sample
from tests.python.pushing import attachment, contents, filled, push

# scripts/check-builds names one that a build with other libraries has just written.
FRESH = os.environ.get("STORED_SAMPLE")
ARCHIVES = [FRESH] if FRESH else ["format-1.tar.gz", sample.RELEASED]


@pytest.mark.parametrize("shards", sample.SHARDS)
@pytest.mark.parametrize("archive", ARCHIVES)
def test_a_stored_job_carries_on(tmp_path, request, archive, shards):
    digests = sample.unpack(archive, tmp_path)
    cluster = Cluster(tmp_path / f"{shards}-shards", shards).start()
    request.addfinalizer(cluster.kill)
    sample.check_carries_on(cluster.address, digests)


@pytest.mark.parametrize("shards", sample.SHARDS)
def test_a_format_1_job_takes_what_format_2_adds(tmp_path, request, shards):
    """The last start replays one log, with migrated frames and new ones."""
    digests = sample.unpack("format-1.tar.gz", tmp_path)
    cluster = Cluster(tmp_path / f"{shards}-shards", shards).start()
    request.addfinalizer(cluster.kill)
    client = stepwell.connect(cluster.address, timeout=60)
    model = sample.reopen(client)
    values = {"large": filled(3, sample.LARGE)}
    push(model, {}, values=values, attachments=[attachment("frozen", b"contents")])
    expected = sample.digest(model)

    cluster.kill()
    cluster.start()
    reader = client.read("sample")
    assert sample.digest(reader) == expected != digests["killed"]
    assert contents(reader, "frozen") == {"frozen": b"contents"}
    assert sample.digest(client.read("sample", checkpoint="early")) == digests["checkpoint"]
    model._let_go()
