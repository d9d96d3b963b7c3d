"""Every optimizer and option steps as torch.optim does."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

import stepwell
from stepwell.torch import RemoteOptimizer
from tests.pytorch.training import assert_follows, assert_script_agrees, mlp, train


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

    def make(net):
        groups = [
            {"params": net[0].parameters(), **first},
            {"params": net[2].parameters(), **second},
        ]
        return kind(groups, **shared)

    net, reference = mlp(), mlp()
    local, plain = make(net), make(reference)
    step_on_noise(net, local, range(moved_at))
    with RemoteOptimizer(net, local, new_name(), address=server.address) as remote:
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


@pytest.mark.parametrize("kind", [optim.Adamax, optim.LBFGS, Lookahead])
def test_other_optimizers_raise_and_list_what_is_supported(wrap, kind):
    net = mlp()
    message = f"{kind.__name__}.*SGD, Adam, AdamW, Adagrad, RMSprop"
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
