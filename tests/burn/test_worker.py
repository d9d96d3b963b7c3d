"""The Rust crate's RemoteOptimizer. tests/conformance has the worker that is under it."""

import os
import subprocess

import pytest

import stepwell
from tests.burn import cargo
from tests.security.secrets import TOKENS, Authority
from tests.sharding import job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shards", [1, 3])
def test_the_crates_own_tests_pass(new_cluster, shards):
    cluster = new_cluster(shards).start()
    job.await_health(cluster)
    cargo.run("test", "--lib", "--test", "optimizer", STEPWELL_ADDRESS=cluster.address)
    assert job.connect(cluster).status().models["adam"].global_step == 10


def test_the_example_trains_through_mutual_tls_and_needs_its_token(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue()
    (tmp_path / "tokens").write_text(f"{TOKENS['write']} write\n")
    secured = {"tls_cert": cert, "tls_key": key, "tls_client_ca": authority.ca}
    example = cargo.program("regression")

    with stepwell.serve(tokens=tmp_path / "tokens", **secured) as server:

        def run(token):
            given = {"ADDRESS": server.address, "CA": authority.ca, "CERT": cert, "KEY": key}
            added = {f"STEPWELL_{k}": str(v) for k, v in (given | {"TOKEN": token}).items()}
            return subprocess.run([example], env=os.environ | added, capture_output=True, text=True)

        assert "PermissionDenied" in run(TOKENS["read"]).stderr
        assert run(TOKENS["write"]).stdout == "slope 2.00\n"


def test_a_worker_steps_the_tensors_of_a_model_that_has_tables(server, client, new_actor, name):
    options = {"tables": {"t": stepwell.Table(2)}, "optimizer": stepwell.SGD(lr=1)}
    with client.open(name, {"w": [0.0]}, **options) as model:
        model.add({"after": [5.0]})
    worker = new_actor("burn", server.address)
    worker.open(model=name)
    worker.step({"after": [1]})
    assert worker.values() == {"w": [0], "after": [4]}
