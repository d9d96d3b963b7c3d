"""Servers that take backups or start from one, and a model whose value is its step."""

import contextlib

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE


@contextlib.contextmanager
def serving(data_dir=None, **flags):
    """A client of a new server. By default it takes backups only when asked."""
    usual = {"backup_every": "0s"} if "backup_to" in flags else {}
    with stepwell.serve(data_dir, **usual | flags) as server:
        yield stepwell.connect(server.address, timeout=PATIENCE, connect_timeout=PATIENCE)


def count(client, until, name="m", size=10):
    model = client.open(name, {"w": np.zeros(size, "f")}, optimizer=stepwell.SGD(lr=1))
    while model.global_step < until:
        model.step({"w": np.full(size, -1, "f")})


def restored_steps(source, **flags):
    """The step of each model on a server that starts from a backup, once its values are checked."""
    with serving(restore_from=source, **flags) as client:
        readers = {name: client.read(name) for name in client.status().models}
        for reader in readers.values():
            assert np.unique(reader.params["w"]).tolist() == [reader.global_step]
        return {name: reader.global_step for name, reader in readers.items()}


def refusal(data_dir=None, **flags):
    """What a server says as it refuses to start."""
    with pytest.raises(stepwell.Unavailable, match="did not start") as caught:
        stepwell.serve(data_dir, **flags).stop()
    return str(caught.value)


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
