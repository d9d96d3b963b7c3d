"""Several workers, each in a thread, against DistributedDataParallel and plain PyTorch."""

import pytest
import torch
from torch import nn, optim

import stepwell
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


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize(
    ("kind", "options"), [(optim.SGD, {"lr": 0.02, "momentum": 0.9}), (optim.AdamW, {"lr": 0.003})]
)
def test_two_workers_follow_distributed_data_parallel(wrap, data_parallel, kind, options, max_norm):
    def with_ddp(rank, seat):
        net = data_parallel(mlp(seed=rank), rank, 2)
        optimizer = kind(net.parameters(), **options)
        for step in range(100):
            optimizer.zero_grad()
            loss_of(net, step, rank).backward()
            if max_norm:
                nn.utils.clip_grad_norm_(net.parameters(), max_norm)
            optimizer.step()
        return net.module

    def with_stepwell(rank, seat):
        net = mlp(seed=rank)
        clip = stepwell.ClipNorm(max_norm) if max_norm else None
        with wrap(net, kind(net.parameters(), **options), clip=clip, **seat) as optimizer:
            train(net, optimizer, range(100), worker=rank)
        return net

    first, second = run_workers(2, with_stepwell)
    assert_same_bits(first, second)
    assert_follows(first, run_workers(2, with_ddp)[0])


def test_a_module_still_in_distributed_data_parallel_gets_a_warning(
    wrap, data_parallel, client, name
):
    net = data_parallel(nn.Linear(4, 2), 0, 1)
    with pytest.warns(UserWarning, match="still wrapped in DistributedDataParallel") as caught:
        wrap(net, optim.SGD(net.parameters()))
    assert caught[0].filename.endswith("conftest.py")
    assert set(client.read(name).params) == {"weight", "bias"}


def test_a_module_that_is_put_in_distributed_data_parallel_later_gets_it_too(wrap, data_parallel):
    net = mlp()
    optimizer = wrap(net, optim.SGD(net.parameters()))
    with pytest.warns(UserWarning, match="still wrapped in DistributedDataParallel"):
        train(data_parallel(net, 0, 1), optimizer, [0])


def test_a_weight_of_zero_skips_the_round(wrap):
    def work(rank, seat):
        net = mlp()
        with wrap(net, optim.SGD(net.parameters(), lr=0.1), **seat) as optimizer:
            loss_of(net, 0, rank).backward()
            optimizer.step(weight=rank)
        return net

    reference = mlp()
    train(reference, optim.SGD(reference.parameters(), lr=0.1), [0], worker=1)
    for net in run_workers(2, work):
        assert_follows(net, reference)


def test_workers_with_10_12_and_15_batches_all_finish(wrap):
    counts = [10, 12, 15]

    def work(rank, seat):
        net = mlp()
        with wrap(net, optim.Adam(net.parameters(), lr=0.01), **seat) as optimizer:
            train(net, optimizer, range(counts[rank]), worker=rank)
        assert optimizer.global_step == counts[rank]
        return net

    nets = run_workers(3, work)
    reference = mlp()
    plain = optim.Adam(reference.parameters(), lr=0.01)
    for step in range(15):
        active = [rank for rank, count in enumerate(counts) if step < count]
        step_on_mean(reference, plain, [loss_of(reference, step, rank) for rank in active])
        if step + 1 in counts:
            assert_follows(nets[counts.index(step + 1)], reference)


def test_a_parameter_unused_on_one_worker_or_on_both_is_treated_as_pytorch_does(wrap):
    def make():
        return seeded(lambda: nn.ModuleList(nn.Linear(4, 2) for _ in range(3)))

    def loss(experts, step, worker):
        return loss_of(experts[(step + worker) % 3], step, worker)

    def work(rank, seat):
        net = make()
        with wrap(net, optim.AdamW(net.parameters(), lr=0.01, eps=0.1), **seat) as optimizer:
            train(net, optimizer, range(6), worker=rank, loss=loss)
        return net

    reference = make()
    plain = optim.AdamW(reference.parameters(), lr=0.01, eps=0.1)
    for step in range(6):
        step_on_mean(reference, plain, [loss(reference, step, rank) for rank in range(2)])
    assert_follows(run_workers(2, work)[0], reference)


def test_weights_apply_to_gradients_batch_norm_statistics_and_scalars(wrap):
    def make():
        return seeded(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))

    def work(rank, seat):
        net = make()
        with wrap(net, optim.SGD(net.parameters(), lr=0.1), **seat) as optimizer:
            loss_of(net, 0, rank).backward()
            optimizer.step(weight=[1, 3][rank], scalars={"rank": torch.tensor(rank)})
        assert optimizer.last_reply.scalars == {"rank": 0.75}
        return net

    alone = [make(), make()]
    for rank, net in enumerate(alone):
        train(net, optim.SGD(net.parameters(), lr=0.1), [0], worker=rank)
    for key, value in run_workers(2, work)[0].state_dict().items():
        first, second = (net.state_dict()[key] for net in alone)
        torch.testing.assert_close(value, (0.25 * first + 0.75 * second).to(value.dtype))


def test_an_overflow_on_one_worker_skips_the_step_and_lowers_the_scale_on_both(wrap):
    def work(rank, seat):
        net, scaler = mlp(), torch.amp.GradScaler("cpu")
        with wrap(net, optim.SGD(net.parameters(), lr=0.1), **seat) as optimizer:
            for step in range(4):
                optimizer.zero_grad()
                factor = torch.inf if (step, rank) == (1, 1) else 1
                scaler.scale(loss_of(net, step, rank) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 2**15
        return net

    reference = mlp()
    plain = optim.SGD(reference.parameters(), lr=0.1)
    for step in (0, 2, 3):
        step_on_mean(reference, plain, [loss_of(reference, step, rank) for rank in (0, 1)])
    for net in run_workers(2, work):
        assert_follows(net, reference)


def test_a_worker_that_restarts_with_its_groups_in_place_agrees_with_one_that_added_them(wrap):
    def work(rank, seat):
        net = mlp()
        optimizer = wrap(net, optim.SGD(net[0].parameters(), lr=0.1), **seat)
        train(net, optimizer, range(2), worker=rank)
        optimizer.add_param_group({"params": net[2].parameters(), "lr": 0.02})
        train(net, optimizer, range(2, 4), worker=rank)
        if rank == 1:
            net = mlp(seed=1)
            groups = [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.02}]
            optimizer = wrap(net, optim.SGD(groups, lr=0.1), **seat)
        try:
            train(net, optimizer, range(4, 6), worker=rank)
        finally:
            optimizer.close()
        return net

    assert_same_bits(*run_workers(2, work))
