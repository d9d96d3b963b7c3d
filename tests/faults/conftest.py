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
