"""Shared memory and TCP give the same steps."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest

import stepwell
from stepwell import _arrays, _pipes, _shared
from stepwell.v1 import service_pb2
from tests.python.waiting import eventually

SIZES = {"several_rings": 9_000_001, "small": 3, "empty": 0}


def rings_of(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/memfd:stepwell-" in line}


def train(server, name, transport, wire="f32", between_steps=lambda: None):
    random = np.random.default_rng(0)
    params = {key: random.random(size, np.float32) for key, size in SIZES.items()}
    model = stepwell.connect(server.address, transport=transport).open(
        name, params, buffers={"count": np.zeros(3, int)}, optimizer=stepwell.SGD(lr=1), wire=wire
    )
    for step in range(1, 3):
        model.step(params, buffers={"count": np.full(3, step)})
        between_steps()
    return model, params


@pytest.mark.parametrize("wire", ["f32", "bf16"])
def test_shared_memory_gives_the_bits_that_tcp_does(mortal_server, wire):
    server = mortal_server(durability="snapshot")
    over_tcp, _ = train(server, "tcp", "tcp", wire)
    assert not rings_of(server.process.pid)
    shared, _ = train(server, "shared", "auto", wire)
    assert rings_of(server.process.pid) & rings_of(os.getpid())
    for key in SIZES:
        np.testing.assert_array_equal(shared.params[key], over_tcp.params[key])
    assert shared.buffers["count"].tolist() == [2, 2, 2]


def test_a_restarted_server_shares_memory_again(mortal_server):
    server = mortal_server()

    def restart_once():
        if not restarts:
            restarts.append(server.kill())
            server.start()

    restarts = []
    model, params = train(server, "model", "auto", between_steps=restart_once)
    np.testing.assert_array_equal(model.params["several_rings"], -params["several_rings"])
    assert rings_of(server.process.pid)


def test_values_in_shared_memory_are_checked(mortal_server):
    model, params = train(mortal_server(durability="snapshot"), "model", "auto")
    params["several_rings"][5_000_000] = np.nan
    with pytest.raises(stepwell.NonFinite, match="element 5000000"):
        model.step(params)
    assert model.skip().global_step == 3


def test_a_client_that_cannot_attach_uses_tcp_and_the_memory_is_let_go(mortal_server, monkeypatch):
    attach = _shared.attach

    def from_another_host(offer):
        assert offer.slots > 0
        offer.pid = os.getpid()  # There, the numbers name some other file.
        return attach(offer)

    monkeypatch.setattr(_shared, "attach", from_another_host)
    server = mortal_server(durability="snapshot")
    model, params = train(server, "model", "auto")
    np.testing.assert_array_equal(model.params["several_rings"], -params["several_rings"])
    assert not rings_of(server.process.pid)


def test_a_server_that_is_short_of_memory_offers_none(mortal_server):
    server = mortal_server(durability="snapshot", memory_limit="200MiB")
    model, params = train(server, "model", "auto")
    np.testing.assert_array_equal(model.params["several_rings"], -params["several_rings"])
    assert not rings_of(server.process.pid)


def test_a_frame_outside_the_shared_memory_is_refused(mortal_server):
    model, _ = train(mortal_server(durability="snapshot"), "model", "auto")
    call = model._stream._streams[0].call
    frame = service_pb2.StepRequest(shared=service_pb2.SharedData(slot=99, size=4))
    call.send([frame.SerializeToString()])
    with pytest.raises(stepwell.InvalidArgument, match="slot 99"):
        call.read(model._connection.start_wait())


def test_every_bfloat16_is_widened_as_ml_dtypes_does_it():
    everything = np.arange(1 << 16, dtype=np.uint16).view(_arrays.BF16)
    widened = np.empty(len(everything), np.float32)
    _arrays.assign(widened, everything)
    np.testing.assert_array_equal(widened, everything.astype(np.float32))


@pytest.mark.parametrize("dtype", [_arrays.BF16, _arrays.F16])
def test_pytorch_narrows_to_the_bits_that_numpy_does(dtype):
    importlib.import_module("torch")
    values = np.random.default_rng(0).integers(2**32, size=1 << 20, dtype=np.uint32).view("f")
    values = np.concatenate([values[~np.isnan(values)], np.float32([1 + 2**-8, 1 + 2**-11, 7e4])])
    with np.errstate(over="ignore"):
        assert _arrays.cast(values, dtype).tobytes() == values.astype(dtype).tobytes()


def pipes_of(pid):
    links = (os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists())
    return {link for link in links if link.startswith("pipe:")}


def test_pipes_carry_messages_of_any_size_and_go_with_their_stream(mortal_server):
    server = mortal_server()
    model = stepwell.connect(server.address).open("m", {"w": [0]}, optimizer=stepwell.SGD(lr=1))
    before = pipes_of(server.process.pid)
    cursor = bytes(range(256)) * 4096  # Far more than a pipe holds.
    model.step({"w": [1]}, cursor=cursor)
    assert len((pipes_of(server.process.pid) - before) & pipes_of(os.getpid())) == 2

    model.close()
    eventually(lambda: pipes_of(server.process.pid) == before)
    assert stepwell.connect(server.address).open("m").cursor == cursor


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_message_that_is_too_large_is_refused(server, name, transport):
    client = stepwell.connect(server.address, transport=transport)
    model = client.open(name, {"w": [0]}, optimizer=stepwell.SGD(lr=1))
    with pytest.raises(stepwell.ResourceExhausted):
        model.step({"w": [1]}, cursor=bytes(33 << 20))
    assert model.step({"w": [1]}).global_step == 1


def test_a_client_that_cannot_open_the_pipes_still_shares_memory(mortal_server, monkeypatch):
    attach = _pipes.attach

    def with_another_pipe(call, offer):
        offer.updates.inode += 1
        return attach(call, offer)

    monkeypatch.setattr(_pipes, "attach", with_another_pipe)
    server = mortal_server(durability="snapshot")
    model, params = train(server, "model", "auto")
    np.testing.assert_array_equal(model.params["several_rings"], -params["several_rings"])
    assert rings_of(server.process.pid)
