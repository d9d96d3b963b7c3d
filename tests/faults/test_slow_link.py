"""A follower that is receiving a request is alive, however long the request takes to arrive."""

import contextlib

import numpy as np
import pytest

import stepwell
from tests.faults.slow_link import SlowLink
from tests.python.waiting import PATIENCE, despite_stalls, eventually, in_background

pytestmark = pytest.mark.slow

RATE = 128 << 10
DIM = 64


@pytest.mark.parametrize(
    ("seconds", "queue_seconds"),
    [
        # Longer than the 10 s of silence after which the lead gives a request up.
        pytest.param(13, 0.05, id="slow"),
        # Greetings queue for longer than the 2 s that the lead allows them.
        pytest.param(6, 3, id="briefly-busy"),
        pytest.param(18, 3, id="busy"),
    ],
)
def test_a_request_that_makes_progress_is_sent_once(new_cluster, seconds, queue_seconds):
    # A follower that the machine stalls is silent in earnest.
    despite_stalls(lambda: check_write(new_cluster(2), seconds, queue_seconds))


def check_write(cluster, seconds, queue_seconds):
    with contextlib.closing(SlowLink(cluster.addresses[1], RATE, queue_seconds)) as link:
        cluster.start(1, listen=link.far_address).start(0)
        client = stepwell.connect(cluster.addresses[0], timeout=PATIENCE)
        model = client.open("m", tables={"t": stepwell.Table(DIM, stepwell.SGD(lr=1))})
        share = seconds * RATE  # The follower's half of the rows, which the lead sends to it.
        ids = np.arange(2 * share // (4 * DIM))
        values = np.ones((len(ids), DIM), "f4")
        logged = len(cluster.servers[0].log())

        write = in_background(model.load_rows, "t", ids, values)
        eventually(lambda: write.done() or link.bytes_carried > 1.5 * share)

        assert 0.9 * share < link.bytes_carried < 1.5 * share
        write.result()
        np.testing.assert_array_equal(model.lookup("t", ids[:16]), values[:16])
        if queue_seconds < 2:
            assert "does not answer" not in cluster.servers[0].log()[logged:]
