"""TensorFlow and Ray bring their own gRPC and protobuf, which must not clash with the package's."""

import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("neighbour", ["tensorflow", "ray"])
def test_trains_when_imported_before(neighbour, assert_trains):
    assert_trains(sys.executable, "stepwell", neighbour)


@pytest.mark.parametrize("neighbour", ["tensorflow", "ray"])
def test_trains_when_imported_after(neighbour, assert_trains):
    assert_trains(sys.executable, neighbour, "stepwell")
