"""What prefetch fetches, and what it fetches again."""

import pytest
import torch
from torch import optim

import stepwell
from stepwell.torch import Embedding, EmbeddingBag, RemoteOptimizer
from tests.pytorch.training import await_prefetches

DIM = 16
IDS = torch.arange(200).view(20, 10)


def descend(table, optimizer, ids, then=lambda: None):
    """Takes 1 from those rows. `then` comes just before the step."""
    optimizer.zero_grad()
    table(ids).sum().backward()
    then()
    await_prefetches(table)
    optimizer.step()


@pytest.fixture
def start(wrap):
    def start(table, **options):
        return table, wrap(table, optim.SGD(table.parameters(), lr=1), **options)

    return start


def counts(lookups):
    return [each["weight"] for each in lookups]


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_rows_that_a_step_touched_come_again(start, three_shards, lookups, sharded):
    options = {"address": three_shards.address} if sharded else {}
    table, optimizer = start(Embedding(DIM, init=None), **options)
    descend(table, optimizer, torch.tensor([5, 6, 999]), lambda: table.prefetch(IDS))
    assert torch.equal(table(IDS)[..., 0], -torch.isin(IDS, torch.tensor([5, 6])).float())
    assert counts(lookups) == [3, 200, 2]


def test_only_the_bags_that_a_step_touched_are_summed_again(start, lookups):
    table, optimizer = start(EmbeddingBag(DIM, mode="sum", init=None))
    descend(table, optimizer, torch.tensor([[9, 30, 31, 999]]), lambda: table.prefetch(IDS))
    assert table(IDS)[:, 0].tolist() == [-1, 0, 0, -2] + [0] * 16
    assert counts(lookups) == [1, 20, 3, 2]


def test_bags_that_a_step_is_about_to_change_are_fetched_once_it_has(start, lookups):
    table, optimizer = start(EmbeddingBag(DIM, mode="sum", init=None))
    descend(table, optimizer, IDS[None, :, 0], lambda: table.prefetch(IDS))
    await_prefetches(table)
    assert counts(lookups) == [1, 20]
    assert table(IDS).unique().tolist() == [-1]
    assert len(lookups) == 2


def test_flat_ids_serve_any_bags_of_them(start, lookups):
    table, _ = start(EmbeddingBag(DIM, mode="sum", padding_idx=0))
    table.prefetch(IDS.flatten())
    assert torch.equal(table(IDS), table(IDS))
    assert counts(lookups) == [199, 20]


def test_sums_do_not_serve_other_bags_of_the_same_ids(start):
    table, _ = start(EmbeddingBag(DIM, mode="sum"))
    ids, offsets = IDS.flatten(), torch.tensor([0, 50])
    expected = table(ids, offsets), table(ids, offsets, torch.full((200,), 2.0))
    table.prefetch(ids, torch.tensor([0, 100]))
    assert torch.equal(table(ids, offsets), expected[0])
    table.prefetch(ids, offsets)
    assert torch.equal(table(ids, offsets, torch.full((200,), 2.0)), expected[1])


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
@pytest.mark.parametrize("options", [{"expire_after": 2}, {"max_rows": 150}])
def test_batches_far_ahead_follow_steps_writes_and_forgetting(
    server, client, new_name, kind, options
):
    batches = torch.randint(3000, (12, 8, 6), generator=torch.Generator().manual_seed(0))

    def run(ahead):
        name, table, outputs = new_name(), kind(DIM, init=stepwell.Normal(1), **options), []
        sgd = optim.SGD(table.parameters(), lr=1)
        with RemoteOptimizer(table, sgd, name, address=server.address) as optimizer:
            for step, batch in enumerate(batches):
                optimizer.zero_grad()
                outputs.append(table(batch))
                outputs[-1].square().sum().backward()
                for later in batches[step + 3 : step + 4] if ahead else ():
                    table.prefetch(later)
                await_prefetches(table)
                client.edit(name).load_rows("weight", batches[step - 11, 0, :1], torch.ones(1, DIM))
                optimizer.step()
        return torch.stack(outputs)

    assert torch.equal(run(ahead=True), run(ahead=False))


def test_a_prefetch_catches_up_over_a_restart(mortal_server, start):
    server = mortal_server()
    table, optimizer = start(Embedding(DIM, init=None), address=server.address)
    table.prefetch(IDS[5])
    table.prefetch(IDS)
    descend(table, optimizer, IDS[0])
    server.kill()
    server.start()
    assert table(IDS)[:, 0, 0].tolist() == [-1] + [0] * 19
