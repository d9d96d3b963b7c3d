"""Seeds for `model-file-fuzzer`."""

import numpy as np

import stepwell
from tests.files.samples import WEIGHT
from tests.sharding import job


def export(address, name, paths):
    """Makes the model `name`, with a little of all that a file can hold, and exports it."""
    others = {"buffers": {"n": np.int64(1)}, "tables": {"t": stepwell.Table(3)}}
    client = stepwell.connect(address, timeout=120)
    with client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam(), **others) as model:
        model.step({"w": WEIGHT, "t": stepwell.Rows([1, 2], WEIGHT)})
    for path in paths:
        job.cli(address, "export", name, path)
