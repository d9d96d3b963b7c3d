"""The server's model is the module's `state_dict()`: all of it resumes, and all of it exports."""

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import stepwell
from tests.pytorch.training import (
    assert_same_bits,
    assert_script_agrees,
    batch,
    mlp,
    run_workers,
    seeded,
    sgd,
    train,
)


def with_frozen_base(seed=0):
    net = mlp(seed)
    net[0].requires_grad_(False)
    return net


def test_frozen_parameters_are_the_first_workers_everywhere(wrap, exported):
    def work(rank, seat):
        net = with_frozen_base(seed=rank)
        with wrap(net, sgd(net), **seat) as optimizer:
            train(net, optimizer, range(2), worker=rank)
        return net

    first, second = run_workers(2, work)
    assert_same_bits(first, second)
    assert torch.equal(second[0].weight, mlp(seed=0)[0].weight)
    fresh = mlp(seed=5)
    fresh.load_state_dict(exported())
    assert_same_bits(fresh, first)


def test_frozen_parameters_that_are_only_checked_must_match(wrap):
    net = with_frozen_base()
    wrap(net, sgd(net), frozen="check")
    same = with_frozen_base()
    assert wrap(same, sgd(same), frozen="check").resumed
    other = with_frozen_base(seed=1)
    with pytest.raises(stepwell.InvalidArgument, match=r"'0\.(weight|bias)' differs"):
        wrap(other, sgd(other), frozen="check")


def test_a_frozen_base_is_sent_once_and_never_fetched_by_a_worker_that_has_it(
    wrap, client, name, traffic
):
    def make():
        net = with_frozen_base()
        net.base = nn.Parameter(torch.arange(1 << 18, dtype=torch.float32), requires_grad=False)
        return net

    net = make()
    wrap(net, sgd(net), **traffic.options)
    assert net.base.nbytes < traffic.take() < 1.1 * net.base.nbytes
    net = make()
    with wrap(net, sgd(net), **traffic.options) as optimizer:
        train(net, optimizer, range(3))
    assert traffic.take() < 0.1 * net.base.nbytes


ODD_BUFFERS = {
    "mask": lambda: torch.rand(3) > 0.5,
    "additive mask": lambda: torch.rand(9).round().log(),
    "nan": lambda: torch.rand(9).round() / 0,
    "float64": lambda: torch.rand(3, dtype=torch.float64),
    "float8": lambda: torch.rand(3).to(torch.float8_e4m3fn),
    "uint8": lambda: torch.randint(256, (3,), dtype=torch.uint8),
    "large integers": lambda: torch.randint(2**62, (3,)),
    "complex": lambda: torch.rand(3, dtype=torch.complex64),
    "sparse": lambda: torch.rand(3, 3).round().to_sparse(),
    "expanded": lambda: torch.rand(4).expand(2, -1),
    "growing": lambda: torch.rand(1 + 500 * (torch.initial_seed() == 2)),
}


def as_comparable(tensor):
    return tensor.dtype, tensor.shape, tensor.to_dense().contiguous().view(torch.uint8).tolist()


@pytest.mark.parametrize("kind", ODD_BUFFERS)
def test_a_buffer_of_any_kind_is_followed_and_resumes_exactly(wrap, kind):
    def begin(seed):
        net = mlp()
        net.register_buffer("odd", seeded(ODD_BUFFERS[kind], seed))
        return net, wrap(net, sgd(net))

    net, optimizer = begin(seed=0)
    assert as_comparable(begin(seed=1)[0].odd) == as_comparable(net.odd)
    net, optimizer = begin(seed=0)
    net.odd = seeded(ODD_BUFFERS[kind], 2)
    train(net, optimizer, [0])
    expected = as_comparable(seeded(ODD_BUFFERS[kind], 2))
    assert as_comparable(net.odd) == as_comparable(begin(seed=1)[0].odd) == expected


def test_an_export_has_the_names_types_and_values_of_the_state_dict(wrap, exported):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2))
    net[2].weight = net[0].weight
    net[3].bfloat16().bias.requires_grad_(False)
    for kind in ("mask", "float64", "float8", "uint8", "complex"):
        net.register_buffer(kind, ODD_BUFFERS[kind]())
    net.register_buffer("cache", torch.ones(2), persistent=False)
    with wrap(net, sgd(net)) as optimizer:
        train(net, optimizer, [0], loss=lambda net, step, _: net[:3](batch(step)[0]).sum())
    assert {name: as_comparable(each.reshape(-1)) for name, each in exported().items()} == {
        name: as_comparable(each.reshape(-1)) for name, each in net.state_dict().items()
    }


class Counting(nn.Linear):
    """Its output depends on state that is no tensor."""

    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls

    def get_extra_state(self):
        return {"calls": self.calls, "format": ("v", 2)}

    def set_extra_state(self, state):
        assert state["format"] == ("v", 2)
        self.calls = state["calls"]


def test_extra_state_resumes_and_is_exported(wrap, exported):
    net, restarted = Counting(4, 2), Counting(4, 2)
    train(net, wrap(net, sgd(net)), range(3))
    wrap(restarted, sgd(restarted))
    stepwell.torch.load_export(fresh := Counting(4, 2), exported())
    assert restarted.calls == fresh.calls == 3


def test_extra_state_is_each_workers_own_as_it_is_under_ddp(wrap):
    def work(rank, seat):
        for calls in (10 * rank, None):  # The second time it has restarted.
            net = Counting(4, 2)
            net.calls = calls or 0
            optimizer = wrap(net, sgd(net), **seat)
            train(net, optimizer, range(optimizer.global_step, 2 if calls is not None else 3))
        return net.calls

    assert run_workers(2, work) == [3, 13]


def test_pruning_is_followed_and_so_is_making_it_permanent(wrap, exported):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.Adam(net.parameters(), lr=0.01))
        train(net, optimizer, range(2))
        prune.l1_unstructured(net[0], "weight", 0.5)
        train(net, optimizer, range(2, 4))
        if isinstance(optimizer, stepwell.torch.RemoteOptimizer):
            assert exported().keys() == net.state_dict().keys()
        prune.remove(net[0], "weight")
        train(net, optimizer, range(4, 6))
        return net

    assert_script_agrees(wrap, script)
    mlp().load_state_dict(exported())


def test_a_finished_job_that_made_its_pruning_permanent_can_run_again(wrap):
    def run():
        net = mlp()
        prune.l1_unstructured(net[0], "weight", 0.5)
        with wrap(net, sgd(net)) as optimizer:
            train(net, optimizer, range(optimizer.global_step, 2))
            prune.remove(net[0], "weight")
        return net

    assert_same_bits(run(), run())


def test_a_parametrization_with_buffers_of_its_own_is_followed(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, sgd(net))
        train(net, optimizer, range(2))
        seeded(lambda: parametrizations.spectral_norm(net[0]))
        train(net, optimizer, range(2, 5))
        return net

    assert_script_agrees(wrap, script)


def test_an_observer_that_resizes_its_buffers_resumes(wrap):
    def make():
        observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
        return nn.Sequential(mlp(), observer)

    net, restarted = make(), make()
    train(net, wrap(net, sgd(net)), range(2))
    wrap(restarted, sgd(restarted))
    assert restarted[1].min_val.shape == (2,)
    assert_same_bits(restarted, net)


def test_a_trained_parameter_that_changes_its_shape_raises_with_a_recipe(wrap):
    net = mlp()
    optimizer = wrap(net, sgd(net))
    net[2].bias.data = torch.zeros(3)
    with pytest.raises(stepwell.InvalidArgument, match=r"'2\.bias'.*shape.*new model name"):
        optimizer.step()


def test_close_sends_the_statistics_that_were_computed_after_the_last_step(wrap, exported):
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    with wrap(net, sgd(net)) as optimizer:
        train(net, optimizer, range(2))
        optim.swa_utils.update_bn([batch(9)[0] + 5], net)
    assert optimizer.global_step == 2
    torch.testing.assert_close(exported()["0.running_mean"], batch(9)[0].mean(0) + 5)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_is_no_statistic_is_the_first_workers(wrap, persistent):
    def work(rank, seat):
        net = mlp()
        net.register_buffer("order", torch.zeros(4), persistent=persistent)
        with wrap(net, sgd(net), **seat) as optimizer:
            net.order.copy_(torch.arange(4.0).roll(rank))
            train(net, optimizer, [0], worker=rank)
        return net.order.tolist()

    assert run_workers(2, work) == [[0, 1, 2, 3]] * 2


def test_a_saved_state_dict_does_not_pass_for_a_module_with_a_table():
    net = nn.Sequential(stepwell.torch.Embedding(4), nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="stepwell export"):
        net.load_state_dict(net.state_dict())
    net.load_state_dict(net.state_dict(), strict=False)
