"""RemoteOptimizer under Elastic, Async, a schedule on the server, and int8."""

import pytest
import torch

import stepwell
from tests.pytorch.training import assert_follows, assert_same_bits, loss_of, mlp, sgd, train


class Position:
    def __init__(self, batch=0):
        self.batch = batch

    def state_dict(self):
        return {"batch": self.batch}

    def load_state_dict(self, state):
        self.batch = state["batch"]


@pytest.mark.parametrize("mode", [stepwell.Elastic(1, 0), stepwell.Async(0)], ids=repr)
def test_a_worker_that_is_turned_away_catches_up_and_commits_nothing(wrap, mode):
    slow_net, fast_net, reference = mlp(), mlp(), mlp()
    slow = wrap(slow_net, sgd(slow_net), mode=mode, worker="slow")
    position = Position(1)
    slow.track(position=position)
    train(slow_net, slow, [0])
    train(fast_net, wrap(fast_net, sgd(fast_net), mode=mode, worker="fast"), [1])

    position.batch = 2
    train(slow_net, slow, [99])

    assert (slow.last_reply.applied, slow.global_step) == (False, 2)
    assert_same_bits(slow_net, fast_net)
    restarted = wrap(slow_net, sgd(slow_net), mode=mode, worker="slow")
    restarted.track(position=position)
    assert position.batch == 1
    train(slow_net, restarted, [2])
    train(reference, sgd(reference), range(3))
    assert_follows(slow_net, reference)


def test_a_schedule_on_the_server_scales_every_group_even_one_added_later(wrap):
    def run(net, optimizer):
        for step in range(6):
            if step == 3:
                optimizer.add_param_group({"params": [net[0].bias], "lr": 0.05})
            net.zero_grad()
            yield step

    def grouped(net):
        groups = [{"params": [net[0].weight]}, {"params": net[2].parameters(), "lr": 0.3}]
        return torch.optim.SGD(groups, lr=0.1)

    net, reference = mlp(), mlp()
    remote = wrap(net, grouped(net), schedule=stepwell.ExponentialLR(0.5))
    train(net, remote, run(net, remote))
    plain = grouped(reference)
    for step in run(reference, plain):
        for group, lr in zip(plain.param_groups, (0.1, 0.3, 0.05), strict=False):
            group["lr"] = lr * 0.5**step
        train(reference, plain, [step])
    assert_follows(net, reference)


def test_a_local_scheduler_is_refused_beside_one_on_the_server(wrap):
    net = mlp()
    optimizer = wrap(net, sgd(net), schedule=stepwell.ConstantLR())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(stepwell.InvalidArgument, match="schedule"):
        train(net, optimizer, range(2), scheduler=scheduler)


def test_int8_learns_as_float32_does(wrap):
    net, reference = mlp(), mlp()
    train(net, wrap(net, sgd(net), wire="int8"), [0] * 20)
    train(reference, sgd(reference), [0] * 20)
    assert loss_of(net, 0).item() == pytest.approx(loss_of(reference, 0).item(), rel=0.02)
    assert loss_of(net, 0) < 0.8 * loss_of(mlp(), 0)


def test_a_restarted_worker_leaves_the_scheduled_rate_of_a_late_group_alone(wrap):
    def start(worker):
        net = mlp()
        options = {"schedule": stepwell.CosineLR(10), "mode": stepwell.Async(), "worker": worker}
        return net, wrap(net, sgd(net[2]), **options)

    def add_body(net, optimizer):
        optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.01})

    steady, restarted = start("steady"), start("restarted")
    add_body(*steady)
    train(*restarted, [0])
    restarted = start("restarted")
    train(*steady, [1])
    add_body(*restarted)
    train(*restarted, [2])
    assert restarted[1].global_step == 3
