"""Where a client may connect, and what it says when it cannot."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.cluster import private_address
from tests.conformance.drivers import DRIVERS
from tests.python.waiting import in_background
from tests.security.secrets import Authority
from tests.sharding import job

ELSEWHERE = "stepwell.invalid:7450"


@pytest.fixture
def shards():
    return 1


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("STEPWELL_TOKEN", "a-token-that-no-server-knows")


@pytest.fixture
def far_cluster():
    """The address of a mock on loopback, which lists shards elsewhere. Nothing calls those."""

    def always(answer):
        return grpc.unary_unary_rpc_method_handler(lambda *_: answer.SerializeToString())

    methods = {
        "GetCluster": always(pb.GetClusterResponse(edition=2**20, addresses=[ELSEWHERE] * 2)),
        "GetStatus": always(pb.GetStatusResponse()),
    }
    handler = grpc.method_handlers_generic_handler("stepwell.v1.ParameterServer", methods)
    mock = grpc.server(ThreadPoolExecutor(1), [handler])
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    yield f"127.0.0.1:{port}"
    mock.stop(None).wait()


@pytest.mark.usefixtures("token")
@pytest.mark.parametrize("far", [ELSEWHERE, "127.0.0.1.invalid:7450", "localhost.invalid:7450"])
def test_a_token_is_not_sent_in_clear_to_another_host(connect, far):
    with pytest.raises(stepwell.InvalidArgument, match="STEPWELL_INSECURE"):
        connect(far)


@pytest.mark.usefixtures("token")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_a_token_may_go_in_clear_to_this_host(connect, address, name, host):
    connect(f"{host}:{address.rpartition(':')[2]}").create(name)


@pytest.mark.usefixtures("token")
def test_a_shard_on_another_host_needs_the_users_leave(connect, far_cluster, monkeypatch):
    monkeypatch.setenv("STEPWELL_INSECURE", "0")
    with pytest.raises(stepwell.InvalidArgument, match=ELSEWHERE):
        connect(far_cluster)
    connect(far_cluster, insecure=True)
    for leave in ("1", "true", "yes"):
        monkeypatch.setenv("STEPWELL_INSECURE", leave)
        connect(far_cluster)


def test_without_a_token_another_host_needs_no_leave(connect, far_cluster):
    connect(far_cluster)


@pytest.mark.usefixtures("token")
def test_the_command_takes_leave_as_a_flag(far_cluster):
    assert "STEPWELL_INSECURE" in job.cli(far_cluster, "status", succeeds=False)
    job.cli(far_cluster, "--insecure", "status")


def test_a_running_worker_picks_up_a_new_ca_and_certificate(connect, tmp_path, monkeypatch, name):
    files = {kind: tmp_path / kind for kind in ("CA", "CERT", "KEY")}
    for kind, path in files.items():
        monkeypatch.setenv(f"STEPWELL_{kind}", str(path))
    address = private_address()

    def serve_under_a_new_ca(folder):
        folder.mkdir()
        authority = Authority(folder)
        for source, path in zip((authority.ca, *authority.issue()), files.values(), strict=True):
            shutil.copy(source, path)
        cert, key = authority.issue(address)
        tls = {"tls_cert": cert, "tls_key": key, "tls_client_ca": authority.ca}
        return stepwell.serve(tmp_path / "data", listen=address, **tls)

    with serve_under_a_new_ca(tmp_path / "old"):
        worker = connect(address).create(name)
    pushed = in_background(worker.step, {"w": [1]})
    with serve_under_a_new_ca(tmp_path / "new"):
        assert pushed.result()["global_step"] == 1


@pytest.fixture
def dead_proxy(monkeypatch):
    for variable in ("grpc_proxy", "https_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{reserved.getsockname()[1]}")
        yield


@pytest.mark.parametrize("language", DRIVERS)  # The Rust crate uses no proxy.
@pytest.mark.usefixtures("dead_proxy")
def test_a_failure_through_a_proxy_names_it(connect):
    with pytest.raises(stepwell.Unavailable, match=r"http_proxy.*no_proxy") as failure:
        connect(ELSEWHERE, connect_timeout=0.2)
    assert "secret" not in str(failure.value)


@pytest.mark.usefixtures("dead_proxy")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_this_host_is_reached_without_the_proxy(connect, address, name, host):
    connect(f"{host}:{address.rpartition(':')[2]}").create(name)
