"""Dense tensors on disk, and idle models that make room."""

import contextlib

import numpy as np
import pytest

import stepwell
from tests.python.waiting import eventually, has_pushed, in_background, timing_out
from tests.tables.jobs import bits_of_mixed, open_mixed, train_mixed

MEMORY_LIMIT = "128MiB"


def budget(client):
    """The bytes that models may use."""
    status = client.status()
    return status.memory_limit_bytes - status.memory_reserved_bytes


def train_dense(client, name, device, tensors, size, steps=2):
    """Returns the parameters, end to end."""
    random = np.random.default_rng(0)
    grad = random.standard_normal(size, "f")
    params = {f"w{index}": grad + index for index in range(tensors)}
    with client.open(name, params, optimizer=stepwell.AdamW(), device=device) as model:
        for _ in range(steps):
            model.step(dict.fromkeys(params, grad))
        return np.concatenate(list(model.params.values()))


def test_a_dense_model_on_disk_has_the_bits_of_one_in_memory(client, new_name):
    on_cpu, on_disk = (train_dense(client, new_name(), d, 2, 200_000) for d in ("cpu", "disk"))
    assert on_disk.tobytes() == on_cpu.tobytes()


def test_a_dense_model_on_disk_may_be_larger_than_memory(mortal_server, client, name):
    server = mortal_server(memory_limit=MEMORY_LIMIT)
    small = stepwell.connect(server.address, timeout=60)
    tensors, size = 12, 1 << 20  # 144 MiB with AdamW's state.

    with pytest.raises(stepwell.ResourceExhausted):
        train_dense(small, "m", "cpu", tensors, size)
    trained = train_dense(small, "m", "disk", tensors, size)
    server.kill()
    server.start()

    recovered = np.concatenate(list(small.read("m").params.values()))
    assert np.array_equal(recovered, trained)
    assert np.array_equal(trained[:size], train_dense(client, name, "cpu", 1, size))


@pytest.mark.parametrize("finished", [True, False])
def test_an_idle_model_leaves_memory_for_another_and_returns(mortal_server, client, name, finished):
    flags = {} if finished else {"idle_after": "1ms"}
    small = stepwell.connect(mortal_server(memory_limit=MEMORY_LIMIT, **flags).address, timeout=60)
    filler = {"filler": np.zeros(int(0.6 * budget(small)) // 16, "f")}  # Only one fits.

    def unloaded():
        return {name for name, model in small.status().models.items() if model.unloaded}

    model = open_mixed(small, "first", "cpu")
    model.add(filler)
    train_mixed(model, 3)
    if finished:
        model.close()
    small.open("second", filler, optimizer=stepwell.Adam()).close()
    assert unloaded() == {"first"}

    with small.open("first") if finished else model as model:
        train_mixed(model, 6)
        assert unloaded() == {"second"}
        with open_mixed(client, name, "cpu") as undisturbed:
            train_mixed(undisturbed, 6)
            assert bits_of_mixed(model) == bits_of_mixed(undisturbed)


def test_a_model_in_use_stays_in_memory(mortal_server):
    small = stepwell.connect(mortal_server(memory_limit=MEMORY_LIMIT).address, timeout=60)
    filler = {"filler": np.zeros(int(0.6 * budget(small)) // 16, "f")}
    with small.open("first", filler, optimizer=stepwell.Adam()):
        with pytest.raises(stepwell.ResourceExhausted):
            small.open("second", filler, optimizer=stepwell.Adam())
        assert not small.status("first").models["first"].unloaded


def test_a_committed_push_is_not_refused_because_its_model_cannot_return(mortal_server):
    server = mortal_server(memory_limit=MEMORY_LIMIT, idle_after="1s")
    small = stepwell.connect(server.address, timeout=60)
    params = {"w": np.zeros(int(0.6 * budget(small)) // 8, "f")}

    def join(worker):
        options = {"optimizer": stepwell.SGD(lr=1), "mode": stepwell.Sync(2), "worker": worker}
        return stepwell.connect(server.address, timeout=60).open("first", params, **options)

    joining = in_background(join, "1")
    hasty, patient = join("0"), joining.result(60)
    with timing_out(hasty, once=lambda: has_pushed(small, "first")):
        hasty.step({"w": params["w"] + 1})
    patient.skip()

    def crowd_out():
        with contextlib.suppress(stepwell.ResourceExhausted):
            return small.open("second", params, optimizer=stepwell.SGD())

    eventually(crowd_out)
    hasty.pull()  # It has to wait for the second model to fall idle in its turn.
    assert (hasty.global_step, hasty.params["w"][0]) == (1, -1)
