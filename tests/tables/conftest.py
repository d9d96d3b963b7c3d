import pytest

import stepwell


@pytest.fixture(params=["server", "three_shards"])
def any_address(request):
    """The address of the shared server, and then that of the shared cluster."""
    return request.getfixturevalue(request.param).address


@pytest.fixture
def any_client(any_address):
    return stepwell.connect(any_address, timeout=60)


@pytest.fixture(params=["cpu", "disk"])
def device(request):
    return request.param
