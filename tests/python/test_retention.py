"""Which of its own checkpoints a server keeps by default."""

import stepwell
from tests.python.waiting import eventually


def test_automatic_checkpoints_thin_out_and_keep_the_oldest():
    with stepwell.serve(checkpoint_every="10ms") as server:
        client = stepwell.connect(server.address, timeout=60)

        def steps():
            return {kept.global_step for kept in client.checkpoints("m")}

        with client.open("m", {"w": [0.0]}, optimizer=stepwell.SGD()) as model:
            for _ in range(6):
                model.step({"w": [1.0]})
                eventually(lambda: model.global_step in steps())
        # One more stays if an even hour has just begun.
        eventually(lambda: steps() in ({1, 4, 5, 6}, {1, 2, 4, 5, 6}, {1, 3, 4, 5, 6}))


def test_restores_leave_a_few_checkpoints_and_spare_those_of_users(client, name):
    with client.open(name, {"w": [0.0]}, optimizer=stepwell.SGD()) as model:
        client.checkpoint(name, "before-restore-1")
        model.step({"w": [1.0]})
    for _ in range(6):
        client.restore(name, "before-restore-1")

    kept = client.checkpoints(name)
    assert kept[0].name == "before-restore-1"
    assert [each.global_step for each in kept[1:]] == [1, 0, 0, 0]
