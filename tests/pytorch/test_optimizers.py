"""Every optimizer and option steps as torch.optim does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import stepwell
from stepwell.torch import RemoteOptimizer
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    assert_script_agrees,
    mlp,
    seeded,
    train,
)


def zero_or(low, high):
    return st.just(0.0) | st.floats(low, high)


COMMON = {
    "lr": st.floats(1e-3, 5e-2),
    "weight_decay": zero_or(1e-3, 0.3),
    "maximize": st.booleans(),
}
EPS = st.floats(1e-10, 1e-2)
ADAM = {
    "betas": st.tuples(zero_or(0.1, 0.99), zero_or(0.1, 0.9999)),
    "eps": EPS,
    "amsgrad": st.booleans(),
}
OPTIONS = {
    optim.SGD: st.fixed_dictionaries(
        COMMON | {"momentum": zero_or(0.1, 0.99), "dampening": zero_or(0.1, 1)}
    )
    | st.fixed_dictionaries(COMMON | {"momentum": st.floats(0.1, 0.99), "nesterov": st.just(True)}),
    optim.Adam: st.fixed_dictionaries(COMMON | ADAM),
    optim.AdamW: st.fixed_dictionaries(COMMON | ADAM),
    optim.Adagrad: st.fixed_dictionaries(COMMON | {"lr_decay": zero_or(0.01, 1), "eps": EPS}),
    optim.RMSprop: st.fixed_dictionaries(
        COMMON
        | {
            "alpha": st.floats(0.8, 0.999),
            "eps": EPS,
            "momentum": zero_or(0.1, 0.9),
            "centered": st.booleans(),
        }
    ),
}
BETAS = {"betas": st.tuples(zero_or(0.1, 0.99), st.floats(0.5, 0.9999)), "eps": EPS}
DECOUPLED = {"decoupled_weight_decay": st.booleans()}
# By name, which is the same in torch.optim and in Stepwell.
MORE_OPTIONS = {
    kind: st.fixed_dictionaries(options)
    for kind, options in {
        "Adadelta": COMMON | {"lr": st.floats(0.1, 2), "rho": zero_or(0.1, 1), "eps": EPS},
        "Adafactor": COMMON
        | {
            "lr": st.floats(1e-3, 0.6),
            # Nearer to 0, PyTorch's float32 loses the old variance's weight, and ours does not.
            "beta2_decay": zero_or(-1, -0.05),
            "eps": st.tuples(st.none() | st.floats(1e-10, 2), zero_or(1e-3, 2)),
            "d": st.floats(1, 2),
        },
        "Adamax": COMMON | BETAS,
        "ASGD": COMMON
        | {"lambd": zero_or(1e-4, 1), "alpha": zero_or(0.1, 1), "t0": st.floats(0, 8)},
        "Muon": {
            "lr": COMMON["lr"],
            "weight_decay": COMMON["weight_decay"],
            "momentum": zero_or(0.1, 0.99),
            "nesterov": st.booleans(),
            "ns_coefficients": st.sampled_from([(3.4445, -4.775, 2.0315), (2, -1.5, 0.5)]),
            "eps": EPS | st.just(10.0),
            "ns_steps": st.sampled_from([5, 0, 1, 3]),
            "adjust_lr_fn": st.sampled_from([None, "original", "match_rms_adamw"]),
        },
        "NAdam": COMMON | BETAS | DECOUPLED | {"momentum_decay": zero_or(1e-3, 1)},
        "RAdam": COMMON | BETAS | DECOUPLED,
        "Rprop": {
            "lr": COMMON["lr"],
            "maximize": st.booleans(),
            "etas": st.tuples(st.floats(0.1, 0.9), st.floats(1.1, 2)),
            "step_sizes": st.tuples(zero_or(1e-6, 1e-2), st.floats(2e-2, 50)),
        },
    }.items()
}
# Options that PyTorch reads from the constructor alone, or that must be the same in every group.
SHARED = {
    optim.Adam: {"decoupled_weight_decay": st.booleans()},
    optim.Adagrad: {"initial_accumulator_value": zero_or(0.01, 1)},
}


def step_on_noise(net, optimizer, steps):
    """Gradients that do not depend on the weights, so that rounding is not amplified."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in net.parameters():
            used = torch.rand((), generator=generator) < 0.8
            param.grad = torch.randn(param.shape, generator=generator) if used else None
        optimizer.step()


@pytest.mark.parametrize("kind", OPTIONS)
@given(data=st.data(), moved_at=st.integers(0, 3))
def test_follows_pytorch_onto_the_server_and_back(server, new_name, kind, data, moved_at):
    first, second = data.draw(OPTIONS[kind]), data.draw(OPTIONS[kind])
    shared = data.draw(st.fixed_dictionaries(SHARED.get(kind, {})))
    move_there_and_back(server, new_name(), kind, first, second, shared, moved_at)


# PyTorch's Muon rounds to bfloat16, so test_several_optimizers.py moves its state.
@pytest.mark.parametrize("kind", [kind for kind in MORE_OPTIONS if kind != "Muon"])
@settings(max_examples=8)
@given(data=st.data(), moved_at=st.sampled_from([3, 0, 1]))
def test_the_other_optimizers_do_too(server, new_name, kind, data, moved_at):
    first, second = data.draw(MORE_OPTIONS[kind]), data.draw(MORE_OPTIONS[kind])
    move_there_and_back(server, new_name(), getattr(optim, kind), first, second, {}, moved_at)


def move_there_and_back(server, name, kind, first, second, shared, moved_at):
    def make(net):
        groups = [
            {"params": net[0].parameters(), **first},
            {"params": net[2].parameters(), **second},
        ]
        return kind(groups, **shared)

    net, reference = mlp(), mlp()
    local, plain = make(net), make(reference)
    step_on_noise(net, local, range(moved_at))
    with RemoteOptimizer(net, local, name, address=server.address) as remote:
        step_on_noise(net, remote, range(moved_at, 6))
        state = remote.state_dict()
    step_on_noise(reference, plain, range(6))
    assert_follows(net, reference)
    torch.testing.assert_close(state["state"], plain.state_dict()["state"])

    back = make(net)
    back.load_state_dict(state)
    step_on_noise(net, back, range(6, 8))
    step_on_noise(reference, plain, range(6, 8))
    assert_follows(net, reference)


@pytest.mark.parametrize(
    "options",
    [{"fused": True}, {"foreach": True}, {"lr": torch.tensor(0.01)}],
    ids=["fused", "foreach", "tensor-lr"],
)
def test_how_pytorch_would_compute_the_step_makes_no_difference(wrap, options):
    def script(wrap):
        net = mlp()
        train(net, wrap(net, optim.AdamW(net.parameters(), **options)), range(5))
        return net

    assert_script_agrees(wrap, script)


class Lookahead(optim.Adam):
    pass


@pytest.mark.parametrize("kind", [optim.LBFGS, Lookahead])
def test_other_optimizers_raise_and_point_to_diloco(wrap, kind):
    net = mlp()
    message = f"{kind.__name__}.*SGD, Adam, AdamW, Adagrad, RMSprop.*Rprop.*DiLoCo"
    with pytest.raises(stepwell.InvalidArgument, match=message):
        wrap(net, kind(net.parameters()))


def test_adagrad_starts_every_group_from_the_constructors_accumulator(wrap):
    def script(wrap):
        net = mlp()
        groups = [{"params": net.parameters(), "initial_accumulator_value": 5.0}]
        optimizer = wrap(net, optim.Adagrad(groups, lr=0.1, initial_accumulator_value=0.5))
        train(net, optimizer, range(2))
        return net

    assert_script_agrees(wrap, script)


def test_a_differentiable_optimizer_raises(wrap):
    net = mlp()
    with pytest.raises(stepwell.InvalidArgument, match="autograd"):
        wrap(net, optim.SGD(net.parameters(), differentiable=True))


def test_a_parameter_outside_the_module_raises(wrap):
    net = mlp()
    with pytest.raises(stepwell.InvalidArgument, match=r"\(3,\) that is not in the module"):
        wrap(net, optim.SGD([*net.parameters(), nn.Parameter(torch.zeros(3))]))


@pytest.mark.parametrize("kind", MORE_OPTIONS)
def test_the_state_before_any_step_loads_as_a_fresh_start(wrap, kind):
    def make(net):
        params = [p for p in net.parameters() if kind != "Muon" or p.dim() == 2]
        return getattr(optim, kind)(params)

    net, reference = mlp(), mlp()
    remote, loaded = wrap(other := mlp(), make(other)), make(net)
    loaded.load_state_dict(remote.state_dict())
    step_on_noise(net, loaded, range(3))
    step_on_noise(reference, plain := make(reference), range(3))
    assert_same_bits(net, reference)
    assert set(remote.state[other[0].weight]) == set(plain.state[reference[0].weight])


@pytest.mark.parametrize("kind", MORE_OPTIONS)
def test_a_complex_parameter_is_stepped_or_refused_as_in_pytorch(wrap, kind):
    def script(wrap):
        net = seeded(lambda: nn.Linear(3, 2, bias=False, dtype=torch.complex64))
        optimizer = wrap(net, getattr(optim, kind)(net.parameters()))
        for step in range(3):
            net.weight.grad = torch.full_like(net.weight, 1 - step + 2j)
            optimizer.step()
        return net

    if kind in ("Adafactor", "Muon"):
        with pytest.raises(stepwell.InvalidArgument, match="'weight', which is complex"):
            script(wrap)
    else:
        assert_script_agrees(wrap, script)


def test_adafactors_default_eps_is_that_of_the_parameters_type(wrap):
    def script(wrap):
        net = nn.ParameterList([torch.zeros(3, dtype=torch.bfloat16)])
        optimizer = wrap(net, optim.Adafactor(net.parameters(), lr=1, eps=(None, 1)))
        net[0].grad = torch.full_like(net[0], 2**-10)
        optimizer.step()
        return net

    assert script(wrap)[0].tolist() == script(lambda _, plain: plain)[0].tolist() == [-1 / 8] * 3


def test_adafactors_default_eps_cannot_be_two(wrap):
    net = mlp()
    net[0].bfloat16()
    with pytest.raises(stepwell.InvalidArgument, match="give the first of eps"):
        wrap(net, optim.Adafactor(net.parameters()))


def test_a_key_that_pytorch_ignores_is_ignored(wrap):
    def script(wrap):
        net = mlp()
        groups = [{"params": net.parameters(), "scale_parameter": False}]
        train(net, wrap(net, optim.Adafactor(groups)), range(2))
        return net

    assert_script_agrees(wrap, script)
