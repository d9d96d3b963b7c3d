"""EmbeddingBagCollection without TorchRec, and tables that come or change on wrapping."""

import subprocess
import sys

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, RemoteOptimizer
from tests.pytorch.training import await_prefetches, run_workers, train

TABLES = {"users": stepwell.Table(4), "tags": stepwell.Table(8, init=stepwell.Normal(1))}
USERS, TAGS = "embedding_bags.users.weight", "embedding_bags.tags.weight"


def features_of(step, worker=0):
    generator = torch.Generator().manual_seed(100 * worker + step)
    users, tags = (torch.randint(99, shape, generator=generator) for shape in ((3, 1), (40,)))
    return {"users": users, "tags": (tags, torch.tensor([0, 0, 25]))}


def loss_of(bags, step, worker=0):
    return sum(each.tanh().sum() for each in bags(features_of(step, worker)).values())


def sgd(net):
    return optim.SGD(net.parameters(), lr=0.1)


def test_it_trains_as_separate_bags_do_with_one_lookup_a_step(server, new_name, lookups):
    class Separate(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding_bags = nn.ModuleDict(
                {
                    n: EmbeddingBag(table.dim, mode="sum", init=table.init)
                    for n, table in TABLES.items()
                }
            )

        def forward(self, features):
            users, tags = self.embedding_bags.values()
            return {"users": users(features["users"]), "tags": tags(*features["tags"])}

    def run(net):
        with RemoteOptimizer(net, sgd(net), new_name(), address=server.address) as optimizer:
            train(net, optimizer, range(3), loss=loss_of)
        return net(features_of(0))

    together = run(EmbeddingBagCollection(TABLES))
    assert lookups == [{USERS: 3, TAGS: 3}] * 4
    torch.testing.assert_close(together, run(Separate()), rtol=0, atol=0)


def test_a_prefetched_batch_needs_no_further_lookup(wrap, lookups):
    bags = EmbeddingBagCollection(TABLES)
    with wrap(bags, sgd(bags)) as optimizer:
        loss_of(bags, 0).backward()
        bags.prefetch(features_of(1))
        optimizer.step()
        await_prefetches(bags.embedding_bags["users"])
        lookups.clear()
        ahead = bags(features_of(1))
        assert not lookups
        torch.testing.assert_close(ahead, bags(features_of(1)), rtol=0, atol=0)


def test_its_tables_may_belong_to_two_optimizers(server, name):
    bags = EmbeddingBagCollection(TABLES, init=None)
    optimizers = [
        RemoteOptimizer(
            bags, optim.SGD(bag.parameters(), lr=lr), f"{name}-{lr}", address=server.address
        )
        for lr, bag in enumerate(bags.embedding_bags.values(), 1)
    ]
    features = dict.fromkeys(TABLES, torch.tensor([[7]]))
    sum(each.sum() for each in bags(features).values()).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [each.unique().item() for each in bags(features).values()] == [-1, -2]


def test_options_reach_all_tables_or_one(wrap, client, name):
    own = {"tags": {"max_rows": 500, "dtype": "bf16", "device": "cpu"}}
    bags = EmbeddingBagCollection(TABLES, device="disk", max_rows=1000, table_options=own)
    wrap(bags, sgd(bags)).close()
    tables = client.status(name).models[name].tables
    assert {n: (each.device, each.max_rows, each.dtype) for n, each in tables.items()} == {
        USERS: ("disk", 1000, "f32"),
        TAGS: ("cpu", 500, "bf16"),
    }


@pytest.mark.parametrize(
    ("tags", "problem"),
    [
        (None, "feature 'tags' is not among the inputs"),
        ((torch.arange(4), torch.tensor([0, 3, 1])), "run backwards"),
        ((torch.arange(4), torch.tensor([0]), torch.ones(4)), "is_weighted=False"),
        ([[1, 2]], "tensor of integers, not list"),
    ],
)
def test_one_bad_feature_refuses_the_whole_call_by_name(wrap, lookups, tags, problem):
    bags = EmbeddingBagCollection(TABLES)
    features = {"users": torch.tensor([[1]])} | ({"tags": tags} if tags else {})
    with wrap(bags, sgd(bags)), pytest.raises(stepwell.InvalidArgument, match=f"{TAGS}.*{problem}"):
        bags(features)
    assert not lookups


def test_mistakes_in_making_one_name_their_cause():
    with pytest.raises(stepwell.InvalidArgument, match=r"dict of stepwell\.Tables"):
        EmbeddingBagCollection([stepwell.Table(4)])
    with pytest.raises(stepwell.InvalidArgument, match="'user': it is in table_options"):
        EmbeddingBagCollection(TABLES, table_options={"user": {}})
    with pytest.raises(stepwell.InvalidArgument, match=r"'a\.b'.* no dot"):
        EmbeddingBagCollection({"a.b": stepwell.Table(4)})


def test_a_table_may_have_the_name_of_a_dicts_method(wrap, server, name):
    trained, served = (
        EmbeddingBagCollection({"items": stepwell.Table(4, init=None)}) for _ in "ab"
    )
    features = {"items": torch.tensor([[7]])}
    with wrap(trained, optim.SGD(trained.parameters(), lr=1)) as optimizer:
        trained(features)["items"].sum().backward()
        optimizer.step()
    stepwell.torch.attach(served, name, address=server.address)
    assert served(features)["items"].tolist() == [[-1] * 4]


@pytest.mark.slow
def test_torchrec_is_not_imported_until_it_is_used():
    script = "import sys, stepwell.torch; sys.exit('torchrec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("schedule", [None, stepwell.ConstantLR()])
@pytest.mark.parametrize("own", [None, stepwell.SGD(lr=3)])
def test_wrapping_adds_a_table_that_the_model_lacks(wrap, caplog, schedule, own):
    def job(tables, until):
        def work(rank, seat):
            bags = EmbeddingBagCollection(tables, init=None)
            features = dict.fromkeys(tables, torch.tensor([[7]]))
            plain = optim.SGD(bags.parameters(), lr=1)
            with wrap(bags, plain, schedule=schedule, **seat) as optimizer:
                while optimizer.global_step < until:
                    optimizer.zero_grad()
                    sum(each.sum() for each in bags(features).values()).backward()
                    optimizer.step()
            return {feature: each.unique().item() for feature, each in bags(features).items()}

        return run_workers(2, work)

    first = {"users": stepwell.Table(4)}
    job(first, 2)
    expected = {"users": -3, "tags": -3 if own else -1}
    assert job(first | {"tags": stepwell.Table(8, own)}, 3) == [expected] * 2
    assert f"with no rows: {TAGS}" in caplog.text


def test_a_renamed_table_is_refused_rather_than_started_empty(wrap, client, name):
    def job(**dims):
        net = nn.ModuleDict({key: Embedding(dim, init=None) for key, dim in dims.items()})
        with wrap(net, optim.SGD(net.parameters(), lr=1)) as optimizer:
            sum(table(torch.tensor([7])).sum() for table in net.values()).backward()
            optimizer.step()
            return [table(torch.tensor([7])).unique().item() for table in net.values()]

    job(users=4)
    with pytest.raises(stepwell.InvalidArgument, match=r"'users.weight'.*'people.weight'"):
        job(people=4)
    assert list(client.status(name).models[name].tables) == ["users.weight"]
    assert job(users=4, songs=4) == [-2, -1]
    assert job(songs=4, tags=8) == [-2, -1]

    with client.open(name) as model:
        model.drop_table("users.weight")
    assert job(songs=4, people=4) == [-3, -1]


def test_wrapping_changes_a_tables_options_and_keeps_its_rows(wrap, client, name):
    ids = torch.tensor([7])
    for options in ({"max_rows": 900, "dtype": "f16"}, {"expire_after": 50, "device": "disk"}):
        table = Embedding(4, init=None, **{"dtype": "f16"} | options)
        with wrap(table, optim.SGD(table.parameters(), lr=1)) as optimizer:
            table(ids).sum().backward()
            optimizer.step()
    status = client.status(name).models[name].tables["weight"]
    assert (status.max_rows, status.expire_after, status.device) == (900, 50, "disk")
    assert table(ids).unique().item() == -2


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        (Embedding(4), Embedding(5), r"1\.weight"),
        (nn.Embedding(9, 4), Embedding(4), r"1\.weight"),
        (nn.Identity(), nn.Embedding(9, 4, sparse=True), r"no table '1\.weight'"),
    ],
    ids=["another width", "was dense", "sparse"],
)
def test_a_table_that_cannot_be_added_is_refused_by_name(wrap, first, second, problem):
    net = nn.Sequential(nn.Linear(2, 2), first)
    wrap(net, sgd(net)).close()
    net[1] = second
    with pytest.raises(stepwell.InvalidArgument, match=problem):
        wrap(net, sgd(net))
