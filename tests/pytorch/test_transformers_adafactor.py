"""RemoteOptimizer around Transformers' Adafactor."""

import pytest
import torch
from torch import nn

import stepwell
from tests.pytorch.test_optimizers import step_on_noise
from tests.pytorch.training import assert_follows, seeded

pytestmark = pytest.mark.slow

MANUAL = {"lr": 0.05, "relative_step": False}


@pytest.fixture
def adafactor():
    from transformers.optimization import Adafactor

    return Adafactor


def convolution():
    return seeded(lambda: nn.Sequential(nn.Conv1d(2, 3, 4), nn.Linear(5, 1)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        MANUAL,
        MANUAL | {"scale_parameter": False, "weight_decay": 0.1},  # As its Trainer has it.
        {"eps": (0.1, 0.5), "clip_threshold": 0.7, "decay_rate": -0.5},
    ],
)
def test_follows_it_onto_the_server_and_back(wrap, adafactor, options):
    net, reference = convolution(), convolution()
    local, plain = (adafactor(each.parameters(), **options) for each in (net, reference))
    step_on_noise(net, local, range(2))
    with wrap(net, local) as remote:
        step_on_noise(net, remote, range(2, 6))
        state = remote.state_dict()
    back = adafactor(net.parameters(), **options)
    back.load_state_dict(state)
    step_on_noise(net, back, range(6, 9))
    step_on_noise(reference, plain, range(9))
    assert_follows(net, reference)
    torch.testing.assert_close(back.state_dict()["state"], plain.state_dict()["state"])


def test_rows_and_columns_without_gradients_stay_still(wrap, adafactor):
    net = convolution()
    before = net[1].weight.clone()
    net[1].weight.grad = torch.tensor([[0.0, 0, 1, 0, 0]])
    net[0].weight.grad = torch.zeros_like(net[0].weight)
    wrap(net, adafactor(net.parameters())).step()
    assert (net[1].weight != before).tolist() == [[False, False, True, False, False]]
    assert torch.equal(net[0].weight, convolution()[0].weight)


@pytest.mark.parametrize(
    "options",
    [{"beta1": 0.9}, {"warmup_init": True}, {"weight_decay": 0.1}, {"weight_decay": 0.1, **MANUAL}],
)
def test_an_option_that_the_server_lacks_is_refused(wrap, adafactor, options):
    net = convolution()
    with pytest.raises(stepwell.InvalidArgument, match=f"no {next(iter(options))}.*DiLoCo"):
        wrap(net, adafactor(net.parameters(), **options))
