"""Who may take a worker's seat, or delete its model. A C++ driver is always another process."""

import signal

import pytest

import stepwell
from tests.python.waiting import eventually, in_background
from tests.telemetry.tools import get


@pytest.mark.parametrize(
    "mode", [{"workers": 1}, {"mode": {"kind": "Async"}}], ids=["sync", "async"]
)
def test_a_second_process_cannot_take_a_live_workers_seat(connect, connect_in, name, mode):
    worker = connect().create(name, worker="a", **mode)
    with pytest.raises(stepwell.AlreadyExists, match="takeover"):
        connect_in("cpp").create(name, worker="a", **mode)
    worker.step({"w": [1]})
    assert worker.values() == {"w": [-1]}


def test_a_seat_is_kept_while_its_worker_waits_for_the_others(connect, connect_in, name):
    with stepwell.serve() as server:
        first, rival = connect(server.address), connect_in("cpp", server.address)
        opening = in_background(first.create, name, worker="a", workers=2)
        eventually(lambda: name in get(server.admin_address, "/metrics"))
        with pytest.raises(stepwell.AlreadyExists, match="takeover"):
            rival.create(name, worker="a", workers=2)
        rival.create(name, worker="b", workers=2)
        assert opening.result().values() == {"w": [0]}


def test_takeover_fences_a_live_worker(connect, connect_in, name):
    earlier = connect_in("cpp").create(name)
    later = connect()
    with pytest.raises(stepwell.AlreadyExists):
        later.open(model=name)
    later.open(model=name, takeover=True)
    with pytest.raises(stepwell.Fenced):
        earlier.step({"w": [100]})
    later.step({"w": [1]})
    assert later.values() == {"w": [-1]}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["died", "froze"])
def test_a_worker_that_died_or_froze_is_replaced_unaided(connect_in, name, fate):
    earlier = connect_in("cpp").create(name)
    earlier.step({"w": [1]})
    earlier.send_signal(fate)
    assert connect_in("python").create(name).values() == {"w": [-1]}


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_a_worker_that_has_left_is_replaced_unaided(connect, connect_in, name, leave):
    getattr(connect().create(name), leave)()
    assert connect_in("cpp").create(name).view().resumed


def test_a_process_may_take_its_own_seat_again(connect, name):
    assert connect().create(name).create(name).view().resumed


def test_a_seat_is_still_kept_after_the_server_restarts(connect, connect_in, new_servers):
    server = new_servers()
    worker = connect(server.address).create("m")
    server.kill()
    server.start()
    with pytest.raises(stepwell.AlreadyExists):
        connect_in("cpp", server.address).create("m")
    assert worker.step({"w": [1]})["global_step"] == 1


def test_a_run_id_binds_every_opener(connect, name):
    connect().create(name, run_id="tuesday").close()
    with pytest.raises(stepwell.AlreadyExists, match="tuesday"):
        connect().create(name)
    assert connect().create(name, run_id="tuesday").view().resumed


def test_deleting_a_model_that_another_process_trains_needs_force(connect, connect_in, name):
    worker, operator = connect_in("cpp").create(name), connect()
    with pytest.raises(stepwell.AlreadyExists, match="force"):
        operator.delete(model=name)
    worker.step({"w": [1]})
    operator.delete(model=name, force=True)
    with pytest.raises(stepwell.NotFound):
        worker.step({"w": [1]})


def test_a_model_whose_worker_died_is_deleted_without_force(connect, connect_in, name):
    connect_in("cpp").create(name).send_signal(signal.SIGKILL)
    operator = connect()
    operator.delete(model=name)
    with pytest.raises(stepwell.NotFound):
        operator.status(model=name)
