"""Learning rates that the server sets, by the global step."""

import pytest

import stepwell
from tests.conformance.actor import PLAIN


def schedule(kind, **options):
    return {"kind": f"{kind}LR", **options}


#: Each with its first factors. Every option appears both given and left to its default.
CURVES = [
    (schedule("Constant", warmup=2), [0.5, 1, 1]),
    (schedule("Constant", factor=3), [3, 3]),
    (schedule("Linear", steps=2), [1, 0.5, 0, 0]),
    (schedule("Linear", steps=2, start_factor=2, end_factor=4, warmup=2), [1, 2, 2, 3, 4, 4]),
    (schedule("Cosine", steps=3), [1, 0.75, 0.25, 0, 0]),
    (schedule("Cosine", steps=2, end_factor=0.5, warmup=1), [1, 1, 0.75, 0.5]),
    (schedule("Exponential", gamma=0.5, warmup=2), [0.5, 1, 1, 0.5, 0.25]),
    (schedule("Step", step_size=2), [1, 1, 0.1, 0.1, 0.01]),
    (schedule("Step", step_size=1, gamma=0.5, warmup=1), [1, 1, 0.5]),
    (
        schedule("Noam", model_size=16, warmup_steps=4, warmup=1),
        [1 / 32, 1 / 32, 2 / 32, 3 / 32, 4 / 32, 0.25 * 5**-0.5],
    ),
    (
        schedule(
            "Sequential",
            schedules=[schedule("Constant", factor=4), schedule("Exponential", gamma=0.5)],
            milestones=[2],
            warmup=2,
        ),
        [2, 4, 4, 4, 1, 0.5],
    ),
]


def test_each_schedule_multiplies_the_rates_of_all_groups(connect, new_name):
    worker, ones = connect(), {"w": [1], "b": [1]}
    groups = [{"params": ["b"], "optimizer": PLAIN | {"lr": 2}}]
    for curve, factors in CURVES:
        worker.create(new_name(), {"w": [0], "b": [0]}, groups=groups, schedule=curve)
        assert [worker.step(ones)["lr_scale"] for _ in factors] == pytest.approx(factors), curve
        moved = worker.values()
        assert moved["w"] + moved["b"] == pytest.approx([-sum(factors), -2 * sum(factors)]), curve


def test_a_worker_that_rejoins_takes_up_the_schedule_at_the_global_step(connect, name):
    connect().create(name, schedule=schedule("Exponential", gamma=0.5)).step({"w": [1]})
    rejoined = connect()
    rejoined.open(model=name, takeover=True)
    assert rejoined.step({"w": [1]})["lr_scale"] == 0.5

    with pytest.raises(stepwell.InvalidArgument, match="schedule"):
        rejoined.step({"w": [1]}, lr=0.25)
    assert rejoined.step({"w": [1]})["global_step"] == 3
    assert rejoined.values() == {"w": [-1.75]}


def test_a_schedule_that_cannot_be_followed_is_refused(connect, name):
    worker = connect()
    with pytest.raises(stepwell.InvalidArgument, match="step_size"):
        worker.create(name, schedule=schedule("Step", step_size=0))
    with pytest.raises(stepwell.InvalidArgument, match="optimizer"):
        worker.open(model=name, params={"w": [0]}, schedule=schedule("Constant"))


def test_a_schedule_alone_joins_the_models_options(connect, name):
    worker = connect().create(name, optimizer=PLAIN | {"lr": 2})
    worker.open(model=name, schedule=schedule("Constant", factor=3))
    worker.step({"w": [1]})
    assert worker.values() == {"w": [-6]}
