import pytest

from tests.deploy import images
from tests.deploy.containers import Network


@pytest.hookimpl(tryfirst=True)  # Before tests are chosen by their marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "built_images" in item.fixturenames:
            item.add_marker("release")


@pytest.fixture(scope="session")
def built_images():
    images.make_base()
    try:
        yield images.build()
    finally:
        images.buildah("rm", "--all")


@pytest.fixture(scope="session")
def server_image(built_images):
    return built_images[0]


@pytest.fixture(scope="session")
def worker_image(built_images):
    return built_images[1]


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.close()
