"""In Elastic, a worker that is killed or stopped in mid-push costs the others only the grace."""

import signal
import subprocess
import sys

import pytest

import stepwell
from tests.faults.job import ROOT, ending
from tests.faults.partial_push import push, take_seat
from tests.python.waiting import PATIENCE, eventually, in_background, is_stopped


@pytest.mark.parametrize("blow", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize(("servers", "shards"), [("server", 1), ("three_shards", 3)])
def test_the_round_closes_over_the_other_three(request, name, servers, shards, blow):
    address = request.getfixturevalue(servers).address
    client = stepwell.connect(address, timeout=PATIENCE)
    others = {value: take_seat(client, name, worker) for worker, value in enumerate((3, 6, 12))}
    command = [sys.executable, "-m", "tests.faults.partial_push", address, name, str(shards), blow]
    victim = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    try:
        eventually(lambda: ending(victim.pid) or is_stopped(victim.pid))

        for reply in [in_background(push, model, value) for value, model in others.items()]:
            assert reply.result(PATIENCE).contributors == ["0", "1", "2"]
        assert all((model.params["w"] == -7).all() for model in others.values())

        if blow == "SIGKILL":
            assert victim.wait(PATIENCE) == -signal.SIGKILL
        else:
            victim.send_signal(signal.SIGCONT)
            assert victim.communicate(timeout=PATIENCE)[0].split() == ["False", "1", "-7.0"]
    finally:
        victim.kill()
        victim.communicate()

    again = take_seat(client, name, "victim")
    assert (again.global_step, again.cursor) == (1, None)
    assert (again.params["w"] == -7).all()
