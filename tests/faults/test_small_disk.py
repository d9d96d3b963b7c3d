"""A disk that is nearly full refuses what cannot fit, and never leaves a job stuck."""

import os
import resource

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE
from tests.small_disk import serve_on_small_disk

pytestmark = pytest.mark.slow


def test_a_table_trains_on_through_a_journal_of_several_disks(tmp_path, monkeypatch):
    ids, ones = np.arange(8000), np.ones((8000, 64), "f4")
    with serve_on_small_disk(tmp_path, monkeypatch) as (server, _):
        client = stepwell.connect(server.address, timeout=PATIENCE)
        model = client.open("m", tables={"t": stepwell.Table(64, stepwell.SGD(lr=1))})
        first = model.lookup("t", ids[:1])
        for _ in range(200):  # 400 MiB, on a disk of 128.
            model.step({"t": stepwell.Rows(ids, ones)})
        np.testing.assert_allclose(model.lookup("t", ids[:1]), first - 200, atol=1e-3)


def test_a_working_copy_that_the_disk_refuses_does_not_go_to_memory(tmp_path, monkeypatch):
    values = {"w": np.ones(1 << 20, "f4")}
    with stepwell.serve(tmp_path / "data") as server:
        client = stepwell.connect(server.address, timeout=PATIENCE)
        client.open("m", values, optimizer=stepwell.SGD(lr=1), device="disk").step(values)

    wrapper = tmp_path / "server"  # Its limit on a file's size is below a scratch file's.
    program = os.environ["STEPWELL_SERVER"]
    wrapper.write_text(f'#!/bin/sh\nexec prlimit --fsize={16 << 20}: {program} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("STEPWELL_SERVER", str(wrapper))
    with stepwell.serve(tmp_path / "data") as server:
        client = stepwell.connect(server.address, timeout=PATIENCE)
        with pytest.raises(stepwell.ResourceExhausted, match="disk"):
            client.read("m")
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert not client.read("m").params["w"].any()
