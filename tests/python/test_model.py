"""What is particular to Python's handles: views, `with`, the environment and optimizer state."""

import numpy as np
import pytest

import stepwell
from stepwell import _frames, _receiver
from tests.python.waiting import despite_timeouts, in_background

PLAIN = stepwell.SGD(lr=1)


def test_views_are_read_only_and_refreshed_in_place(client, name):
    with client.open(name, {"w": [0]}, optimizer=PLAIN) as model:
        params, w = model.params, model.params["w"]
        with pytest.raises(ValueError, match="read-only"):
            w[0] = 1
        with pytest.raises(TypeError):
            params["w"] = np.ones(1)

        model.add({"head": [5]})
        model.step({"w": [1], "head": [1]})
    assert params["w"] is w
    assert (w.tolist(), params["head"].tolist()) == ([-1], [4])


def test_a_view_may_be_its_own_gradient(client, name):
    model = client.open(name, {"w": np.full(600_000, 8.0)}, optimizer=stepwell.SGD(lr=0.5))
    model.step(model.params)
    assert set(model.params["w"]) == {4}


def test_a_reader_keeps_its_views_across_a_restore(client, name):
    model = client.open(name, {"w": [0]}, optimizer=PLAIN)
    client.checkpoint(name, "start")
    model.add({"head": [5]})
    model.step({"w": [1]})
    reader = client.read(name)
    w = reader.params["w"]

    client.restore(name, "start")
    reader.pull()
    assert (list(reader.params), w.tolist(), reader.global_step) == (["w"], [0], 0)


def test_a_reader_follows_a_name_to_a_different_model(client, name):
    client.open(name, {"a": [1], "b": [2]}, optimizer=PLAIN)
    reader = client.read(name)
    client.delete(name)
    client.open(name, {"b": [3, 4]}, buffers={"a": [5]}, optimizer=PLAIN)

    reader.pull()
    assert {key: value.tolist() for key, value in reader.params.items()} == {"b": [3, 4]}
    assert reader.buffers["a"].tolist() == [5]


def test_an_exception_keeps_the_seat_and_a_clean_exit_gives_it_up(client, name):
    with pytest.raises(KeyError), client.open(name, {"w": [0]}, optimizer=PLAIN):
        raise KeyError
    assert not client.read(name).finished
    with client.open(name):
        pass
    assert client.read(name).finished


def test_leaving_a_fenced_handle_does_not_finish_its_successor(client, name):
    with pytest.raises(stepwell.Fenced), client.open(name, {"w": [0]}, optimizer=PLAIN):
        client.open(name)
    assert not client.read(name).finished


def test_leaving_a_handle_that_was_rolled_back_raises(client, name):
    with pytest.raises(stepwell.RolledBack), client.open(name, {"w": [0]}, optimizer=PLAIN):
        client.checkpoint(name, "first")
        client.restore(name, "first")


def test_a_worker_that_exits_keeps_its_seat_and_says_so(client, name, caplog):
    with pytest.raises(SystemExit), client.open(name, {"w": [0]}, optimizer=PLAIN):
        raise SystemExit(0)
    assert not client.read(name).finished
    assert "keeps its seat" in caplog.text


def test_float64_values_that_are_rounded_get_one_warning(client, name):
    params = {"exact": np.array([0.5]), "a": np.array([0.1]), "b": np.array([0.2])}
    with pytest.warns(UserWarning, match="'a' is rounded to float32") as caught:
        client.open(name, params, optimizer=PLAIN).step(params)
    assert [warning.filename for warning in caught] == [__file__]


def test_resuming_is_logged(client, name, caplog):
    client.open(name, {"w": [0]}, optimizer=PLAIN).step({"w": [1]})
    client.open(name)
    assert caplog.messages == [f"resumed {name} at step 1"]


def test_the_environment_gives_address_worker_and_mode(server, client, name, monkeypatch):
    first = in_background(
        client.open, name, {"w": [0]}, optimizer=PLAIN, mode=stepwell.Sync(2), worker=0
    )
    for variable, value in ("STEPWELL_ADDRESS", server.address), ("RANK", "1"), ("WORLD_SIZE", "2"):
        monkeypatch.setenv(variable, value)
    second = stepwell.connect(connect_timeout=60).open(name, {"w": [0]}, optimizer=PLAIN)
    assert (first.result().worker, second.worker) == ("0", "1")


def test_a_group_of_one_step_keeps_the_options_that_it_leaves_out(client, name):
    groups = [{"params": ["b"], "maximize": True}]
    model = client.open(name, {"a": 0, "b": 0}, optimizer=PLAIN, groups=groups)
    model.step({"a": 1, "b": 1}, groups=[{"params": ["a", "b"], "lr": 3}])
    assert (model.params["a"], model.params["b"]) == (-3, 3)


@pytest.mark.parametrize("when", ["at open", "afterwards"])
def test_optimizer_state_moves_a_run_to_another_model(client, new_name, when):
    adam = stepwell.Adam(lr=0.1)
    old = client.open(new_name(), {"w": [1, 2]}, optimizer=adam)
    old.step({"w": [3, -4]})
    state = old.optimizer_state()
    if when == "at open":
        new = client.open(new_name(), old.params, optimizer=adam, optimizer_state=state)
    else:
        new = client.open(new_name(), old.params, optimizer=adam)
        new.load_optimizer_state(state)

    for model in (old, new):
        model.step({"w": [-1, 1]})
    assert new.params["w"].tobytes() == old.params["w"].tobytes()


@pytest.fixture
def stranded(mortal_server, name):
    """A model with a short timeout, and its server, which has been killed."""
    server = mortal_server()
    client = stepwell.connect(server.address, timeout=1, connect_timeout=60)
    model = despite_timeouts(lambda: client.open(name, {"w": [0]}, optimizer=PLAIN))
    server.kill()
    return model, server


def test_a_push_in_doubt_keeps_its_values_when_the_caller_reuses_the_array(stranded):
    model, server = stranded
    gradient = np.float32([1])
    with pytest.raises(stepwell.Timeout, match="in doubt"):
        model.step({"w": gradient})
    gradient[0] = 100

    server.start()
    despite_timeouts(model.pull)
    assert model.params["w"].tolist() == [-1]


def test_a_push_in_doubt_that_is_repeated_counts_once_and_another_is_refused(stranded):
    model, server = stranded
    with pytest.raises(stepwell.Timeout):
        model.step({"w": [1]})
    server.start()
    assert despite_timeouts(lambda: model.step({"w": [1]})).global_step == 1

    server.kill()
    with pytest.raises(stepwell.Timeout):
        model.step({"w": [10]})
    server.start()
    with pytest.raises(stepwell.InvalidArgument, match=r"settled at step 2.*was not sent"):
        despite_timeouts(lambda: model.step({"w": [100]}))
    assert model.params["w"].tolist() == [-11]


def test_a_call_says_when_its_error_is_that_of_the_push_in_doubt(stranded):
    model, server = stranded
    with pytest.raises(stepwell.Timeout):
        model.step({"w": [np.nan]})

    server.start()
    with pytest.raises(stepwell.NonFinite, match="that was the push in doubt"):
        despite_timeouts(model.pull)
    despite_timeouts(model.pull)
    assert model.global_step == 0


def test_a_pull_that_fails_halfway_leaves_a_reader_at_one_step(client, name, monkeypatch):
    # Noise, so that the update takes several frames even as a delta.
    first = np.random.default_rng(0).random(3 << 20, np.float32)
    model = client.open(name, {"w": first}, optimizer=PLAIN)
    reader = client.read(name)
    model.step({"w": first})
    read_frame, frames = _receiver.read_frame, iter(range(2))

    def read_two(*arguments):
        if next(frames, None) is None:
            raise stepwell.PermissionDenied("the token has gone")
        return read_frame(*arguments)

    with monkeypatch.context() as patch, pytest.raises(stepwell.PermissionDenied):
        patch.setattr(_receiver, "read_frame", read_two)
        reader.pull()
    assert reader.global_step == 0 and np.array_equal(reader.params["w"], first)
    reader.pull()
    assert reader.global_step == 1 and not reader.params["w"].any()


@pytest.mark.parametrize(("transport", "maker"), [("tcp", "cast"), ("auto", "assign")])
def test_a_failure_to_make_a_frame_is_raised_and_not_retried(
    server, name, monkeypatch, transport, maker
):
    client = stepwell.connect(server.address, transport=transport)
    model = client.open(name, {"w": [0]}, optimizer=PLAIN, wire="bf16")
    attempts = []

    def run_out_of_memory(*arguments):
        attempts.append(arguments)
        raise MemoryError

    with monkeypatch.context() as patched, pytest.raises(MemoryError):
        patched.setattr(_frames, maker, run_out_of_memory)
        model.step({"w": [1]})
    assert len(attempts) == 1

    model.pull()
    assert (model.global_step, model.params["w"].tolist()) == (1, [-1])
