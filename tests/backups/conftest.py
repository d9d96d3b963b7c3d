import itertools
import os

import pytest

from tests.backups.s3 import BUCKET, Minio, Relay
from tests.cluster import private_address

_prefixes = itertools.count(1)


@pytest.fixture(autouse=True)
def _no_real_account(monkeypatch, tmp_path):
    """Servers see no settings of the user's, and no endpoint but one on loopback."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{private_address()}")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    running = Minio(tmp_path_factory.mktemp("minio"))
    try:
        running.start()
        yield running
    finally:
        running.kill()


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new location in MinIO, which servers that start from now on can use."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{minio.address}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    return f"s3://{BUCKET}/job-{next(_prefixes)}"


@pytest.fixture
def relay(minio, bucket, monkeypatch):
    """Servers that start from now on reach `bucket` through it."""
    running = Relay(minio)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", running.url)
    yield running
    running.close()


@pytest.fixture
def folder(tmp_path):
    """A directory for backups, which does not exist yet."""
    return tmp_path / "backups"
