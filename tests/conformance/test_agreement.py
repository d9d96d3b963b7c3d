"""Clients in different languages train to the same bits."""

import ml_dtypes
import numpy as np
import pytest

from tests.conformance.actor import create_together
from tests.conformance.drivers import DRIVERS
from tests.python.waiting import in_background

WIRES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
_ADAM = {"betas": [0.5, 0.25], "eps": 0.1, "amsgrad": True}
_COMMON = {"lr": 0.3, "weight_decay": 0.2, "maximize": True}
OPTIMIZERS = [
    *({"kind": kind} for kind in ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")),
    {"kind": "SGD", "momentum": 0.5, "nesterov": True, **_COMMON},
    {"kind": "SGD", "momentum": 0.5, "dampening": 0.4},
    {"kind": "Adam", **_ADAM, **_COMMON},
    {"kind": "AdamW", "cautious": True, **_ADAM, **_COMMON},
    {"kind": "Adagrad", "lr_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1, **_COMMON},
    {"kind": "RMSprop", "alpha": 0.5, "eps": 0.1, "momentum": 0.4, "centered": True, **_COMMON},
]


def awkward_floats():
    """Ties of both 16-bit types, subnormals of f16, and ordinary numbers."""
    ties = [1 + odd * 2.0**-bits for bits in (8, 11) for odd in (1, 3)]
    ordinary = np.random.default_rng(0).normal(size=100)
    return np.float32([*ties, 2.0**-25, 3 * 2.0**-25, 65504, *ordinary])


@pytest.mark.parametrize("wire", WIRES)
def test_a_wire_rounds_to_nearest_even_and_the_server_keeps_float32(connect, client, name, wire):
    def rounded(array):
        return array.astype(WIRES[wire]).astype(np.float32)

    start = awkward_floats()
    worker = connect().create(name, {"w": start}, buffers={"exact": start}, wire=wire)
    assert worker.values() == {"w": rounded(start).tolist(), "exact": start.tolist()}

    worker.step({"w": start}, buffers={"exact": -start})
    master = start - rounded(start)
    assert client.read(name).params["w"].tolist() == master.tolist()
    assert worker.values() == {"w": rounded(master).tolist(), "exact": (-start).tolist()}

    reader = connect()
    reader.read(model=name, wire=wire)
    assert reader.values() == worker.values()


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda options: options["kind"])
def test_all_clients_mean_the_same_by_an_optimizer(connect_in, name, optimizer):
    """A round is refused unless the hyperparameters of all its pushes are equal."""
    start = {"w": awkward_floats()}
    workers = create_together(list(map(connect_in, DRIVERS)), name, start, optimizer=optimizer)
    groups = [{"params": ["w"], "optimizer": optimizer}]
    for pushed in [in_background(worker.step, start, groups=groups) for worker in workers]:
        assert len(pushed.result()["contributors"]) == len(DRIVERS)

    first, *others = (worker.view().params["w"].tobytes() for worker in workers)
    assert first != start["w"].tobytes()
    assert set(others) == {first}
