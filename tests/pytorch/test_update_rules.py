"""The server's rules beyond the five common ones follow PyTorch's, or formulas in float64."""

import dataclasses
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim

import stepwell
from tests.pytorch import formulas
from tests.pytorch.test_optimizers import MORE_OPTIONS, zero_or

STEPS = 9
SHAPES = [(), (7,), (5, 3), (1, 6), (2, 3, 4), (2, 1, 3, 5), (0,), (3, 0), (17, 4001), (66_000,)]
MATRICES = [(5, 3), (1, 6), (6, 1), (9, 9), (3, 0), (17, 4001), (4001, 17)]

_BETA = zero_or(0.1, 0.99)
_BURN = {
    "lr": st.floats(1e-3, 5e-2),
    "eps": st.floats(1e-8, 1e-2),
    "weight_decay": zero_or(1e-3, 0.3),
    "maximize": st.booleans(),
}
FORMULA_OPTIONS = {
    "Adan": st.fixed_dictionaries(
        _BURN | {"betas": st.tuples(_BETA, _BETA, st.floats(0.5, 0.999)), "no_prox": st.booleans()}
    ),
    "LAMB": st.fixed_dictionaries(
        _BURN | {"betas": st.tuples(_BETA, st.floats(0.5, 0.999)), "use_trust_ratio": st.booleans()}
    ),
    "Muon": st.builds(
        dict.__or__,
        MORE_OPTIONS["Muon"],
        st.fixed_dictionaries(
            {"sgd_momentum": st.booleans(), "dampening": zero_or(0.1, 0.9)},
            optional={"adjust_lr_fn": st.just("spectral_unclamped")},
        ),
    ),
}


def run_both(client, name, kind, make_reference, first, later, shapes, dtype):
    """Steps both under the options `first` and then `later`. Some gradients are missing.

    Returns the initial values, and then each one's values and state, by name.
    """
    random = torch.Generator().manual_seed(0)
    start = {str(shape): torch.randn(shape, generator=random) for shape in shapes}
    # PyTorch's Adafactor and Muon divide by a size, and so cannot step an empty parameter.
    params = {key: values.to(dtype, copy=True) for key, values in start.items() if values.numel()}
    reference = make_reference(list(params.values()), **first)
    with client.open(name, start, optimizer=getattr(stepwell, kind)(**first)) as model:
        for step in range(STEPS):
            grads = {
                key: torch.randn(values.shape, generator=random)
                for at, (key, values) in enumerate(start.items())
                if (at + step) % 4
            }
            options = first if step < 4 else later
            options = options | {"lr": options["lr"] * 0.9**step}
            model.step(grads, groups=[{"params": list(start), **options}])
            reference.param_groups[0].update(options)
            for key, param in params.items():
                param.grad = grads[key].to(dtype) if key in grads else None
            reference.step()
        state = model.optimizer_state()
        ours = {key: {"values": model.params[key], **state[key]} for key in params}
    client.delete(name)
    theirs = {key: {"values": param, **reference.state[param]} for key, param in params.items()}
    return start, as_doubles(ours), as_doubles(theirs)


def as_doubles(tensors):
    def convert(value):
        return value.double() if torch.is_tensor(value) else torch.tensor(value).double()

    return {key: {slot: convert(v) for slot, v in slots.items()} for key, slots in tensors.items()}


@pytest.mark.parametrize("kind", MORE_OPTIONS)
def test_the_arguments_and_their_defaults_are_pytorchs(kind):
    ours = inspect.signature(getattr(stepwell, kind)).parameters
    theirs = inspect.signature(getattr(optim, kind)).parameters
    how = ("params", "foreach", "capturable", "differentiable")
    wanted = {name: each.default for name, each in theirs.items() if name not in how}
    assert list(dataclasses.asdict(getattr(stepwell, kind)()).items())[: len(wanted)] == list(
        wanted.items()
    )
    assert all(ours[name].kind is ours[name].KEYWORD_ONLY for name in ours.keys() - wanted)


@pytest.mark.parametrize("kind", [kind for kind in MORE_OPTIONS if kind != "Muon"])
@settings(max_examples=10)
@given(data=st.data())
def test_follows_pytorch(client, new_name, kind, data):
    first, later = data.draw(MORE_OPTIONS[kind]), data.draw(MORE_OPTIONS[kind])
    make = getattr(optim, kind)
    _, ours, theirs = run_both(client, new_name(), kind, make, first, later, SHAPES, torch.float32)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def test_adafactor_with_almost_no_memory_follows_pytorch_in_float64(client, name):
    options = {"lr": 0.5, "beta2_decay": -1e-5, "eps": (1e-7, 0.0)}
    _, ours, theirs = run_both(
        client, name, "Adafactor", optim.Adafactor, options, options, SHAPES, torch.float64
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", FORMULA_OPTIONS)
@settings(max_examples=10)
@given(data=st.data())
def test_follows_the_formula(client, new_name, kind, data):
    first, later = data.draw(FORMULA_OPTIONS[kind]), data.draw(FORMULA_OPTIONS[kind])
    make, shapes = getattr(formulas, kind), MATRICES if kind == "Muon" else SHAPES
    _, ours, theirs = run_both(client, new_name(), kind, make, first, later, shapes, torch.float64)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@settings(max_examples=8)
@given(first=MORE_OPTIONS["Muon"], later=MORE_OPTIONS["Muon"])
def test_muon_follows_pytorch_to_the_error_of_bfloat16(client, new_name, first, later):
    start, ours, theirs = run_both(
        client, new_name(), "Muon", optim.Muon, first, later, MATRICES, torch.float32
    )
    for key, slots in theirs.items():
        torch.testing.assert_close(
            ours[key]["momentum_buffer"], slots["momentum_buffer"], rtol=1e-5, atol=1e-6
        )
        moved = (slots["values"] - start[key]).norm()
        assert (ours[key]["values"] - slots["values"]).norm() < 0.08 * moved
