"""What an earlier build stored opens whole, and trains on to the same bits."""

import json
import os
import subprocess

import pytest

import stepwell
from tests.cluster import Cluster
from tests.compatibility import sample
from tests.python.pushing import attachment, contents, filled, push

# scripts/check-builds names one that a build with other libraries has just written.
ARCHIVES = [os.environ.get("STORED_SAMPLE", "format-1.tar.gz")]


@pytest.mark.parametrize("shards", sample.SHARDS)
@pytest.mark.parametrize("archive", ARCHIVES)
def test_a_stored_job_carries_on(tmp_path, request, archive, shards):
    subprocess.run(["tar", "-xf", sample.FOLDER / archive, "-C", tmp_path], check=True)
    digests = json.loads((tmp_path / "digests.json").read_text())
    cluster = Cluster(tmp_path / f"{shards}-shards", shards).start()
    request.addfinalizer(cluster.kill)
    client = stepwell.connect(cluster.address, timeout=60)

    assert sample.digest(client.read("sample", checkpoint="early")) == digests["checkpoint"]
    with sample.reopen(client) as model:
        assert (model.global_step, model.cursor) == (sample.KILLED, b"after 6")
        assert sample.digest(model) == digests["killed"]
        sample.train(model, sample.LAST)
        assert sample.digest(model) == digests["last"]

    client.restore("sample", "early")
    with sample.reopen(client) as model:
        sample.train(model, sample.LAST)
        assert sample.digest(model) == digests["last"]


@pytest.mark.parametrize("shards", sample.SHARDS)
def test_a_format_1_job_takes_what_format_2_adds(tmp_path, request, shards):
    """The last start replays one journal with entries of both formats."""
    subprocess.run(["tar", "-xf", sample.FOLDER / "format-1.tar.gz", "-C", tmp_path], check=True)
    digests = json.loads((tmp_path / "digests.json").read_text())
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
