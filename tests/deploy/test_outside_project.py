"""Another CMake project gets the C++ client, without any library that only the server needs."""

import os
import shutil
from pathlib import Path

import pytest

from tests.deploy.programs import BUILD, ROOT, run

pytestmark = pytest.mark.slow

NOT_FOR_CLIENTS = ["Boost", "CLI11", "Eigen3", "GTest", "RocksDB", "benchmark", "nlohmann_json"]
NOT_FOR_CLIENTS += ["prometheus-cpp", "spdlog", "tomlplusplus"]


@pytest.fixture
def assert_builds_and_trains(server, name, tmp_path):
    def check(*options):
        source = shutil.copytree(Path(__file__).with_name("outside"), tmp_path / "outside")
        hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{package}=ON" for package in NOT_FOR_CLIENTS]
        run("cmake", "-G", "Ninja", "-S", source, "-B", source / "build", *hidden, *options)
        run("cmake", "--build", source / "build", "--parallel", os.cpu_count(), timeout=1200)
        output = run(source / "build/one-step", name, env={"STEPWELL_ADDRESS": server.address})
        assert output == "0.5 2.5\n"

    return check


def test_find_package_after_the_installation_has_moved(assert_builds_and_trains, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")

    for program in "stepwell", "stepwell-server", "stepwell-secrets":
        assert run(prefix / "bin" / program, "--help")
    assert not any(str(ROOT) in file.read_text() for file in prefix.rglob("*.cmake"))
    assert_builds_and_trains(f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.release
def test_fetch_content(assert_builds_and_trains):
    commit = run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    assert_builds_and_trains(f"-DSTEPWELL_GIT_URL={ROOT.as_uri()}", f"-DSTEPWELL_GIT_TAG={commit}")
