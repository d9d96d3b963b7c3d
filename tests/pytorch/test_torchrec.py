"""EmbeddingBagCollection beside TorchRec's own."""

import functools
import importlib

import pytest
import torch
from torch import optim

import stepwell
from stepwell.torch import EmbeddingBagCollection

pytestmark = pytest.mark.slow

ROWS, BATCH = 300, 6
KEYS = ["unused", "seen", "tags", "bought", "user"]


@pytest.fixture(scope="module")
def torchrec():
    importlib.import_module("torchrec.models.dlrm")
    return importlib.import_module("torchrec")


@pytest.fixture
def config(torchrec):
    return functools.partial(torchrec.EmbeddingBagConfig, num_embeddings=ROWS, embedding_dim=8)


def batch(torchrec, step, keys=KEYS, weighted=False):
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(12, (len(keys) * BATCH,), generator=generator, dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(ids), generator=generator) if weighted else None
    return torchrec.KeyedJaggedTensor(keys, ids, weights, lengths)


def take_first_rows(theirs, reader):
    for path, param in theirs.named_parameters():
        if "embedding_bags" in path:
            param.data.copy_(torch.from_numpy(reader.lookup(path, torch.arange(ROWS))))


def assert_same_parameters(ours, theirs, reader):
    for (path, own), (other, param) in zip(
        ours.named_parameters(), theirs.named_parameters(), strict=True
    ):
        assert path == other
        if "embedding_bags" in path:
            own = torch.from_numpy(reader.lookup(path, torch.arange(ROWS)))
        torch.testing.assert_close(own, param, rtol=1e-4, atol=1e-5)


def assert_same_output(ours, theirs):
    assert type(ours) is type(theirs)
    assert (ours.keys(), ours.length_per_key()) == (theirs.keys(), theirs.length_per_key())
    assert torch.equal(ours.values(), theirs.values())


@pytest.mark.parametrize("weighted", [False, True])
def test_shared_tables_and_shared_features_give_its_outputs_and_its_training(
    torchrec, config, wrap, client, name, lookups, weighted
):
    pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    configs = [
        config(name="user"),
        config(name="goods", embedding_dim=16, feature_names=["bought", "seen"]),
        config(name="more", feature_names=["tags", "seen"], pooling=pooling),
    ]
    ours = EmbeddingBagCollection(configs, weighted, torch.device("meta"))
    theirs = torchrec.EmbeddingBagCollection(configs, weighted)
    assert ours.embedding_bag_configs() == theirs.embedding_bag_configs()
    assert (ours.is_weighted(), ours.device) == (theirs.is_weighted(), theirs.device)

    remote = wrap(ours, optim.SGD(ours.parameters(), lr=0.1))
    take_first_rows(theirs, client.read(name))
    features = batch(torchrec, 9, weighted=True)
    assert_same_output(ours(features), theirs(features))
    lookups.clear()
    for bags, optimizer in ((ours, remote), (theirs, optim.SGD(theirs.parameters(), lr=0.1))):
        for step in range(4):
            optimizer.zero_grad()
            bags(batch(torchrec, step, weighted=weighted)).values().sin().sum().backward()
            optimizer.step()
    assert len(lookups) == 4
    assert_same_parameters(ours, theirs, client.read(name))


def test_it_trains_inside_torchrecs_dlrm(torchrec, config, wrap, client, name):
    def dlrm(collection):
        torch.manual_seed(0)
        return torchrec.models.dlrm.DLRM(collection, 3, [8], [16, 1])

    configs = [config(name=key) for key in KEYS]
    ours, theirs = (
        dlrm(EmbeddingBagCollection(configs)),
        dlrm(torchrec.EmbeddingBagCollection(configs)),
    )
    adagrad = functools.partial(optim.Adagrad, lr=0.05, eps=1e-4)
    remote = wrap(ours, adagrad(ours.parameters()))
    take_first_rows(theirs, client.read(name))
    dense = torch.randn(BATCH, 3)
    for net, optimizer in ((ours, remote), (theirs, adagrad(theirs.parameters()))):
        for step in range(5):
            optimizer.zero_grad()
            (net(dense, batch(torchrec, step)) - 1).square().mean().backward()
            if net is ours:
                ours.sparse_arch.embedding_bag_collection.prefetch(batch(torchrec, step + 1))
            optimizer.step()
    assert_same_parameters(ours, theirs, client.read(name))


def test_deduplicated_bags_are_spread_over_the_batch(torchrec, config, wrap, client, name):
    configs = [config(name="a"), config(name="b")]
    ours, theirs = EmbeddingBagCollection(configs), torchrec.EmbeddingBagCollection(configs)
    wrap(ours, optim.SGD(ours.parameters())).close()
    take_first_rows(theirs, client.read(name))
    features = torchrec.KeyedJaggedTensor(
        ["b", "a"],
        torch.arange(6),
        lengths=torch.tensor([1, 2, 3]),
        stride_per_key_per_rank=[[2], [1]],
        inverse_indices=(["b", "a"], torch.tensor([[1, 0, 1], [0, 0, 0]])),
    )
    assert_same_output(ours(features), theirs(features))


def test_rows_have_the_configs_type_and_spread(torchrec, config, wrap, client, name):
    configs = [
        config(name="usual", num_embeddings=10_000, data_type=torchrec.DataType.FP16),
        config(name="wide", num_embeddings=10_000, weight_init_min=-2, weight_init_max=2),
    ]
    ours, theirs = EmbeddingBagCollection(configs), torchrec.EmbeddingBagCollection(configs)
    wrap(ours, optim.SGD(ours.parameters())).close()
    tables = client.status(name).models[name].tables
    assert [tables[path].dtype for path, _ in theirs.named_parameters()] == ["f16", "f32"]
    for path, param in theirs.named_parameters():
        rows = client.read(name).lookup(path, torch.arange(10_000))
        assert rows.std() == pytest.approx(param.float().std().item(), rel=0.02)


def test_what_the_server_cannot_follow_is_refused_by_name(torchrec, config):
    for options, problem in [
        ({"init_fn": torch.nn.init.ones_}, "give init="),
        ({"weight_init_min": 0.0}, "give init="),
        ({"data_type": torchrec.DataType.INT8}, "not INT8"),
        ({"pooling": torchrec.PoolingType.NONE}, "not NONE"),
    ]:
        with pytest.raises(stepwell.InvalidArgument, match=f"table 'odd': .*{problem}"):
            EmbeddingBagCollection([config(name="odd", **options)])
    with pytest.raises(stepwell.InvalidArgument, match="'odd': it comes twice"):
        EmbeddingBagCollection([config(name="odd")] * 2)
    EmbeddingBagCollection([config(name="odd", init_fn=torch.nn.init.ones_)], init=None)


@pytest.mark.parametrize(
    ("layout", "problem"),
    [
        ({"offsets": [0, 1, 2, 1, 4]}, r"embedding_bags\.b\.weight': the offsets run backwards"),
        ({"lengths": [1, 1, 1, 2]}, r"embedding_bags\.a\.weight.* ids 0 to 5, 4 ids"),
        ({"lengths": [2, 1, 1]}, r"embedding_bags\.a\.weight.* 2 keys, 3 bags"),
    ],
)
def test_malformed_inputs_are_refused_by_name(torchrec, config, wrap, layout, problem):
    bags = EmbeddingBagCollection([config(name="a"), config(name="b")])
    layout = {kind: torch.tensor(numbers) for kind, numbers in layout.items()}
    features = torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(4), **layout)
    with (
        wrap(bags, optim.SGD(bags.parameters())),
        pytest.raises(stepwell.InvalidArgument, match=problem),
    ):
        bags(features)
