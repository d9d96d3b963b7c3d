"""stepwell.torch.Embedding and EmbeddingBag, beside torch.nn's."""

import copy
import gc

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import Embedding, EmbeddingBag, RemoteOptimizer
from tests.pytorch.training import await_prefetches, run_workers, seeded, train

ROWS, DIM = 20, 4
EVERY_ID = torch.arange(ROWS)
INIT = stepwell.Normal(1)


def ids_of(step, worker=0):
    return torch.randint(ROWS, (3, 4), generator=torch.Generator().manual_seed(100 * worker + step))


def with_head(table):
    return nn.Sequential(table, seeded(lambda: nn.Linear(DIM, 1)))


def loss_of(net, step, worker=0):
    """Uses the table twice."""
    return (net(ids_of(step, worker)) - net(ids_of(step + 50, worker)).tanh()).square().mean()


def assert_agrees(wrap, client, name, ours, theirs, make_optimizer, script, **options):
    """Runs `script(net, optimizer)` on both nets, whose first modules are the embeddings."""
    with wrap(ours, make_optimizer(ours.parameters()), **options) as optimizer:
        reader = client.read(name)
        first = torch.from_numpy(reader.lookup("0.weight", EVERY_ID))
        theirs[0].weight.data.copy_(first)
        if (padding := theirs[0].padding_idx) is not None:
            theirs[0].weight.data[padding] = 0
        script(ours, optimizer)
    script(theirs, make_optimizer(theirs.parameters()))

    expected = theirs.state_dict()
    rows, expected_rows = (
        torch.from_numpy(reader.lookup("0.weight", EVERY_ID)),
        expected.pop("0.weight"),
    )
    if padding is not None:
        expected_rows[padding] = first[padding]
    assert not torch.equal(rows, first)
    torch.testing.assert_close(rows, expected_rows, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(ours.state_dict(), expected, rtol=1e-5, atol=1e-6)


@pytest.fixture
def agrees(wrap, client, name):
    return lambda *arguments, **options: assert_agrees(wrap, client, name, *arguments, **options)


def sgd(params):
    return optim.SGD(params, lr=0.1)


@pytest.mark.parametrize("padding_idx", [None, 3])
def test_an_embedding_and_a_head_follow_a_scheduler(agrees, padding_idx):
    def script(net, optimizer):
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        train(net, optimizer, range(6), scheduler=scheduler, loss=loss_of)

    ours = with_head(Embedding(DIM, init=INIT, padding_idx=padding_idx))
    agrees(ours, with_head(nn.Embedding(ROWS, DIM, padding_idx)), sgd, script)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_table_alone_accumulates_and_follows_sparse_adam(agrees, set_to_none):
    def script(net, optimizer):
        for step in range(0, 8, 2):
            net.zero_grad(set_to_none)
            loss_of(net, step).backward()
            loss_of(net, step + 1).backward()
            optimizer.step()

    ours = nn.Sequential(Embedding(DIM, init=INIT))
    theirs = nn.Sequential(nn.Embedding(ROWS, DIM, sparse=True))
    agrees(ours, theirs, lambda params: optim.SparseAdam(params, lr=0.01), script)


@pytest.mark.parametrize(
    ("mode", "flat", "weighted"),
    [("sum", False, False), ("sum", True, True), ("mean", False, False), ("mean", True, False)],
)
def test_bags_follow_pytorchs(agrees, mode, flat, weighted):
    def loss(net, step, worker):
        ids, offsets = ids_of(step), None
        if flat:
            ids, offsets = ids.flatten(), torch.tensor([0, 0, 5, 6])
        weights = torch.linspace(-1, 1, 12) if weighted else None
        return net[1](net[0](ids, offsets, per_sample_weights=weights)).square().mean()

    ours = with_head(EmbeddingBag(DIM, mode=mode, padding_idx=3, init=INIT))
    theirs = with_head(nn.EmbeddingBag(ROWS, DIM, mode=mode, padding_idx=3))
    agrees(ours, theirs, sgd, lambda net, optimizer: train(net, optimizer, range(5), loss=loss))


@pytest.mark.parametrize("on_server", [True, False])
def test_clipping_reaches_the_rows(agrees, on_server):
    def script(net, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            loss_of(net, step).backward()
            if not (on_server and isinstance(net[0], Embedding)):
                assert nn.utils.clip_grad_norm_(net.parameters(), 0.05) > 0.05
            optimizer.step()

    ours, theirs = with_head(Embedding(DIM, init=INIT)), with_head(nn.Embedding(ROWS, DIM))
    agrees(ours, theirs, sgd, script, clip=stepwell.ClipNorm(0.05) if on_server else None)


@pytest.mark.parametrize("unscale", [True, False])
def test_loss_scaling_reaches_the_rows_and_sees_their_overflow(agrees, unscale):
    def script(net, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(4):
            optimizer.zero_grad()
            overflow = net[0](ids_of(0)).sum() * (1e38 if step == 1 else 0)  # In the rows alone.
            scaler.scale(loss_of(net, step) + overflow).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    agrees(with_head(Embedding(DIM, init=INIT)), with_head(nn.Embedding(ROWS, DIM)), sgd, script)


def test_a_tables_own_optimizer_follows_the_scheduler_in_proportion(wrap):
    net = with_head(Embedding(DIM, optimizer=stepwell.SGD(lr=1), init=None))
    with wrap(net, optim.AdamW(net[1].parameters())) as optimizer:
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        ids = torch.tensor([-5])
        train(net, optimizer, range(3), scheduler=scheduler, loss=lambda *_: net[0](ids).sum())
    assert net[0](ids).tolist() == [[-1.75] * DIM]
    assert copy.deepcopy(net)[0](ids).tolist() == [[-1.75] * DIM]


def test_prefetching_changes_no_bit_of_two_workers_result(server, new_name):
    def job(prefetch):
        name = new_name()

        def work(rank, seat):
            net = with_head(Embedding(DIM, init=INIT))
            adagrad = optim.Adagrad(net.parameters(), lr=0.1)
            with stepwell.torch.RemoteOptimizer(
                net, adagrad, name, address=server.address, **seat
            ) as remote:
                for step in range(10):
                    remote.zero_grad()
                    if prefetch:
                        net[0].prefetch(ids_of(step + 1, rank))
                    loss_of(net, step, rank).backward()
                    remote.step()
            return net(EVERY_ID)

        return run_workers(2, work)[0]

    assert torch.equal(job(prefetch=True), job(prefetch=False))


def test_prefetched_rows_need_no_server(mortal_server):
    server, table = mortal_server(), Embedding(DIM, init=None)
    remote = stepwell.torch.RemoteOptimizer(
        table, sgd(table.parameters()), "m", address=server.address
    )
    table(EVERY_ID).sum().backward()
    table.prefetch(EVERY_ID)
    remote.step()
    await_prefetches(table)
    server.kill()
    assert torch.equal(table(EVERY_ID), torch.full((ROWS, DIM), -0.1))


def test_mistakes_name_their_cause(wrap):
    net = nn.ModuleList([Embedding(DIM), Embedding(DIM)])
    with wrap(net, sgd(net[0].parameters())) as optimizer:
        with pytest.raises(stepwell.InvalidArgument, match="has no table yet"):
            net[1](EVERY_ID)
        with pytest.raises(stepwell.InvalidArgument, match=r"integers, not torch.float32"):
            net[0](EVERY_ID.float())
        with pytest.raises(stepwell.InvalidArgument, match=r"'1.weight' is a table"):
            optimizer.add_param_group({"params": net[1].parameters()})


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_an_own_rate_peaks_at_itself_under_one_cycle(wrap, wrapped_first):
    table = Embedding(1, optimizer=stepwell.SGD(lr=1), init=None)
    plain = optim.AdamW(table.parameters())
    optimizer = wrap(table, plain) if wrapped_first else None
    optim.lr_scheduler.OneCycleLR(plain, max_lr=0.01, total_steps=10, div_factor=4)
    optimizer = optimizer or wrap(table, plain)
    table(EVERY_ID[:1]).sum().backward()
    optimizer.step()
    assert table(EVERY_ID[:1]).item() == -0.25


def test_an_own_rate_does_not_jump_when_a_scheduler_is_made_in_mid_run(wrap):
    table = Embedding(1, optimizer=stepwell.SGD(lr=1), init=None)
    optimizer = wrap(table, optim.SGD(table.parameters(), lr=0.5))
    optimizer.param_groups[0]["lr"] = 0.125
    optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    table(EVERY_ID[:1]).sum().backward()
    optimizer.step()
    assert table(EVERY_ID[:1]).item() == -0.25


@pytest.mark.parametrize("opened_again", [False, True])
def test_a_second_optimizer_leaves_a_table_to_the_first(wrap, server, client, name, opened_again):
    table, head = net = with_head(Embedding(DIM, optimizer=stepwell.SGD(lr=1), init=None))
    plain = optim.SGD(table.parameters(), lr=0.1)
    first = wrap(net, plain, schedule=stepwell.ConstantLR())
    if opened_again:
        first.load_state_dict(plain.state_dict())
        gc.collect()
    other = f"{name}-head"
    RemoteOptimizer(net, optim.SGD(head.parameters(), lr=0.1), other, address=server.address)
    table(EVERY_ID[:1]).sum().backward()
    first.step()
    assert table(EVERY_ID[:1]).tolist() == [[-1] * DIM]
    assert not client.status(other).models[other].tables


def test_a_penalty_on_all_parameters_may_come_before_the_forward_pass(wrap, client, name):
    net = with_head(Embedding(DIM, init=None))
    optimizer = wrap(net, optim.SGD(net.parameters(), lr=1))
    expected = -net[1].weight.detach().numpy()
    penalty = sum(param.square().sum() for param in net.parameters())
    (penalty + net(torch.tensor([3])).sum()).backward()
    optimizer.step()
    assert (client.read(name).lookup("0.weight", [3]) == expected).all()
