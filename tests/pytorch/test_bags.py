"""Bags that travel pooled, each way."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell._lookup import Lookups
from stepwell.torch import EmbeddingBag, RemoteOptimizer
from stepwell.torch._row_gradient import RowGradient
from tests.pytorch.training import run_workers, seeded, train

ROWS, DIM, BAGS, IDS = 1000, 16, 8, 120
EVERY_ID = torch.arange(ROWS)
INIT = stepwell.Normal(1)


def bags_of(step, worker=0, weighted=False):
    """Uneven bags, of which the first is empty. Some ids repeat, and some are the padding, 3."""
    generator = torch.Generator().manual_seed(100 * worker + step)
    ids = torch.randint(ROWS, (IDS,), generator=generator)
    ids[::7] %= 5
    offsets = torch.randint(IDS, (BAGS,), generator=generator).sort().values
    offsets[:2] = 0
    return ids, offsets, torch.randn(IDS, generator=generator) if weighted else None


class Net(nn.Module):
    def __init__(self, bag, weighted=False):
        super().__init__()
        self.bag, self.head, self.weighted = bag, seeded(lambda: nn.Linear(DIM, 1)), weighted
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, ids, offsets, weights):
        pooled = self.bag(ids, offsets, None if weights is None else self.gain * weights)
        return self.head(pooled.tanh_())  # In place, as nn.EmbeddingBag's output allows.


def served(weighted=False, **options):
    return Net(EmbeddingBag(DIM, init=INIT, **{"mode": "sum"} | options), weighted)


def loss_of(net, step, worker=0):
    return net(*bags_of(step, worker, net.weighted)).square().mean()


def rows_of(net):
    with torch.no_grad():
        return net.bag(EVERY_ID[:, None])


def sgd(net):
    return optim.SGD(net.parameters(), lr=0.1)


@pytest.fixture
def expansions(monkeypatch):
    """Has an item for each time that a pooled gradient is given a row for each id."""
    made, expand = [], RowGradient.expanded

    def note(gradient):
        made.extend([gradient] * (gradient.ends is not None))
        return expand(gradient)

    monkeypatch.setattr(RowGradient, "expanded", note)
    return made


def plainly(net, optimizer):
    train(net, optimizer, range(4), loss=loss_of)


def accumulating(net, optimizer):
    for step in range(0, 6, 3):
        net.zero_grad(set_to_none=False)
        (loss_of(net, step) + loss_of(net, step + 1)).backward()
        loss_of(net, step + 2).backward()
        optimizer.step()


def clipping_between_passes(net, optimizer):
    for step in range(0, 4, 2):
        optimizer.zero_grad()
        loss_of(net, step).backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), 0.05) > 0.05
        loss_of(net, step + 1).backward()
        optimizer.step()


def scaling(net, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        optimizer.zero_grad()
        overflow = net.bag(*bags_of(0)).sum() * (1e38 if step == 1 else 0)
        scaler.scale(loss_of(net, step) + overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512


def penalizing(net, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        nothing = 0 * sum(param.square().sum() for param in net.parameters())
        (nothing + loss_of(net, step)).backward()
        optimizer.step()


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize(
    "script", [plainly, accumulating, clipping_between_passes, scaling, penalizing]
)
def test_pooled_gradients_train_as_pytorchs_do(wrap, expansions, script, mode, weighted):
    ours = served(weighted, mode=mode, padding_idx=3)
    theirs = Net(nn.EmbeddingBag(ROWS, DIM, mode=mode, padding_idx=3), weighted)
    with wrap(ours, sgd(ours)) as optimizer:
        theirs.bag.weight.data.copy_(rows_of(ours))
        script(ours, optimizer)
    script(theirs, sgd(theirs))

    assert bool(expansions) == (script in (clipping_between_passes, scaling))
    expected = theirs.state_dict()
    torch.testing.assert_close(rows_of(ours), expected.pop("bag.weight"), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_no_bit_depends_on_who_pools_or_on_shards_or_prefetching(
    server, three_shards, new_name, monkeypatch, mode, weighted
):
    def job(address, prefetch=False):
        name = new_name()

        def work(rank, seat):
            net = served(weighted, mode=mode, padding_idx=3)
            adagrad = optim.Adagrad(net.parameters(), lr=0.1)
            with RemoteOptimizer(net, adagrad, name, address=address, **seat) as remote:
                for step in range(5):
                    remote.zero_grad()
                    loss_of(net, step, rank).backward()
                    if prefetch:
                        ids, offsets, weights = bags_of(step + 1, rank, weighted)
                        net.bag.prefetch(ids, offsets, weights)
                    remote.step()
            return rows_of(net), net.state_dict()

        return run_workers(2, work)[0]

    expected = job(server.address)
    others = [job(server.address, True), job(three_shards.address), job(three_shards.address, True)]
    monkeypatch.setattr(Lookups, "can_pool", lambda *_: False)
    for result in (*others, job(server.address)):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_the_servers_sums_have_pytorchs_bits(wrap, lookups, mode):
    net = served(mode=mode)
    with wrap(net, sgd(net)):
        theirs = nn.EmbeddingBag.from_pretrained(rows_of(net), mode=mode)
        assert torch.equal(net.bag(*bags_of(0)), theirs(*bags_of(0)))
    assert lookups[-1] == {"bag.weight": BAGS}


def test_a_narrow_module_pools_its_rounded_rows(wrap):
    net = served().bfloat16()
    with wrap(net, sgd(net)):
        theirs = nn.EmbeddingBag.from_pretrained(rows_of(net), mode="sum")
        assert torch.equal(net.bag(*bags_of(0)), theirs(*bags_of(0)))


@pytest.mark.parametrize(("distinct", "is_pooled"), [(10**9, True), (4, False)])
def test_a_gradient_travels_in_its_smaller_form(wrap, traffic, distinct, is_pooled):
    bag = EmbeddingBag(64, mode="sum")
    ids = torch.randint(distinct, (200, 20), generator=torch.Generator().manual_seed(0))
    with wrap(bag, sgd(bag), **traffic.options) as optimizer:
        optimizer.step()  # The first also carries the state of the random generators.
        bag(ids).sum().backward()
        traffic.take()
        optimizer.step()
        pooled = 200 * 64 * 4 + ids.nbytes
        assert traffic.take() < (1.2 if is_pooled else 0.05) * pooled


def test_reading_the_gradient_gives_a_row_for_each_distinct_id(wrap):
    net, (ids, offsets, _) = served(), bags_of(0)
    with wrap(net, sgd(net)):
        net.bag(ids, offsets).sum().backward()
        counts = ids.unique(return_counts=True)[1]
        assert torch.equal(net.bag.weight.grad, counts[:, None].expand(-1, DIM).float())


def test_the_inputs_may_be_overwritten_before_the_step(wrap):
    net, inputs = served(), bags_of(0, weighted=True)
    with wrap(net, optim.SGD(net.bag.parameters(), lr=1)) as optimizer:
        expected = rows_of(net).index_add(0, inputs[0], -inputs[2][:, None].expand(-1, DIM))
        net.bag(*inputs).sum().backward()
        for each in inputs:
            each.zero_()
        optimizer.step()
    torch.testing.assert_close(rows_of(net), expected)


@pytest.mark.parametrize("edited", ["neither", "one", "both alike", "both clipped"])
def test_workers_may_only_change_pooled_gradients_alike(wrap, expansions, edited):
    def work(rank, seat):
        net = served()
        optimizer = wrap(net, sgd(net), **seat)
        for step in range(2):
            loss_of(net, step, rank).backward()
        if edited == "both clipped":
            nn.utils.clip_grad_norm_(net.bag.parameters(), 0.01)
        elif edited == "both alike" or (edited == "one" and rank == 1):
            net.bag.weight.grad *= 0.5
        try:
            optimizer.step()
        except stepwell.InvalidArgument as error:
            return str(error)
        return "stepped"

    expected = "stepped" if edited in ("neither", "both alike") else "clip"
    assert all(expected in outcome for outcome in run_workers(2, work))
    assert bool(expansions) == (edited != "neither")


def test_a_pooled_gradient_outlasts_a_kill_between_two_optimizers(server, new_name):
    def run(name, until, stop_between=False):
        net = served()
        dense, sparse = (
            RemoteOptimizer(net, optim.SGD(part.parameters(), lr=0.1), own, address=server.address)
            for part, own in ((net.head, f"{name}-head"), (net.bag, name))
        )
        while (step := dense.global_step) < until:
            net.zero_grad()
            loss_of(net, step).backward()
            dense.step()
            if stop_between and step == until - 1:
                break
            sparse.step()
        return rows_of(net)

    run(name := new_name(), 2, stop_between=True)
    assert torch.equal(run(name, 4), run(new_name(), 4))


@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda bag: pickle.loads(pickle.dumps(bag)),
        lambda bag: bag.to("meta").to_empty(device="cpu"),
    ],
    ids=["copied", "pickled", "from meta"],
)
def test_a_module_that_was_remade_trains_its_table(wrap, remake):
    bag = remake(EmbeddingBag(DIM, mode="sum", init=None))
    with wrap(bag, optim.SGD(bag.parameters(), lr=1)) as optimizer:
        train(bag, optimizer, range(2), loss=lambda *_: bag(EVERY_ID[None]).sum())
    assert bag(EVERY_ID[:1, None]).unique().tolist() == [-2]


def test_a_compiled_step_drops_pooled_gradients(wrap):
    bag = EmbeddingBag(DIM, mode="sum", init=None)
    optimizer = wrap(bag, optim.SGD(bag.parameters(), lr=1))

    @torch.compile(backend="eager")
    def step():
        bag.zero_grad()
        bag(EVERY_ID[None]).sum().backward()
        optimizer.step()

    for _ in range(3):
        step()
    assert bag(EVERY_ID[:1, None]).unique().tolist() == [-3]


@pytest.mark.parametrize(
    ("ids", "offsets"), [((0, 5), None), ((3, 0), None), ((0,), [0, 0]), ((0,), [])]
)
def test_a_batch_with_no_ids_gives_zeros_and_touches_nothing(wrap, client, name, ids, offsets):
    bag = EmbeddingBag(DIM)
    offsets = None if offsets is None else torch.tensor(offsets, dtype=torch.int64)
    with wrap(bag, sgd(bag)) as optimizer:
        bag.prefetch(ids := torch.zeros(ids, dtype=torch.int64), offsets)
        for _ in range(2):
            (pooled := bag(ids, offsets)).sum().backward()
            optimizer.step()
            assert torch.equal(pooled, torch.zeros(len(ids if offsets is None else offsets), DIM))
    assert client.status(name).models[name].tables["weight"].rows == 0


@pytest.mark.parametrize(
    ("offsets", "weights", "options", "problem"),
    [
        ([0, 4, 2], None, {}, "run backwards, from 4 to 2"),
        ([1, 2], None, {}, "start at 0"),
        ([0, 7], None, {}, "last offset is 7, and there are 6 ids"),
        ([0, 5], None, {"include_last_offset": True}, "last offset is 5, and there are 6 ids"),
        ([0.0, 2.0], None, {}, "offsets must be a tensor of integers"),
        (None, None, {}, "flat tensor of offsets"),
        ([0, 2], torch.ones(5), {}, r"shape \[6\], not \[5\]"),
        ([0, 2], torch.ones(6), {"mode": "mean"}, 'need the mode "sum"'),
    ],
)
def test_malformed_bags_are_refused_by_the_tables_name(wrap, offsets, weights, options, problem):
    net = served(**options)
    with (
        wrap(net, sgd(net)),
        pytest.raises(stepwell.InvalidArgument, match=f"table 'bag.weight': .*{problem}"),
    ):
        net.bag(EVERY_ID[:6], offsets and torch.tensor(offsets), weights)
