"""Every client means the same by each optimizer, and by groups of several kinds."""

import numpy as np
import pytest

import stepwell
from tests.conformance.actor import create_together
from tests.conformance.drivers import DRIVERS
from tests.every_optimizer import OPTIONS
from tests.python.waiting import in_background

ADAMW = {"kind": "AdamW", "lr": 0.1}
RULES = [
    *({"kind": kind} for kind in OPTIONS),
    *({"kind": kind, **options} for kind, options in OPTIONS.items()),
    {"kind": "LAMB", "use_trust_ratio": False},
    {"kind": "Muon", "adjust_lr_fn": "spectral_unclamped"},
    {"kind": "Lion", "lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.2, "maximize": True},
]
GROUPS = [{"params": [f"p{at}"], "optimizer": rule} for at, rule in enumerate(RULES)]


def noise(seed):
    """A matrix for each group, and a vector that is in none."""
    random = np.random.default_rng(seed)
    matrices = {group["params"][0]: random.standard_normal((3, 5), np.float32) for group in GROUPS}
    return matrices | {"bias": random.standard_normal(5, np.float32)}


def built(rule):
    return getattr(stepwell, rule["kind"])(**{key: rule[key] for key in rule if key != "kind"})


def test_groups_of_every_kind_step_to_the_python_clients_bits(connect, client, name, new_name):
    worker = connect().create(name, noise(0), optimizer=ADAMW, groups=GROUPS)
    groups = [group | {"optimizer": built(group["optimizer"])} for group in GROUPS]
    with client.open(new_name(), noise(0), optimizer=built(ADAMW), groups=groups) as reference:
        for step in range(1, 8):
            worker.step(noise(step))
            reference.step(noise(step))
    np.testing.assert_equal(dict(client.read(name).params), dict(reference.params))


def test_a_step_may_not_give_a_parameter_another_kind(connect, name):
    muon = {"params": ["w"], "optimizer": {"kind": "Muon", "lr": 0.1}}
    start = {"w": np.eye(2, dtype=np.float32)}
    worker = connect().create(name, start, optimizer=ADAMW, groups=[muon])
    worker.step(start)
    with pytest.raises(stepwell.InvalidArgument, match='"w" is muon, not adamw'):
        worker.step(start, groups=[muon | {"optimizer": ADAMW}])
    assert worker.step(start, groups=[muon])["global_step"] == 2


def test_the_clients_give_every_option_the_same_value(connect_in, name):
    """A round is refused unless the hyperparameters of all its pushes are equal."""
    actors = list(map(connect_in, DRIVERS))
    workers = create_together(actors, name, noise(0), optimizer=ADAMW, groups=GROUPS)
    for pushed in [in_background(worker.step, noise(1), groups=GROUPS) for worker in workers]:
        assert len(pushed.result()["contributors"]) == len(DRIVERS)
