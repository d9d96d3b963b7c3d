import pytest

from tests.memlog import logs


@pytest.fixture(scope="session", params=["memory.tfrecord", "memory.log"])
def pinned_log(request, tmp_path_factory):
    """A whole log in each format, with all six events and with deferred frees. Do not change it."""
    path = tmp_path_factory.mktemp("memlog") / request.param
    logs.train_past_a_reader(path)
    return path
