"""In Sync, followers send their parts of an update before they are asked."""

import numpy as np
import pytest

import stepwell
from stepwell import _receiver
from tests.sharding import job


@pytest.fixture
def claims(monkeypatch):
    """Those that have been sent on Step streams."""
    sent, send = [], _receiver.Source.claim

    def note(source, claim):
        sent.append(claim)
        send(source, claim)

    monkeypatch.setattr(_receiver.Source, "claim", note)
    return sent


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_only_a_streams_first_push_needs_a_claim(three_shards, name, claims, transport):
    with job.join(job.connect(three_shards, transport=transport), name) as model:
        job.advance(model, 4)
        assert job.digest(model) == job.expected(4)
        assert model.skip().global_step == 5
    assert len(claims) == 2


def test_other_modes_claim_every_update(three_shards, name, claims):
    options = {"optimizer": stepwell.SGD(lr=1), "mode": stepwell.Async(), "worker": "a"}
    with job.connect(three_shards).open(name, {"w": np.zeros(job.SPREAD)}, **options) as model:
        for _ in range(3):
            model.step({"w": np.full(job.SPREAD, -1, "f")})
        job.assert_one_step(model)
    assert len(claims) == 6


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_part_that_answers_another_claim_is_replaced(
    three_shards, name, claims, monkeypatch, transport
):
    read = _receiver.read_first_frame

    def with_another_claim(call, wait):
        first = read(call, wait)
        if not first[2].header.HasField("version"):
            first[2].header.claim += b"!"
        return first

    size = 6 << 20  # Each part is several frames.
    client = job.connect(three_shards, transport=transport)
    with client.open(name, {"w": np.zeros(size, "f")}, optimizer=stepwell.SGD(lr=1)) as model:
        monkeypatch.setattr(_receiver, "read_first_frame", with_another_claim)
        for _ in range(3):
            model.step({"w": np.full(size, -1, "f")})
        assert (model.params["w"] == 3).all()
    client.delete(name)
    assert len(claims) == 6
