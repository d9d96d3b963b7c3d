"""What `stepwell.torch.Publisher` puts on the server."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import stepwell
from stepwell.torch import Publisher, Subscriber
from stepwell.torch._balancing import share_out
from tests.publishing.modules import assert_holds, bits, nudge, policy, size_of
from tests.python.waiting import PATIENCE, in_background
from tests.pytorch.relay import Relay
from tests.pytorch.training import mlp

torch.set_num_threads(1)


@pytest.fixture
def publisher(server, name):
    return functools.partial(Publisher, name=name, address=server.address)


@pytest.fixture
def stored(client, name):
    """Returns the bytes of the model's tensors."""
    return lambda: {key: array.tobytes() for key, array in client.read(name).params.items()}


def test_the_state_dict_is_stored_exactly_and_tied_weights_go_once(publisher, stored, server):
    net = policy()
    with contextlib.closing(Relay(server.address)) as relay:
        assert publisher(net, **relay.options).publish() == 1
        assert size_of(net) < relay.take() < 1.1 * size_of(net)
    assert bits(net).keys() - stored().keys() <= {"head.weight"}
    assert stored().items() <= bits(net).items()


def test_later_versions_go_as_deltas(publisher, stored, server):
    net = policy()
    with contextlib.closing(Relay(server.address)) as relay:
        publishing = publisher(net, **relay.options)
        publishing.publish()
        nudge(net)
        relay.take()
        assert publishing.publish() == 2
        assert relay.take() < size_of(net) / 20
    assert stored().items() <= bits(net).items()


def test_a_version_may_be_given_and_must_rise(publisher):
    publishing = publisher(mlp())
    assert publishing.publish(version=7) == 7
    with pytest.raises(stepwell.AlreadyExists):
        publishing.publish(version=7)
    assert publishing.publish() == 8


def test_dtype_casts_float_parameters_and_nothing_else(publisher, stored):
    net = policy(dtype=torch.float32)
    before = bits(net)
    publisher(net, dtype=torch.bfloat16).publish()
    narrow, params = bits(net, torch.bfloat16), dict(net.named_parameters(remove_duplicate=False))
    assert stored() == {key: (narrow if key in params else before)[key] for key in stored()}
    assert_holds(net, before)


def test_wrappers_add_nothing_to_names(publisher, stored):
    net = mlp()
    expected = bits(net)
    net[0] = torch.compile(net[0], backend="eager")
    publisher(nn.DataParallel(torch.compile(net, backend="eager"))).publish()
    assert stored() == expected


def test_a_version_has_the_tensors_that_the_module_has_by_then(publisher, stored):
    net = mlp()
    publishing = publisher(net)
    publishing.publish()
    del net[2]
    net[0].weight = nn.Parameter(torch.ones(2, 3))
    publishing.publish()
    assert stored() == bits(net)


@pytest.mark.parametrize("ranks", [2, 9])
def test_ranks_publish_one_version_together(publisher, server, name, ranks):
    """With nine, some have nothing to send."""
    net, served = policy(), policy(1)
    publishers = [publisher(net, part=(rank, ranks)) for rank in range(ranks)]
    subscriber = Subscriber(served, name, address=server.address)
    for version in (1, 2):
        nudge(net)
        calls = [in_background(each.publish) for each in publishers]
        assert [call.result(PATIENCE) for call in calls] == [version] * ranks
        assert subscriber.update() == version
        assert_holds(served, net)


@pytest.mark.parametrize(
    ("other", "options"),
    [(nn.ModuleDict({"stage": mlp()}), {}), (mlp(), {"dtype": torch.bfloat16})],
    ids=["module", "dtype"],
)
def test_ranks_that_differ_are_all_told_and_make_no_version(publisher, other, options):
    def publish_with(second):
        return [in_background(each.publish) for each in (first, second)]

    first = publisher(mlp(), part=(0, 2))
    for call in publish_with(publisher(other, part=(1, 2), **options)):
        with pytest.raises(stepwell.InvalidArgument, match="the same module and dtype"):
            call.result(PATIENCE)
    calls = publish_with(publisher(mlp(), part=(1, 2)))
    assert [call.result(PATIENCE) for call in calls] == [1, 1]


def test_attach_points_to_subscriber(publisher, server, name):
    publisher(mlp()).publish()
    with pytest.raises(stepwell.InvalidArgument, match=r"is published.*Subscriber"):
        stepwell.torch.attach(mlp(), name, address=server.address)


def test_shares_are_balanced():
    sizes = [1, 9, 2, 4, 4, 3, 5, 0, 2]
    ranks = share_out(sizes, 3)
    totals = [sum(s for s, rank in zip(sizes, ranks, strict=True) if rank == r) for r in range(3)]
    assert totals == [10, 10, 10]


@pytest.mark.parametrize(
    ("net", "options", "error"),
    [
        ({"w": torch.ones(1)}, {}, "must be the torch.nn.Module"),
        (mlp(), {"dtype": torch.int8}, "dtype must be"),
        (mlp(), {"dtype": "bf16"}, "dtype must be"),
        (mlp(), {"part": (2, 2)}, "part"),
        (mlp(), {"part": 1}, "part"),
        (nn.LazyLinear(2), {}, "'weight' has no memory yet"),
        (nn.Linear(2, 2, dtype=torch.complex128), {}, "'weight' is torch.complex128"),
        (nn.Sequential(stepwell.torch.Embedding(2)), {}, r"\['0.weight'\] are tables"),
    ],
)
def test_what_cannot_be_published_is_refused(publisher, client, name, net, options, error):
    with pytest.raises(stepwell.InvalidArgument, match=error):
        publisher(net, **options).publish()
    assert name not in client.status().models
