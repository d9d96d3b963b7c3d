import numpy as np
import pytest

import stepwell
from tests.deploy import images
from tests.deploy.containers import Network
from tests.deploy.programs import BUILD, run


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
def stand_in_image(tmp_path):
    """Its /opt/m.safetensors is a model at step 3."""
    image = images.of_this_machine(tmp_path / "image")
    with stepwell.serve() as server:
        client = stepwell.connect(server.address)
        with client.open("m", {"w": np.zeros(4)}, optimizer=stepwell.SGD()) as model:
            for _ in range(3):
                model.step({"w": np.ones(4)})
        file = image.root / "opt/m.safetensors"
        run(BUILD / "bin/stepwell", "--address", server.address, "export", "m", file)
    file.chmod(0o644)
    return image


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.close()
