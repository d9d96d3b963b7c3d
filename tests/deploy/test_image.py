"""The Dockerfile's images. test_compose.py and test_helm.py train against them."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def new_server(network, server_image):
    (data,) = server_image.config["Volumes"]
    volumes = {data: (network.volume("data", server_image, data), False)}
    return lambda **env: network.container("server", server_image, env=env, volumes=volumes)


def test_no_image_has_a_compiler_or_runs_as_root(built_images):
    for image in built_images:
        programs = {path.name for path in (image.root / "usr/bin").iterdir()}
        assert "stepwell" in programs
        assert not programs & {"cc", "c++", "gcc", "g++", "clang", "as", "ld", "cmake", "protoc"}
        assert image.config["User"] == "10001:10001"


def test_refuses_to_start_without_secrets(new_server):
    server = new_server().start()

    assert server.wait() != 0
    assert "--insecure" in server.log()


def test_is_healthy_from_its_start_until_sigterm(new_server):
    server = new_server(STEPWELL_INSECURE="true")
    assert not server.is_healthy()

    server.start().wait_until(server.is_healthy, "the health check")
    process = Path(f"/proc/{server.process.pid}")
    assert (process / "exe").readlink().name == "stepwell-server"  # No shell takes its signals.
    assert process.stat().st_uid == 10001
    assert server.step() == 0

    assert server.stop() == 0
    assert not server.is_healthy()
