import itertools

import pytest

from tests.arbiters import etcd
from tests.standbys.copies import Copies

_keys = itertools.count(1)


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    """No test may stop it."""
    with etcd(tmp_path_factory.mktemp("arbiter")) as running:
        yield running


@pytest.fixture
def new_copies(shared_etcd, tmp_path):
    """Makes Copies under a new key, given its options. They are not started."""
    made = []

    def make(shards=1, **options):
        key = f"job-{next(_keys)}"
        made.append(Copies(tmp_path / key, shared_etcd.url(key), shards, **options))
        return made[-1]

    yield make
    for copies in made:
        copies.kill()
        print(copies.logs())
