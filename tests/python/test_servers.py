"""Starting a server, and finding that there is none."""

import os
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import stepwell
from stepwell._addresses import proxy_variable
from tests.python.waiting import eventually


def test_a_temporary_server_takes_flags_and_leaves_nothing_behind():
    with stepwell.serve(durability="snapshot") as server:
        status = stepwell.connect(server.address, connect_timeout=60).status()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{server.admin_address}/readyz") as response:
            assert response.status == 200
        assert status.durability == "snapshot"
        assert server.data_dir.is_dir()
    assert not server.data_dir.parent.exists()


def test_a_server_does_not_outlive_a_python_that_is_killed():
    script = (
        "import os, stepwell; server = stepwell.serve(); "
        "print(server.address, server.data_dir, flush=True); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    address, data_dir = done.stdout.split()
    eventually(lambda: not os.path.exists(data_dir), patience=120)
    with pytest.raises(stepwell.Unavailable):
        stepwell.connect(address, connect_timeout=0.1)


def test_a_proxy_that_refuses_is_named_and_none_is_used_for_this_host(server, monkeypatch):
    for variable in [variable for variable in os.environ if "proxy" in variable.lower()]:
        monkeypatch.delenv(variable)
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with pytest.raises(stepwell.Unavailable, match=r"proxy in \$http_proxy.*no_proxy"):
            stepwell.connect("ps.invalid:7450", connect_timeout=0.2)
        stepwell.connect(server.address.replace("127.0.0.1", "0.0.0.0"), connect_timeout=60)


@pytest.mark.parametrize(
    ("variables", "is_proxied"),
    [
        ({"no_proxy": "other, .invalid"}, False),
        ({"no_grpc_proxy": "PS.invalid"}, False),
        ({"no_grpc_proxy": "other", "no_proxy": "ps.invalid"}, True),
        ({"no_proxy": "valid"}, True),
        ({"NO_PROXY": "ps.invalid"}, True),
    ],
)
def test_exceptions_to_the_proxy_are_read_as_grpc_reads_them(monkeypatch, variables, is_proxied):
    monkeypatch.setattr(os, "environ", {"http_proxy": "http://127.0.0.1:1", **variables})
    assert proxy_variable("ps.invalid:7450") == ("http_proxy" if is_proxied else None)


def test_a_flag_that_is_none_is_left_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stepwell.serve(memory_log=None, listen=None).stop()
    assert not list(tmp_path.iterdir())


def test_a_data_dir_keeps_models_between_servers(tmp_path):
    for step in (1, 2):
        with stepwell.serve(tmp_path) as server:
            client = stepwell.connect(server.address, connect_timeout=60)
            with client.open("kept", {"w": 0}, optimizer=stepwell.SGD()) as model:
                assert model.step({"w": 1}).global_step == step


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(stepwell.Unavailable, match=r"did not start.*durability"):
        stepwell.serve(durability="hope")


def test_a_flag_with_no_value_does_not_take_the_next_for_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stepwell.Unavailable, match="--memory-log has no value"):
        stepwell.serve(memory_log="", threads=1)


def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPWELL_SERVER", str(tmp_path / "missing"))
    with pytest.raises(stepwell.Unavailable, match=r"STEPWELL_SERVER is .*missing"):
        stepwell.serve()


def assert_no_server(address, **timeouts):
    with pytest.raises(stepwell.Unavailable, match=f"^no Stepwell server at {address}; start"):
        stepwell.connect(address, **timeouts)


def test_connect_gives_up_long_before_the_timeout_of_calls(monkeypatch):
    monkeypatch.delenv("TORCHELASTIC_RESTART_COUNT")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(stepwell.Unavailable, match="no Stepwell server") as raised:
            stepwell.connect(f"127.0.0.1:{reserved.getsockname()[1]}")
    assert "gave up after 3 s" in str(raised.value.__cause__)


def test_a_listener_that_never_answers_is_no_server():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert_no_server(f"127.0.0.1:{silent.getsockname()[1]}", connect_timeout=0.3)


def test_the_admin_port_is_no_server(server):
    assert_no_server(server.admin_address, connect_timeout=0.3)


def test_another_grpc_service_is_no_server():
    with ThreadPoolExecutor(1) as threads:
        other = grpc.server(threads)
        port = other.add_insecure_port("127.0.0.1:0")
        other.start()
        try:
            assert_no_server(f"127.0.0.1:{port}")
        finally:
            other.stop(None).wait()
