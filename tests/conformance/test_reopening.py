"""What a model keeps when a worker opens it again, and what a step that overflows leaves."""

import pytest

import stepwell
from tests.conformance.actor import PLAIN, create_together

HALF = {"kind": "ConstantLR", "factor": 0.5}


def reopened_step(worker, name, **options):
    """How far one step with a gradient of 100 moves each parameter."""
    worker.open(model=name, **options)
    before = worker.values()
    worker.step({key: [100] for key in before})
    return {key: before[key][0] - values[0] for key, values in worker.values().items()}


def test_a_new_optimizer_keeps_the_clipping_and_the_schedule(connect, name):
    worker = connect().create(name, clip={"limit": 2}, schedule=HALF)
    assert reopened_step(worker, name, optimizer={"kind": "SGD", "lr": 4}) == {"w": 4}
    assert reopened_step(worker, name, remove=["schedule"]) == {"w": 8}
    assert reopened_step(worker, name, optimizer=PLAIN, remove=["clip"]) == {"w": 100}


def test_a_group_keeps_its_own_options_and_follows_the_optimizer_in_the_rest(connect, name):
    ascent = {"params": ["b"], "optimizer": PLAIN | {"maximize": True}}
    worker = connect().create(name, {"w": [0], "b": [0]}, groups=[ascent])
    faster = {"kind": "SGD", "lr": 2}
    assert reopened_step(worker, name, optimizer=faster) == {"w": 200, "b": -200}
    assert reopened_step(worker, name, remove=["groups"]) == {"w": 200, "b": 200}


def test_new_groups_replace_the_old(connect, name):
    def slow(param):
        return [{"params": [param], "optimizer": {"kind": "SGD", "lr": 0.5}}]

    worker = connect().create(name, {"w": [0], "b": [0]}, groups=slow("b"))
    assert reopened_step(worker, name, optimizer=PLAIN, groups=slow("w")) == {"w": 50, "b": 100}


@pytest.mark.parametrize("options", [{}, {"worker": "b"}], ids=["unnamed", "named"])
def test_an_async_model_keeps_its_mode(connect, name, options):
    first = connect().create(name, worker="a", mode={"kind": "Async", "max_staleness": 7})
    second = connect()
    second.open(model=name, **options)
    assert second.status(model=name)["mode"]["max_staleness"] == 7
    assert [each.step({"w": [1]})["global_step"] for each in (second, first)] == [1, 2]


def test_a_named_worker_keeps_the_number_of_workers(connect, name):
    worker, _ = create_together([connect(), connect()], name)
    worker.open(model=name, worker="0")
    assert worker.status(model=name)["mode"] == {"kind": "Sync", "workers": 2}


def test_a_step_that_overflows_raises_and_leaves_a_finite_checkpoint(connect, name):
    worker = connect().create(name, {"w": [3, 4, 5]})
    with pytest.raises(stepwell.Diverged, match="step 1"):
        worker.step({"w": [1, 1, 1e18]}, lr=1e30)
    for push in (lambda: worker.step({"w": [1, 1, 1]}), worker.skip):
        with pytest.raises(stepwell.Diverged):
            push()

    (kept,) = worker.checkpoints(model=name)
    worker.restore(model=name, name=kept["name"])
    worker.open(model=name)
    worker.step({"w": [1, 1, 1]})
    assert worker.values() == {"w": [2, 3, 4]}
