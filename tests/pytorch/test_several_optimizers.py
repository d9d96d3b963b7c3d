"""Several optimizers in one RemoteOptimizer, which step together."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import stepwell
import stepwell.torch
from stepwell.torch import RemoteOptimizer
from tests.pytorch.resuming import Killed
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    loss_of,
    mlp,
    run_workers,
    seeded,
    step_on_mean,
    train,
)


class InTurn:
    """Plain optimizers, as a script without Stepwell steps them."""

    def __init__(self, optimizers, max_norm=None):
        self.optimizers, self._max_norm = optimizers, max_norm

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self):
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if self._max_norm:
            nn.utils.clip_grad_norm_([p for g in groups for p in g["params"]], self._max_norm)
        for optimizer in self.optimizers:
            optimizer.step()


def pair(net, for_matrices=optim.Adafactor, for_the_rest=optim.NAdam):
    """By default they have factors and scalars, and compute in float32 as the server does."""
    rest = [p for p in net.parameters() if p.dim() != 2]
    return [
        for_matrices([p for p in net.parameters() if p.dim() == 2], lr=0.05),
        for_the_rest([{"params": rest[:1]}, {"params": rest[1:], "lr": 0.01}], lr=0.02),
    ]


def muon_and_adamw(net):
    return pair(net, optim.Muon, optim.AdamW)


def test_muon_with_adamw_follows_pytorch_in_one_step_for_both(wrap, client, name):
    net, reference, start = mlp(), mlp(), mlp()
    train(net, wrap(net, muon_and_adamw(net)), range(5))
    train(reference, InTurn(muon_and_adamw(reference)), range(5))
    assert client.read(name).global_step == 5
    for ours, theirs, first in zip(*(m.parameters() for m in (net, reference, start)), strict=True):
        assert (ours - theirs).norm() < 0.05 * (theirs - first).norm()  # PyTorch uses bfloat16.


@pytest.mark.filterwarnings("error")
def test_two_workers_follow_pytorch_with_schedulers_and_one_clip(wrap):
    def script(net, wrap, step):
        first, second = pair(net)
        schedulers = [lr_scheduler.ExponentialLR(first, 0.7)]
        optimizer = wrap([first, second])
        schedulers.append(lr_scheduler.OneCycleLR(second, 0.05, total_steps=6))
        for number in range(5):
            step(optimizer, number)
            for scheduler in schedulers:
                scheduler.step()
        return net

    def work(rank, seat):
        return script(
            net := mlp(),
            lambda both: wrap(net, both, clip=stepwell.ClipNorm(0.1), **seat),
            lambda optimizer, number: train(net, optimizer, [number], worker=rank),
        )

    def step_on_both(optimizer, number):
        step_on_mean(reference, optimizer, [loss_of(reference, number, rank) for rank in range(2)])

    script(reference := mlp(), functools.partial(InTurn, max_norm=0.1), step_on_both)
    for net in run_workers(2, work):
        assert_follows(net, reference)


def test_the_wrapper_has_the_groups_of_all(wrap):
    net = mlp()
    muon, adamw = muon_and_adamw(net)
    optimizer = wrap(net, (muon, adamw))
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(net, optimizer, [0], scheduler=scheduler)
    assert [g["lr"] for g in muon.param_groups + adamw.param_groups] == [0.025, 0.01, 0.005]
    assert list(optimizer.state[net[0].weight]) == ["momentum_buffer"]
    assert "exp_avg" in optimizer.state[net[0].bias]
    optimizer.zero_grad()
    assert all(param.grad is None for param in net.parameters())
    # It could cycle Muon's momentum or AdamW's first beta, and not both.
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)


def test_a_schedule_on_the_server_scales_the_rates_of_all(wrap):
    net, reference = mlp(), mlp()
    train(net, wrap(net, pair(net), schedule=stepwell.ExponentialLR(0.5)), range(4))
    plain = InTurn(pair(reference))
    schedulers = InTurn([lr_scheduler.ExponentialLR(each, 0.5) for each in plain.optimizers])
    schedulers.step = lambda: [each.step() for each in schedulers.optimizers]
    train(reference, plain, range(4), scheduler=schedulers)
    assert_follows(net, reference)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("stop", [1, 4, 6])
def test_a_killed_run_resumes_to_the_same_bits(server, new_name, stop, tracked):
    def run(name, stop=None):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))
        muon, adamw = muon_and_adamw(net)
        optimizer = RemoteOptimizer(net, [muon, adamw], name, address=server.address)
        schedulers = {"a": lr_scheduler.StepLR(muon, 2, 0.5), "b": lr_scheduler.StepLR(adamw, 3)}
        if tracked:
            optimizer.track(**schedulers)
        while optimizer.global_step < 6:
            optimizer.zero_grad()
            net(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
            if optimizer.last_reply.global_step == stop:
                raise Killed
            for scheduler in schedulers.values():
                scheduler.step()
        optimizer.close()
        return net, [group["lr"] for group in optimizer.param_groups]

    reference, rates = run(new_name())
    with pytest.raises(Killed):
        run(name := new_name(), stop)
    net, resumed_rates = run(name)
    assert_same_bits(net, reference)
    assert resumed_rates == rates


@pytest.mark.parametrize("make", [pair, muon_and_adamw])
@pytest.mark.parametrize("way", ["wrapping", "loading"])
def test_the_plain_optimizers_state_goes_onto_the_server_and_back(wrap, make, way):
    net = mlp()
    train(net, plain := InTurn(make(net)), range(3))
    saved = copy.deepcopy([each.state_dict() for each in plain.optimizers])
    optimizer = wrap(net, plain.optimizers if way == "wrapping" else make(net))
    if way == "loading":
        optimizer.load_state_dict(saved)
    for fetched, original, fresh in zip(optimizer.state_dicts(), saved, make(net), strict=True):
        torch.testing.assert_close(fetched["state"], original["state"], rtol=0, atol=0)
        fresh.load_state_dict(fetched)
        assert fresh.state_dict()["param_groups"] == original["param_groups"]


def test_a_state_dict_starts_another_model_and_is_refused_at_a_later_step(wrap, server, new_name):
    net = mlp()
    train(net, optimizer := wrap(net, pair(net)), range(3))
    whole, parts, other = optimizer.state_dict(), optimizer.state_dicts(), copy.deepcopy(net)
    second = RemoteOptimizer(other, pair(other), new_name(), address=server.address)
    second.load_state_dict(whole)
    optimizer.load_state_dict(parts)
    train(net, optimizer, range(3, 5))
    train(other, second, range(3, 5))
    assert_same_bits(other, net)
    with pytest.raises(stepwell.InvalidArgument, match="is at step 5"):
        optimizer.load_state_dict(parts)
    with pytest.raises(stepwell.InvalidArgument, match=r"\[1, 2\] groups"):
        optimizer.load_state_dict(parts[::-1])


def test_a_slot_that_a_later_optimizer_has_stopped_using_is_kept(wrap):
    net = mlp()
    both = pair(net, optim.Adam, functools.partial(optim.SGD, momentum=0.9))
    train(net, InTurn(both), range(2))
    for group in both[1].param_groups:
        group["momentum"] = 0
    state = both[1].state_dict()["state"]
    torch.testing.assert_close(wrap(net, both).state_dicts()[1]["state"], state)


def add_remotely(wrapper, optimizer, group):
    wrapper.add_param_group(group | {"optimizer": optimizer})


def add_locally(_, optimizer, group):
    optimizer.add_param_group(group)


def test_a_group_is_added_to_the_optimizer_that_it_names(wrap):
    def script(wrap, add):
        net = mlp()
        first, second = optim.NAdam([net[0].bias]), optim.Adafactor([net[0].weight])
        optimizer = wrap(net, [first, second])
        train(net, optimizer, range(2))
        net.zero_grad()
        add(optimizer, first, {"params": net[2].parameters(), "lr": 0.1})
        train(net, optimizer, range(2, 4))
        return net, optimizer

    net, remote = script(wrap, add_remotely)
    reference, plain = script(lambda _, both: InTurn(both), add_locally)
    assert_follows(net, reference)
    for fetched, each in zip(remote.state_dicts(), plain.optimizers, strict=True):
        torch.testing.assert_close(fetched["state"], each.state_dict()["state"])


def test_sparse_adam_steps_a_table_beside_adam(wrap, client, name):
    def script(wrap):
        net = seeded(lambda: nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 1)))
        both = [optim.AdamW(net[1].parameters()), optim.SparseAdam(net[0].parameters(), lr=0.1)]
        train(
            net, wrap(net, both), range(4), loss=lambda net, n, _: net(torch.tensor([n, 7])).sum()
        )
        return net

    assert_follows(script(wrap), script(lambda _, both: InTurn(both)))
    assert list(client.status(name).models[name].tables) == ["0.weight"]


def test_a_table_that_is_added_on_resuming_takes_its_own_optimizers_kind(wrap):
    net = nn.ModuleList([nn.Linear(3, 3, bias=False), nn.LayerNorm(3)])

    def both():
        return [optim.Muon(net[0].parameters()), optim.Adagrad(net[1:].parameters())]

    wrap(net, both()).close()
    table = net.append(stepwell.torch.Embedding(3))[2]
    with wrap(net, both()) as optimizer:
        before = table(torch.tensor([4]))
        before.sum().backward()
        optimizer.step()
        torch.testing.assert_close(table(torch.tensor([4])), before - 0.01)


def test_in_a_cluster_a_shared_and_an_added_matrix_are_kept_whole(wrap, three_shards):
    def script(wrap, add):
        net = seeded(lambda: nn.ParameterList([torch.randn(40, 4000) for _ in range(3)]))
        net[1].data = net[0].data
        first, second = optim.NAdam([net[0]]), optim.Adafactor([net[1]])
        optimizer = wrap(net, [first, second])
        add(optimizer, second, {"params": [net[2]]})
        for step in range(3):
            for at, param in enumerate(net):
                param.grad = seeded(lambda: torch.randn(40, 4000), 3 * step + at)
            optimizer.step()
        return net

    assert_follows(
        script(functools.partial(wrap, address=three_shards.address), add_remotely),
        script(lambda _, both: InTurn(both), add_locally),
    )


def test_a_step_hook_sees_the_optimizer_that_it_was_registered_on(wrap):
    net, seen = mlp(), []
    both = pair(net)
    both[1].register_step_post_hook(lambda optimizer, *_: seen.append(optimizer))
    train(net, wrap(net, both), [0])
    assert seen == [both[1]]


def test_what_cannot_be_wrapped_together_is_refused(wrap):
    net = mlp()
    hooked = pair(net)
    hooked[0].register_state_dict_post_hook(lambda *_: None)
    for optimizers, message in [
        ([], "is empty"),
        ([pair(net)[0], optim.SGD(net.parameters())], r"\(8, 4\) is in two of the optimizers"),
        ([pair(net)[0], optim.LBFGS([net[0].bias])], "LBFGS.*DiLoCo"),
        (hooked, "hook on its state_dict"),
    ]:
        with pytest.raises(stepwell.InvalidArgument, match=message):
            wrap(net, optimizers)


def test_a_group_that_is_refused_leaves_no_trace(wrap):
    net = mlp()
    muon, adamw = muon_and_adamw(net)
    optimizer = wrap(net, [muon, adamw])
    for group, message in [
        ({"params": [net[0].bias]}, "say which"),
        ({"params": [net[0].weight], "optimizer": adamw}, "in two of the optimizers"),
        ({"params": [nn.Parameter(torch.ones(1))], "optimizer": adamw}, "not in the module"),
    ]:
        with pytest.raises(stepwell.InvalidArgument, match=message):
            optimizer.add_param_group(group)
    assert (len(optimizer.param_groups), len(adamw.param_groups)) == (3, 2)
    train(net, optimizer, [0])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda adamw: adamw.step(), "has been wrapped"),
        (lambda adamw: adamw.load_state_dict(adamw.state_dict()), "changed after it was wrapped"),
        (lambda adamw: adamw.add_param_group({"params": []}), "changed after it was wrapped"),
    ],
)
def test_going_round_the_wrapper_raises(wrap, misuse, message):
    net = mlp()
    optimizer = wrap(net, both := muon_and_adamw(net))
    with pytest.raises(stepwell.InvalidArgument, match=message):
        misuse(both[1])
        train(net, optimizer, [0])
