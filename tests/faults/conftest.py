import subprocess
from pathlib import Path

import pytest

import stepwell
from tests.faults.job import Job
from tests.faults.training import Undisturbed


@pytest.fixture(scope="session")
def undisturbed():
    with stepwell.serve(durability="snapshot") as server:
        yield Undisturbed(server.address)


@pytest.fixture
def new_job(request, tmp_path, new_cluster):
    """Makes a Job, given a cluster. Its workers are not started, and end before any cluster."""
    made = []

    def make(cluster, links=None):
        made.append(Job(cluster, tmp_path, request.getfixturevalue("undisturbed"), links))
        return made[-1]

    yield make
    for job in made:
        print(job.describe())
        job.kill()


@pytest.fixture(scope="session")
def odd_disk_library(tmp_path_factory):
    source = Path(__file__).with_name("odd_disk.c")
    library = tmp_path_factory.mktemp("odd-disk") / "odd_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture
def odd_disk(odd_disk_library, tmp_path, monkeypatch):
    """A folder. Servers that start from now on have those faults of odd_disk.c that it names."""
    folder = tmp_path / "faults"
    folder.mkdir()
    monkeypatch.setenv("LD_PRELOAD", str(odd_disk_library))
    monkeypatch.setenv("ODD_DISK", str(folder))
    return folder
