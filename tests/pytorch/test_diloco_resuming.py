"""A DiLoCo site that is killed and started again ends on the bits of one that was not."""

import collections
import copy
import functools
import itertools

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import DiLoCo
from tests.pytorch.resuming import Killed
from tests.pytorch.training import assert_same_bits, mlp, run_workers, seeded, train

EVERY = 4
OUTER = stepwell.SGD(lr=0.7, momentum=0.9, nesterov=True)


class Odd(optim.Optimizer):
    """Keeps state that PyTorch's `load_state_dict` would spoil, and a count in its groups."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "shape": lambda grad: grad.tanh()})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state["codes"], state["rule"] = (
                        torch.zeros_like(param, dtype=torch.uint8),
                        "sub_",
                    )
                    state["sums"] = [torch.zeros((), dtype=torch.float64)]
                state["codes"] += 100 * (param.grad > 0).byte()  # It wraps around.
                state["sums"][0] += param.grad.abs().sum()
                scale = (1 + state["codes"] / 255) / (group["count"] + state["sums"][0]).sqrt()
                getattr(param, state["rule"])(group["lr"] * scale * group["shape"](param.grad))


INNERS = {
    "AdamW": functools.partial(optim.AdamW, lr=0.01),
    "NAdam": functools.partial(optim.NAdam, lr=0.01),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.05),
    "Muon": lambda params: optim.Muon([p for p in params if p.dim() == 2], lr=0.02),
    "LBFGS": functools.partial(optim.LBFGS, lr=0.1, max_iter=2, history_size=3),
    "Odd": Odd,
}


def make_net():
    """Spectral normalisation has buffers that each forward pass changes and depends on."""
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))
    return nn.Sequential(first, nn.Dropout(0.2), nn.Linear(8, 2))


def let_the_push_land(optimizer):
    """Waits for the site's background push, if there is one, without merging its result."""
    if optimizer._exchange:
        optimizer._exchange.finish()


def die(optimizer):
    let_the_push_land(optimizer)
    raise Killed


@pytest.fixture
def site(server, name):
    def site(net, inner, model=name, **options):
        usual = {"outer": OUTER, "every": EVERY, "address": server.address, "timeout": 60}
        return DiLoCo(net, inner, model, **usual | options)

    return site


@pytest.fixture
def script(site):
    """Trains for three rounds, unless it dies after a number of calls of `step()`."""

    def script(model, die_after=None, inner="AdamW", dtype=torch.float32, make=make_net, **options):
        net = seeded(make).to(dtype)
        data = torch.Generator().manual_seed(options.get("worker", 0))
        optimizer = site(net, INNERS[inner](net.parameters()), model, **options)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        optimizer.track(data=data)

        def closure():
            optimizer.zero_grad()
            loss = (net(inputs) - inputs[:, :2]).float().square().mean()
            loss.backward()
            return loss

        calls = itertools.count(1)
        with optimizer:
            while optimizer.global_step < 3 * options.get("fragments", 1):
                inputs = torch.randn(6, 4, generator=data).to(dtype)
                optimizer.step(closure, weight=1 + options.get("worker", 0))
                if next(calls) == die_after:
                    die(optimizer)
                scheduler.step()
                net[2].weight.data.clamp_(-0.3, 0.3)
        return net, optimizer.global_step

    return script


def assert_survives(script, new_name, kills, **options):
    """Each of `kills` has the calls after which the runs of one job die."""
    reference, steps = script(new_name(), **options)
    for deaths in kills:
        name = new_name()
        for calls in deaths:
            with pytest.raises(Killed):
                script(name, calls, **options)
        net, resumed_steps = script(name, **options)
        assert resumed_steps == steps
        assert_same_bits(net, reference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inner", INNERS)
def test_any_inner_optimizer_comes_back(script, new_name, inner, dtype):
    assert_survives(script, new_name, [(5, 2, 8)], inner=inner, dtype=dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"fragments": 2},
        {"overlap": 2},
        {"overlap": EVERY, "dtype": torch.float16},
        {"fragments": 2, "overlap": 1, "dtype": torch.bfloat16, "wire": "int8"},
        {"fragments": 4, "overlap": 1},
        {"fragments": 2, "mode": stepwell.Async(), "worker": 0},
    ],
    ids=str,
)
def test_progress_that_is_unsent_or_unmerged_comes_back(script, new_name, options):
    last = 3 * EVERY + options.get("overlap", 0)
    assert_survives(script, new_name, [(2,), (4, 5), (7,), (10,), (last,)], **options)


@pytest.mark.parametrize("overlap", [0, 1, EVERY])
def test_a_loop_may_count_its_rounds_from_the_global_step(site, new_name, overlap):
    def run(name, die_in=None):
        net = mlp()
        with site(net, optim.Adam(net.parameters(), 0.1), name, overlap=overlap) as optimizer:
            for number in range(optimizer.global_step, 4):
                train(net, optimizer, range(number * EVERY, (number + 1) * EVERY))
                if number == die_in:
                    die(optimizer)
        return net

    with pytest.raises(Killed):
        run(name := new_name(), die_in=2)
    assert_same_bits(run(name), run(new_name()))


def test_one_of_two_sites_is_killed(script, new_name):
    def job(deaths):
        name = new_name()

        def work(rank, seat):
            for calls in deaths[rank]:
                with pytest.raises(Killed):
                    script(name, calls, **options, **seat)
            return script(name, **options, **seat)[0]

        return run_workers(2, work)

    make = functools.partial(copy.deepcopy, mlp())  # No dropout, as threads share a generator.
    options = {"fragments": 2, "overlap": 1, "dtype": torch.bfloat16, "make": make}
    reference, _ = job([(), ()])
    for net in job([(), (3, 6)]):
        assert_same_bits(net, reference)


def test_a_job_that_had_ended_is_left_as_it_is(script, name):
    reference, steps = script(name, fragments=2, overlap=1)
    net, resumed_steps = script(name, fragments=2, overlap=1)
    assert resumed_steps == steps
    assert_same_bits(net, reference)


@pytest.mark.parametrize("inner", ["AdamW", "Odd"])
def test_a_site_that_closed_gets_its_state_and_keeps_its_new_rate(site, inner):
    net = mlp()
    first = INNERS[inner](net.parameters())
    with site(net, first) as optimizer:
        for _ in range(EVERY + 1):
            optimizer.step(lambda: net(torch.ones(4)).sum().backward())
    net = mlp()
    second = INNERS[inner](net.parameters())
    second.param_groups[0]["lr"] = 0.5
    site(net, second).close()

    def tensors(optimizer):
        states = optimizer.state_dict()["state"].values()
        return [{key: each for key, each in state.items() if key != "rule"} for state in states]

    torch.testing.assert_close(tensors(second), tensors(first), rtol=0, atol=0)
    group = second.param_groups[0]
    assert (group["lr"], group.get("count")) == (0.5, first.param_groups[0].get("count"))


def test_a_fused_optimizer_gets_state_in_the_order_of_its_parameters(site, new_name):
    def run(name, steps):
        net = seeded(lambda: nn.Conv2d(3, 4, 2)).to(memory_format=torch.channels_last)
        inputs = seeded(lambda: torch.randn(2, 3, 4, 4))
        with site(net, optim.Adam(net.parameters(), 0.1, fused=True), name) as optimizer:
            train(net, optimizer, range(steps), loss=lambda *_: net(inputs).square().mean())
        return net

    run(name := new_name(), EVERY)
    assert_same_bits(run(name, EVERY), run(new_name(), 2 * EVERY))


def test_a_site_that_was_left_behind_keeps_its_inner_state_and_drops_its_progress(site):
    options = {"mode": stepwell.Elastic(1, grace=0), "fragments": 2}
    net, other = mlp(), mlp()
    train(net, site(net, optim.Adam(net.parameters()), worker="a", **options), range(2))
    with site(other, optim.Adam(other.parameters()), worker="b", **options) as optimizer:
        train(other, optimizer, range(EVERY))

    net = mlp()
    optimizer = site(net, optim.Adam(net.parameters()), worker="a", **options)
    assert_same_bits(net, other)
    assert optimizer.state[net[0].weight]["step"] == 2


def test_another_kind_of_inner_optimizer_starts_afresh_with_a_warning(site):
    net = mlp()
    with site(net, optim.Adam(net.parameters())) as optimizer:
        train(net, optimizer, range(EVERY))
    with pytest.warns(UserWarning, match="starts afresh"):
        optimizer = site(net, optim.Adam(net.parameters(), amsgrad=True))
    assert not optimizer.state
    train(net, optimizer, range(EVERY))


def test_a_killed_site_drops_its_inner_state_only_if_told_to(site):
    net = mlp()
    train(net, site(net, optim.Adam(net.parameters())), range(EVERY))
    with pytest.raises(stepwell.InvalidArgument, match=r"another kind.*accept_lost_state=True"):
        site(net, optim.RMSprop(net.parameters()))
    assert site(net, optim.Adam(net.parameters())).state[net[0].weight]["step"] == EVERY
    with pytest.warns(UserWarning, match="starts afresh"):
        assert not site(net, optim.RMSprop(net.parameters()), accept_lost_state=True).state


def test_a_loop_of_two_wrappers_is_warned_that_it_resumes_inexactly(site, name):
    net = mlp()
    first = site(net, optim.Adam(net[0].parameters()))
    second = site(net, optim.Adam(net[2].parameters()), name + "-head")
    for _ in range(EVERY):
        first.step()
        second.step()
    with pytest.warns(UserWarning, match="give one DiLoCo"):
        site(net, optim.Adam(net[0].parameters()))


def test_state_that_cannot_be_committed_names_the_remedy(site):
    net = mlp()
    inner = optim.SGD(net.parameters())
    inner.state[net[0].weight]["recent"] = collections.deque()
    with pytest.raises(stepwell.InvalidArgument, match="exact_resume=False"):
        train(net, site(net, inner), range(EVERY))
    with site(net, inner, exact_resume=False) as optimizer:
        train(net, optimizer, range(EVERY))


@pytest.mark.parametrize(
    ("options", "tracked", "expected"),
    [
        ({"exact_resume": False}, False, 8),
        ({"exact_resume": False, "fragments": 4, "overlap": 1}, False, 8),
        ({}, False, 16),
        ({}, True, 16),
        ({"wire": "int8"}, False, 11),
        ({"overlap": 1}, False, 20),
        ({"fragments": 4}, False, 56),
        ({"fragments": 4, "overlap": 1}, False, 60),
    ],
    ids=str,
)
def test_the_bytes_for_each_parameter_are_as_documented(site, traffic, options, tracked, expected):
    net = seeded(lambda: nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))))
    inner = optim.Adam(net.parameters())
    optimizer = site(net, inner, **options, **traffic.options)
    if tracked:
        optimizer.track(inner=inner)
    for _ in range(3):
        traffic.take()
        train(net, optimizer, range(EVERY), loss=lambda *_: net(torch.ones(256)).sum())
        let_the_push_land(optimizer)
    assert traffic.take() / (4 * 256 * 256) == pytest.approx(expected, abs=0.5)
