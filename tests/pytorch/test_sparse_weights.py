"""nn.Embedding(sparse=True) and nn.EmbeddingBag(sparse=True), whose weights become tables."""

import pytest
import torch
from torch import nn, optim

import stepwell
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    assert_script_agrees,
    run_workers,
    seeded,
    train,
)

ROWS = 30


def embedding(seed=0, kind=nn.Embedding):
    return seeded(lambda: kind(ROWS, 4, padding_idx=2, sparse=True), seed)


def loss_of(net, step, worker=0):
    generator = torch.Generator().manual_seed(100 * worker + step)
    return (net(torch.randint(ROWS, (3, 4), generator=generator)) - 1).square().mean()


@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_they_follow_pytorch_and_send_only_their_rows(wrap, client, name, module, kind):
    def script(wrap):
        net = embedding(kind=module)
        optimizer = wrap(net, kind(net.parameters(), lr=0.1))
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        train(net, optimizer, range(5), scheduler=scheduler, loss=loss_of)
        return net

    assert_script_agrees(wrap, script)
    reader = client.read(name)
    assert not reader.params
    assert 0 < (reader.get_rows("weight", range(ROWS)).steps == 5).sum() <= 12


def test_two_workers_start_from_the_firsts_rows_and_see_each_others(wrap):
    def work(rank, seat):
        net = embedding(seed=rank)
        with wrap(net, optim.Adagrad(net.parameters(), lr=0.1), **seat) as optimizer:
            train(net, optimizer, range(5), worker=rank, loss=loss_of)
        return net

    reference = embedding()
    adagrad = optim.Adagrad(reference.parameters(), lr=0.1)
    train(reference, adagrad, range(5), loss=lambda n, s, _: (loss_of(n, s) + loss_of(n, s, 1)) / 2)

    for net in run_workers(2, work):
        torch.testing.assert_close(net.weight, reference.weight, rtol=1e-5, atol=1e-6)


def test_a_direct_read_of_the_weight_has_the_other_workers_rows(wrap):
    def work(rank, seat):
        net = embedding()
        with wrap(net, optim.SGD(net.parameters(), lr=1), **seat) as optimizer:
            train(net, optimizer, [0], loss=lambda net, *_: net(torch.tensor([rank])).sum())
            return net.weight.detach().clone()

    expected = embedding().weight.detach()
    expected[:2] -= 0.5
    for weight in run_workers(2, work):
        assert torch.equal(weight, expected)


def test_state_dict_has_the_rows_that_others_moved(wrap):
    nets = [embedding(), embedding()]
    mode = stepwell.Async()
    first, second = (
        wrap(net, optim.SGD(net.parameters(), lr=1), mode=mode, worker=rank)
        for rank, net in enumerate(nets)
    )
    with first, second:
        train(nets[0], first, range(2), loss=loss_of)
        train(nets[1], second, [7], loss=loss_of)
        first.skip()
        assert_same_bits(*nets)


def test_resuming_loads_every_row(wrap):
    net, fresh = embedding(), embedding(seed=1)
    with wrap(net, optim.SparseAdam(net.parameters())) as optimizer:
        train(net, optimizer, range(3), loss=loss_of)
    with wrap(fresh, optim.SparseAdam(fresh.parameters())):
        assert torch.equal(fresh.weight, net.weight)


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.SparseAdam])
@pytest.mark.parametrize("loaded", [True, False])
def test_optimizer_state_goes_to_the_server_and_back(wrap, kind, loaded):
    def make():
        return kind(net.parameters(), lr=0.1)

    net, reference = embedding(), embedding()
    train(reference, kind(reference.parameters(), lr=0.1), range(9), loss=loss_of)

    plain = make()
    train(net, plain, range(3), loss=loss_of)
    with wrap(net, make() if loaded else plain) as remote:
        if loaded:
            remote.load_state_dict(plain.state_dict())
        train(net, remote, range(3, 6), loss=loss_of)
        plain.load_state_dict(remote.state_dict())
    train(net, plain, range(6, 9), loss=loss_of)

    assert_follows(net, reference)


def test_loss_scaling_reaches_sparse_gradients(wrap):
    def script(wrap):
        net, scaler = embedding(), torch.amp.GradScaler("cpu", init_scale=1024)
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1))
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(net, step) * (1e38 if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return net

    assert_script_agrees(wrap, script)


def test_a_weight_that_was_written_to_raises_until_it_is_pulled(wrap):
    net = embedding()
    with wrap(net, optim.SGD(net.parameters())) as optimizer:
        nn.init.ones_(net.weight)
        with pytest.raises(stepwell.InvalidArgument, match="'weight' was changed"):
            train(net, optimizer, [0], loss=loss_of)
        optimizer.pull()
        assert_same_bits(net, embedding())


def test_sparse_adam_refuses_dense_parameters(wrap):
    net = nn.Sequential(embedding(), nn.Linear(4, 1))
    with pytest.raises(stepwell.InvalidArgument, match=r"SparseAdam cannot step '1\.weight'"):
        wrap(net, optim.SparseAdam(net.parameters()))


@pytest.mark.parametrize("rows", [ROWS - 1, ROWS + 1])
def test_resuming_with_another_number_of_rows_is_refused(wrap, rows):
    first, second = embedding(), nn.Embedding(rows, 4, sparse=True)
    wrap(first, optim.SGD(first.parameters(), lr=1))
    with pytest.raises(stepwell.InvalidArgument, match="num_embeddings"):
        wrap(second, optim.SGD(second.parameters(), lr=1))
