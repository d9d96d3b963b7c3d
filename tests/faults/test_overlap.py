"""A large step is applied and sent while the disk works. Only its being durable makes it count."""

import contextlib
import math
import threading
from functools import partial

import numpy as np
import pytest
import torch

import stepwell
import stepwell.torch
from tests.python.waiting import (
    PATIENCE,
    await_timeout,
    despite_timeouts,
    eventually,
    in_background,
    timing_out,
)

SIZE = 1 << 20
HALF = stepwell.SGD(lr=0.5)

either_transport = pytest.mark.parametrize("transport", ["tcp", "auto"])


class Stall:
    """A server whose disk can be held up, with the step in its log or not."""

    def __init__(self, server, faults):
        self.server, self.faults = server, faults
        self.has_crashed = False

    def connect(self, timeout=PATIENCE, **options):
        return stepwell.connect(
            self.server.address, timeout=timeout, connect_timeout=PATIENCE, **options
        )

    def during(self, step, has_arrived, fault="writes-stall"):
        """Starts `step`, and returns its future once the worker has been sent the new values."""
        (self.faults / fault).touch()
        stepping = in_background(step)
        eventually(has_arrived)
        return stepping

    def heal(self):
        for fault in self.faults.iterdir():
            fault.unlink()

    def crash(self):
        self.server.kill()
        self.heal()
        self.has_crashed = True

    def restart(self):
        self.crash()
        self.server.start()


@pytest.fixture
def stall(odd_disk, mortal_server):
    stall = Stall(mortal_server(), odd_disk)
    yield stall
    stall.heal()


def open_at_step_one(client, size=SIZE):
    """Each step halves "w", by a gradient that is the worker's own view of it."""
    model = client.open("m", {"w": np.full(size, 16, "f")}, optimizer=HALF)
    halve(model)
    return model


def halve(model):
    return model.step({"w": model.params["w"]})


def assert_all(view, value):
    assert (view.params["w"] == value).all()


@either_transport
def test_nobody_else_sees_a_step_until_it_is_durable(stall, transport):
    model = open_at_step_one(stall.connect(transport=transport))
    stepping = stall.during(lambda: halve(model), lambda: model.params["w"][-1] == 4, "syncs-stall")
    assert stall.connect().status().models["m"].global_step == model.global_step == 1
    with pytest.raises(stepwell.Timeout):
        stall.connect(timeout=0.3).read("m")
    assert not stepping.done()

    stall.heal()
    assert stepping.result(PATIENCE).global_step == 2
    assert_all(stall.connect().read("m"), 4)


@either_transport
@pytest.mark.parametrize("fault", ["writes-stall", "syncs-stall"], ids=["lost", "kept"])
def test_a_crash_between_the_values_and_the_outcome_changes_no_bit(stall, transport, fault):
    model = open_at_step_one(stall.connect(transport=transport))
    stepping = stall.during(lambda: halve(model), lambda: model.params["w"][-1] == 4, fault)
    stall.restart()
    assert stepping.result(PATIENCE).global_step == 2
    assert_all(model, 4)
    assert_all(stall.connect().read("m"), 4)


def test_a_worker_that_gave_up_pushes_nothing_that_it_made_from_a_lost_step(stall):
    model = open_at_step_one(stall.connect())
    with timing_out(model, once=lambda: stall.has_crashed, match="in doubt"):
        stepping = stall.during(lambda: halve(model), lambda: model.params["w"][-1] == 4)
        stall.crash()
        stepping.result(PATIENCE)

    stall.server.start()
    with pytest.raises(stepwell.InvalidArgument, match="was not sent"):
        model.step({"w": model.params["w"] + 1})
    assert model.global_step == 2
    assert_all(model, 4)


def test_a_buffer_that_views_a_parameter_is_pushed_again_as_it_was(stall):
    values = {"w": np.full(SIZE, 16, "f")}
    model = stall.connect().open("m", values, buffers={"old": values["w"]}, optimizer=HALF)
    step = partial(model.step, values, buffers={"old": model.params["w"]})
    with timing_out(model, once=lambda: stall.has_crashed, match="in doubt"):
        stepping = stall.during(step, lambda: model.params["w"][-1] == 8)
        stall.crash()
        stepping.result(PATIENCE)

    stall.server.start()
    model.pull()
    assert_all(model, 8)
    assert (model.buffers["old"] == 16).all()


@pytest.mark.slow
def test_a_lost_step_stays_in_doubt_while_its_model_does_not_fit(stall):
    model = open_at_step_one(stall.connect(), 9 * SIZE)
    restarted = threading.Event()
    with timing_out(model, once=restarted.is_set, after=3, match="in doubt"):
        stepping = stall.during(lambda: halve(model), lambda: model.params["w"][-1] == 4)
        stall.crash()
        stall.server.start(memory_limit="128MiB")
        restarted.set()
        stepping.result(PATIENCE)

    stall.restart()
    model.pull()
    assert_all(model, 4)


def test_a_sync_that_fails_after_the_step_was_applied_shows_it_to_nobody(stall):
    model = open_at_step_one(stall.connect())
    stepping = stall.during(lambda: halve(model), lambda: model.params["w"][-1] == 4, "syncs-stall")
    (stall.faults / "syncs-fail").touch()
    (stall.faults / "syncs-stall").unlink()
    client = stall.connect(timeout=0.3)
    eventually(lambda: stall.connect().status().storage_error)
    with pytest.raises(stepwell.Timeout):
        client.read("m")
    assert stall.connect().status().models["m"].global_step == 1
    assert not stepping.done()

    stall.restart()
    assert stepping.result(PATIENCE).global_step == 2
    assert_all(model, 4)


def test_a_step_whose_room_has_gone_is_finished_once_there_is_some(stall):
    model = open_at_step_one(stall.connect())
    stepping = stall.during(
        lambda: halve(model), lambda: model.params["w"][-1] == 4, "reserved-room-gone"
    )
    await_timeout(lambda: stall.connect(timeout=1).read("m"), "not durable")
    stall.heal()
    assert stepping.result(PATIENCE).global_step == 2
    stall.restart()
    assert_all(stall.connect().read("m"), 4)


def test_a_late_nan_leaves_nothing_of_what_was_logged_ahead(stall):
    model = open_at_step_one(stall.connect())
    bad = np.full(SIZE, 100, "f")
    bad[-1] = np.nan
    with pytest.raises(stepwell.NonFinite):
        model.step({"w": bad})
    halve(model)
    stall.restart()
    assert_all(stall.connect().read("m"), 4)


def test_the_log_has_a_clipped_step_and_a_set_value_as_they_were_pushed(stall):
    model = stall.connect().open(
        "m", {"w": np.zeros(SIZE, "f")}, optimizer=HALF, clip=stepwell.ClipNorm(1024)
    )
    gradient = {"w": np.full(SIZE, 4, "f")}  # Its norm is 4096.
    stepping = stall.during(lambda: model.step(gradient), lambda: model.params["w"][-1] != 0)
    stall.heal()
    stepping.result(PATIENCE)
    for values in ({}, {"w": np.ones(SIZE, "f")}):
        model.step(gradient, values=values)
        stall.restart()
        assert stall.connect().read("m").params["w"].tobytes() == model.params["w"].tobytes()


@pytest.mark.parametrize("shards", [1, 2])
def test_an_idle_model_gives_back_the_files_of_its_log(new_cluster, shards):
    cluster = new_cluster(shards, snapshot_every="200ms").start()
    model = open_at_step_one(stepwell.connect(cluster.address))
    halve(model)

    def log_bytes():
        with contextlib.suppress(FileNotFoundError):
            logs = (path for each in cluster.data_dirs for path in each.glob("models/*/logs/*/*"))
            return sum(path.stat().st_size for path in logs)
        return math.inf

    eventually(lambda: log_bytes() <= shards * (64 << 10))
    assert halve(model).global_step == 3


def test_async_pushes_that_share_a_sync_all_count(stall):
    def push(worker):
        options = {"optimizer": HALF, "mode": stepwell.Async(), "worker": worker}
        model = stall.connect().open("m", {"w": np.zeros(4, "f")}, **options)
        for _ in range(50):
            model.step({"w": np.ones(4, "f")})

    for pushing in [in_background(push, worker) for worker in range(8)]:
        pushing.result(PATIENCE)
    stall.restart()
    assert_all(stall.connect().read("m"), -200)


def test_a_cpp_worker_settles_a_step_that_was_sent_and_then_lost(stall, new_actor):
    ones = {"w": np.ones(SIZE // 8, "f")}
    worker = new_actor("cpp", stall.server.address, timeout=2)
    despite_timeouts(lambda: worker.create("m", ones))
    (stall.faults / "writes-stall").touch()
    with pytest.raises(stepwell.Timeout, match="in doubt"):
        worker.step(ones)
    stall.restart()
    despite_timeouts(worker.pull)
    assert set(worker.values()["w"]) == {0}
    assert stall.connect().read("m").global_step == 1


def train(address, name, take_second_step):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512))
    adamw = torch.optim.AdamW(net.parameters())
    optimizer = stepwell.torch.RemoteOptimizer(net, adamw, name, address=address, timeout=PATIENCE)
    for step in range(3):
        optimizer.zero_grad()
        net(torch.randn(8, 512)).abs().sum().backward()
        if step == 1:
            take_second_step(optimizer, net)
        else:
            optimizer.step()
    return {key: value.numpy().tobytes() for key, value in net.state_dict().items()}


def test_a_module_with_buffers_ends_on_the_same_bits_after_a_lost_step(stall):
    def lose_the_step(optimizer, net):
        weight = net[0].weight.detach()
        old = weight.clone()
        (stall.faults / "writes-stall").touch()
        crashing = in_background(
            lambda: (eventually(lambda: not weight.equal(old)), stall.restart())
        )
        optimizer.step()
        crashing.result(PATIENCE)

    address = stall.server.address
    expected = train(address, "undisturbed", lambda optimizer, _: optimizer.step())
    assert train(address, "m", lose_the_step) == expected
