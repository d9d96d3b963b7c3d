"""Tensors of several chunks, which a cluster splits among its shards."""

import numpy as np
import pytest

import stepwell
from tests.conformance.actor import create_together
from tests.python.waiting import in_background

CHUNK = 65_536
#: Whole numbers that differ from chunk to chunk, and that every wire carries exactly.
RAMP = np.float32(np.arange(2 * CHUNK + 7) % 61)


def assert_shows(actor, expected):
    view = actor.view()
    np.testing.assert_equal(view.params | view.buffers, expected)


@pytest.mark.parametrize(("transport", "wire"), [("auto", "f32"), ("tcp", "f32"), ("auto", "bf16")])
def test_every_element_of_a_round_lands_in_its_place(connect, name, transport, wire):
    counts = np.arange(CHUNK + 1)
    params = {"before": [1], "w": RAMP, "empty": [], "after": [2]}
    actors = [connect(transport=transport), connect(transport=transport)]
    a, b = create_together(actors, name, params, buffers={"counts": counts}, wire=wire)

    pushed = in_background(a.step, {"after": [4], "w": 4 * RAMP}, buffers={"counts": counts[::-1]})
    reply = b.step({"w": 2 * RAMP, "after": [2]}, buffers={"counts": counts})
    assert reply == pushed.result()
    assert reply["grad_norm"] == pytest.approx(np.linalg.norm(np.float64([*3 * RAMP, 3])))
    stepped = {"w": -2 * RAMP, "after": [-1], "counts": np.maximum(counts, counts[::-1])}
    for worker in (a, b):
        assert_shows(worker, params | stepped)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_nan_in_the_last_chunk_refuses_the_whole_push(connect, name, transport):
    worker = connect(transport=transport).create(name, {"w": RAMP})
    with pytest.raises(stepwell.NonFinite, match=r'worker "0".*"w"'):
        worker.step({"w": np.append(RAMP[:-1], np.nan)})

    assert worker.step({"w": 2 * RAMP})["global_step"] == 1
    assert_shows(worker, {"w": -RAMP})


def test_an_added_tensor_reaches_readers_checkpoints_and_restores_whole(connect, name):
    worker, reader = connect().create(name), connect()
    reader.read(model=name)
    worker.add(params={"head": RAMP})
    worker.checkpoint(model=name, name="added")
    worker.step({"head": 2 * RAMP})
    reader.pull()
    assert_shows(reader, {"w": [0], "head": -RAMP})

    reader.read(model=name, checkpoint="added")
    assert_shows(reader, {"w": [0], "head": RAMP})
    worker.restore(model=name, name="added")
    worker.open(model=name)
    assert_shows(worker, {"w": [0], "head": RAMP})
