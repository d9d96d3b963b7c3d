"""DiLoCo, against the same algorithms written out in plain PyTorch."""

import copy
import re

import pytest
import torch
from torch import nn

import stepwell
from stepwell.torch import DiLoCo
from tests.python.waiting import has_pushed, timing_out
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    loss_of,
    mlp,
    run_workers,
    seeded,
    sgd,
    train,
)

EVERY = 4
AVERAGE = stepwell.SGD(lr=1)
WEIGHTS = (1, 3)  # Of each local step, at each of two sites.


@pytest.fixture
def site(server, name):
    def site(net, inner=None, **options):
        usual = {"outer": AVERAGE, "every": EVERY, "address": server.address, "timeout": 120}
        return DiLoCo(net, inner or sgd(net), name, **usual | options)

    return site


def train_two_sites(site, steps, make_net=mlp, **options):
    """Returns each site's net as it stood before closing."""

    def work(rank, seat):
        net = make_net()
        with site(net, **seat, **options) as optimizer:
            for step in range(steps):
                optimizer.zero_grad()
                loss_of(net, step, rank).backward()
                optimizer.step(weight=WEIGHTS[rank])
            return copy.deepcopy(net)

    return run_workers(2, work)


def averaged_round(start, number):
    """FedAvg's: the weighted mean of where each site gets to from `start`."""
    states = []
    for rank in range(2):
        net = copy.deepcopy(start)
        train(net, sgd(net), range(number * EVERY, (number + 1) * EVERY), worker=rank)
        states.append(net.state_dict())
    a, b = WEIGHTS
    return {key: (a * states[0][key] + b * states[1][key]) / (a + b) for key in states[0]}


def test_outer_sgd_at_rate_1_is_fedavg_buffers_included(site):
    def make_net():
        return seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))

    reference = make_net()
    for number in range(3):
        reference.load_state_dict(averaged_round(reference, number))
    first, second = train_two_sites(site, 3 * EVERY, make_net)
    assert_same_bits(first, second)
    assert_follows(first, reference)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"lr": 0.05, "betas": (0.9, 0.99), "eps": 1e-3}),
        ("SGD", {"lr": 0.7, "momentum": 0.9, "nesterov": True}),
    ],
    ids=["FedAdam", "DiLoCo"],
)
def test_the_outer_optimizer_steps_on_global_minus_the_mean(site, kind, options):
    reference = mlp()
    outer = getattr(torch.optim, kind)(reference.parameters(), **options)
    for number in range(3):
        mean = averaged_round(reference, number)
        for key, param in reference.named_parameters():
            param.grad = param.detach() - mean[key]
        outer.step()
    net, _ = train_two_sites(site, 3 * EVERY, outer=getattr(stepwell, kind)(**options))
    assert_follows(net, reference)


@pytest.mark.parametrize("overlap", [0, 1, 2])
def test_fragments_take_turns_and_are_merged_overlap_steps_later(site, overlap):
    fragments = [("0.weight",), ("2.weight", "0.bias", "2.bias")]
    nets, shared = [mlp(), mlp()], mlp().state_dict()
    states = [net.state_dict() for net in nets]
    corrections = {}  # By the step after which they are due.
    for step in range(1, 10):
        for rank, net in enumerate(nets):
            train(net, sgd(net), [step - 1], worker=rank)
        for state, key, correction in corrections.pop(step, []):
            state[key] += correction
        if step % 2 == 0:
            for key in fragments[(step // 2 - 1) % 2]:
                mean = (states[0][key] + 3 * states[1][key]) / 4
                shared[key] = shared[key] - 0.5 * (shared[key] - mean)
                due = corrections.setdefault(step + overlap, [])
                due += [(state, key, shared[key] - state[key]) for state in states]
        for state, key, correction in corrections.pop(step, []):
            state[key] += correction

    options = {"fragments": 2, "overlap": overlap, "outer": stepwell.SGD(lr=0.5)}
    for net, reference in zip(train_two_sites(site, 9, **options), nets, strict=True):
        assert_follows(net, reference)


@pytest.mark.parametrize("options", [{}, {"fragments": 2, "overlap": 2}], ids=str)
def test_closing_sends_what_is_left_and_no_inner_rate(site, client, name, options):
    def run(net, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        train(net, optimizer, range(EVERY + 3), scheduler=scheduler)

    net, reference = mlp(), mlp()
    with site(net, torch.optim.NAdam(net.parameters(), 0.1), **options) as optimizer:
        run(net, optimizer)
    run(reference, torch.optim.NAdam(reference.parameters(), 0.1))

    reader = client.read(name)
    assert reader.finished
    assert all((p.detach().numpy() == reader.params[k]).all() for k, p in net.named_parameters())
    assert_follows(net, reference)


@pytest.mark.parametrize("fragments", [1, 2])
def test_a_late_site_resynchronises_and_carries_on(site, client, name, fragments):
    options = {"mode": stepwell.Elastic(1, grace=0), "fragments": fragments}
    slow_net, fast_net = mlp(), mlp()
    slow, fast = site(slow_net, worker="slow", **options), site(fast_net, worker="fast", **options)
    train(fast_net, fast, range(EVERY))
    fast.close()

    train(slow_net, slow, range(EVERY // fragments), worker=1)
    assert (slow.last_reply.applied, slow.global_step) == (False, fast.global_step)
    assert_same_bits(slow_net, fast_net)

    train(slow_net, slow, range(EVERY), worker=1)
    assert slow.last_reply.contributors == ["slow"]
    train(fast_net, sgd(fast_net), range(EVERY), worker=1)
    assert_follows(slow_net, fast_net)


@pytest.mark.parametrize("fragments", [1, 2])
def test_the_status_counts_the_pushes_of_a_site_that_is_always_late(site, client, name, fragments):
    options = {"mode": stepwell.Elastic(1, grace=0), "fragments": fragments}
    nets = {"fast": mlp(), "slow": mlp()}
    sites = {worker: site(net, worker=worker, **options) for worker, net in nets.items()}
    for _ in range(3):
        for worker, net in nets.items():
            train(net, sites[worker], range(EVERY // fragments))
    workers = client.status(name).models[name].workers
    assert {each.name: each.turned_away for each in workers} == {"fast": 0, "slow": 3}


def test_a_site_that_leaves_out_the_groups_and_the_clipping_keeps_them(site):
    net = nn.Linear(1, 1)
    kept = {"groups": [{"params": ["bias"], "lr": 0.5}], "clip": stepwell.ClipValue(2)}
    for options, moved in [(kept, 1), ({}, 1), ({"clip": None}, 5), ({"groups": None}, 10)]:
        with site(net, torch.optim.SGD(net.parameters(), lr=1), every=1, **options) as optimizer:
            before = net.bias.item()
            net.bias.grad = torch.tensor([10.0])
            optimizer.step()
            assert before - net.bias.item() == pytest.approx(moved)


def test_in_async_every_fragment_gets_its_turn(site, client, name):
    nets = [mlp(), mlp()]
    sites = [
        site(net, worker=i, mode=stepwell.Async(), every=2, fragments=2)
        for i, net in enumerate(nets)
    ]
    for step in range(2):
        train(nets[1], sites[1], [step])
        sites[0].step(weight=0)  # Sits out, and so moves the global step on.
    params = client.read(name).params
    assert all((params[key] != p.detach().numpy()).any() for key, p in mlp().named_parameters())


def test_a_restarted_site_resumes_its_tracked_objects_from_its_last_push(site):
    def run(steps):
        net = mlp()
        inner = torch.optim.Adam(net.parameters(), 0.1)
        optimizer = site(net, inner)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.track(inner=inner, scheduler=scheduler)
        train(net, optimizer, range(scheduler.last_epoch, steps), scheduler=scheduler)
        return net, optimizer

    run(EVERY + 2)  # And is lost, with two local steps.
    run(2 * EVERY + 1)[1].close()
    net, _ = run(3 * EVERY)

    reference = mlp()
    plain = torch.optim.Adam(reference.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.9)
    train(reference, plain, range(3 * EVERY), scheduler=scheduler)
    assert_follows(net, reference)


def test_a_push_that_timed_out_counts_once(site, client, name):
    mode = stepwell.Elastic(2, grace=0)
    net, reference = mlp(), mlp()
    optimizer = site(net, worker="a", mode=mode)
    with timing_out(optimizer._seat, once=lambda: has_pushed(client, name)):
        train(net, optimizer, range(EVERY))
    client.open(name, mode=mode, worker="b").close()

    optimizer.close()

    train(reference, sgd(reference), range(EVERY))
    assert optimizer.global_step == 1
    assert_follows(net, reference)


def test_pull_recovers_a_site_that_has_diverged(site):
    net = mlp()
    optimizer = site(net)
    net[0].weight.data.fill_(torch.nan)
    with pytest.raises(stepwell.NonFinite):
        train(net, optimizer, range(EVERY))
    with pytest.raises(stepwell.NonFinite):  # What was refused is not dropped in silence.
        optimizer.close()
    optimizer.pull()
    assert_same_bits(net, mlp())
    train(net, optimizer, range(EVERY))
    assert optimizer.global_step == 1


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ({"inner": stepwell.SGD()}, "inner must be a torch.optim.Optimizer"),
        ({"outer": sgd(mlp())}, "use stepwell.SGD"),
        ({"every": 0}, "every must be a whole number"),
        ({"fragments": 3}, "multiple of fragments"),
        ({"every": 5, "fragments": 5}, "only 4 tensors"),
        ({"fragments": 2, "overlap": 3}, "after 2 local steps"),
        ({"overlap": True}, "number of local steps"),
        ({"mode": stepwell.Async()}, "needs worker="),
    ],
)
def test_a_mistake_is_explained(site, mistake, remedy):
    with pytest.raises(stepwell.InvalidArgument, match=re.escape(remedy)):
        site(mlp(), **mistake)


def test_parameters_cannot_join_later(site):
    net = mlp()
    net[0].requires_grad_(False)
    optimizer = site(net)
    with pytest.raises(stepwell.InvalidArgument, match="before wrapping"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    net[0].requires_grad_(True)
    with pytest.raises(stepwell.InvalidArgument, match="before wrapping"):
        train(net, optimizer, range(EVERY))
