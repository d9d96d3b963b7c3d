"""`stepwell.torch.Subscriber` keeps a module at exactly one version."""

import contextlib
import functools
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import stepwell
from stepwell.torch import Publisher, RemoteOptimizer, Subscriber, _download, _spool
from stepwell.torch._host import TYPES
from tests.publishing.modules import assert_holds, bits, holding, nudge, policy, size_of
from tests.python.waiting import PATIENCE, in_background, timing_out
from tests.pytorch.relay import Relay
from tests.pytorch.training import mlp, seeded, sgd, train

torch.set_num_threads(1)


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as relay:
        yield relay


@pytest.fixture
def publisher(server, name):
    return functools.partial(Publisher, name=name, address=server.address)


@pytest.fixture
def subscriber(relay, name):
    return functools.partial(Subscriber, name=name, **relay.options)


class Pair:
    """A module that is published, and one that has loaded its first version."""

    def __init__(self, publisher, subscriber, net, served):
        self.net, self.served = net, served
        self.publisher, self.subscriber = publisher(net), subscriber(served)
        assert self.publisher.publish() == self.subscriber.update() == 1

    def step(self, every=101):
        nudge(self.net, every)
        return self.publisher.publish()


@pytest.fixture
def new_pair(publisher, subscriber):
    return functools.partial(Pair, publisher, subscriber)


@pytest.fixture
def pair(new_pair):
    return new_pair(policy(), policy(1))


def test_updates_are_deltas_that_are_written_in_place(pair, relay):
    assert_holds(pair.served, pair.net)
    addresses = [param.data_ptr() for param in pair.served.parameters()]
    pair.step()
    pair.step()
    relay.take()
    assert pair.subscriber.update() == pair.subscriber.version == 3
    assert relay.take() < size_of(pair.net) / 20
    assert_holds(pair.served, pair.net)
    assert [param.data_ptr() for param in pair.served.parameters()] == addresses
    assert not pair.served.cache.equal(pair.net.cache)


def test_the_first_update_waits_for_a_model_and_later_ones_for_a_version(publisher, subscriber):
    net, served = mlp(), mlp(1)
    publishing, following = publisher(net), subscriber(served)
    assert following.version is None
    with pytest.raises(stepwell.NotFound):
        following.update(wait=False)
    for version in (1, 2):
        with timing_out(following):
            following.update()
        update = in_background(following.update)
        nudge(net)
        publishing.publish()
        assert update.result(PATIENCE) == following.update(wait=False) == version
        assert_holds(served, net)


def test_fetch_leaves_the_module_alone_and_apply_needs_no_server(pair, relay):
    old = bits(pair.net)
    pair.step()
    assert (pair.subscriber.fetch(), pair.subscriber.version) == (2, 1)
    assert_holds(pair.served, old)
    relay.close()
    assert pair.subscriber.apply() == pair.subscriber.apply() == 2
    assert_holds(pair.served, pair.net)


def test_a_second_fetch_gets_only_a_later_version(pair, relay):
    pair.step(every=1)
    assert pair.subscriber.fetch() == 2
    relay.take()
    assert pair.subscriber.fetch() == 2
    assert relay.take() < 10_000
    pair.step()
    assert pair.subscriber.fetch() == pair.subscriber.apply() == 3
    assert_holds(pair.served, pair.net)


def test_apply_before_any_fetch_is_refused(subscriber):
    with pytest.raises(stepwell.InvalidArgument, match=r"call fetch\(\) first"):
        subscriber(mlp()).apply()


@pytest.mark.parametrize("newer", [False, True])
def test_an_edit_before_the_fetch_is_overwritten(pair, newer):
    pair.served.embed.weight.data[4199, 5] = 3
    pair.served.norm.running_mean += 1
    version = pair.step() if newer else 1
    assert pair.subscriber.update(wait=False) == version
    assert_holds(pair.served, pair.net)


def test_an_edit_after_the_fetch_stops_the_apply_and_the_next_fetch_mends_it(pair):
    pair.step()
    pair.subscriber.fetch()
    pair.served.embed.weight.data[7, 7] = 3
    edited = bits(pair.served)
    with pytest.raises(stepwell.InvalidArgument, match=r"'embed\.weight'.*fetch"):
        pair.subscriber.apply()
    assert_holds(pair.served, edited)
    assert pair.subscriber.update() == 2
    assert_holds(pair.served, pair.net)


def test_update_mends_an_edit_that_came_after_a_fetch(pair):
    pair.step()
    pair.subscriber.fetch()
    pair.served.embed.weight.data[7, 7] = 3
    assert pair.subscriber.update() == 2
    assert_holds(pair.served, pair.net)


def test_a_delta_that_fails_its_checksum_brings_the_whole(pair, monkeypatch):
    monkeypatch.setattr(_download.Download, "wanting", lambda self: set())
    pair.served.embed.weight.data[7, 7] = 3
    assert pair.step() == pair.subscriber.update()
    assert_holds(pair.served, pair.net)


def test_a_module_may_get_new_memory_between_fetch_and_apply(pair):
    pair.step()
    pair.subscriber.fetch()
    pair.served.float().bfloat16()
    assert pair.subscriber.apply() == 2
    assert_holds(pair.served, pair.net)


def test_memory_that_a_module_lets_go_of_is_freed(pair):
    storages = [StorageWeakRef(m.embed.weight.untyped_storage()) for m in (pair.net, pair.served)]
    pair.net.half()
    pair.served.half()
    assert [storage.expired() for storage in storages] == [True, True]


def test_a_fetch_that_fails_halfway_leaves_the_old_version(pair, monkeypatch, tmp_path):
    old = bits(pair.net)
    pair.net.load_state_dict(policy(2).state_dict())
    pair.publisher.publish()
    with monkeypatch.context() as patch:
        patch.setattr(_spool, "_MOST_IN_MEMORY", 1 << 20)
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        with pytest.raises(stepwell.Error, match="TMPDIR"):
            pair.subscriber.update()
    assert pair.subscriber.apply() == 1
    assert_holds(pair.served, old)
    assert pair.subscriber.update() == 2
    assert_holds(pair.served, pair.net)


def test_ctrl_c_in_an_apply_takes_effect_once_the_module_is_whole(pair, monkeypatch):
    write_at = _download.Elements.write_at

    def interrupted(*arguments):
        monkeypatch.undo()
        write_at(*arguments)
        raise KeyboardInterrupt

    pair.step()
    monkeypatch.setattr(_download.Elements, "write_at", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pair.subscriber.update()
    assert pair.subscriber.version == 2
    assert_holds(pair.served, pair.net)


def test_a_large_download_waits_in_a_file(publisher, subscriber, monkeypatch):
    monkeypatch.setattr(_spool, "_MOST_IN_MEMORY", 1 << 20)
    net, served = holding(w=torch.arange(2 << 20)), holding(w=torch.zeros(2 << 20, dtype=int))
    publisher(net).publish()
    following = subscriber(served)
    tracemalloc.start()
    try:
        following.fetch()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < net.w.nbytes / 4
    following.apply()
    assert_holds(served, net)


def test_every_type_keeps_every_bit(new_pair):
    random = np.random.default_rng(0)

    def draw(dtype):
        drawn = random.integers(2 if dtype == torch.bool else 256, size=4000, dtype=np.uint8)
        return torch.from_numpy(drawn).view(dtype)

    def make():
        tensors = {code: draw(dtype) for code, dtype in TYPES.items()}
        return holding(scalar=torch.tensor(random.random()), empty=torch.ones(0, 3), **tensors)

    pair = new_pair(make(), make())
    assert_holds(pair.served, pair.net)
    for code in TYPES:
        pair.net.get_buffer(code).view(torch.uint8)[::997] ^= 1
    assert pair.publisher.publish() == pair.subscriber.update()
    assert_holds(pair.served, pair.net)


def test_strides_may_differ_on_the_two_sides(new_pair, relay):
    def make(seed):
        return seeded(lambda: nn.Sequential(nn.Conv2d(300, 110, 3), nn.Linear(300_000, 2)), seed)

    net, served = make(0), make(1).to(memory_format=torch.channels_last)
    for each in (net[0], served[1]):
        each.weight.data = each.weight.data.transpose(0, 1).contiguous().transpose(0, 1)
    strides = [param.stride() for param in served.parameters()]
    pair = new_pair(net, served)
    assert_holds(served, net)
    pair.step(every=1009)
    relay.take()
    pair.subscriber.update()
    assert relay.take() < size_of(net) / 20
    assert_holds(served, net)
    assert [param.stride() for param in served.parameters()] == strides


@pytest.mark.parametrize("made_there", [False, True])
def test_inference_mode_and_the_default_device_do_not_matter(new_pair, made_there):
    with torch.inference_mode(made_there):
        served = policy(1)
    net = policy()
    with torch.inference_mode(not made_there), torch.device("meta"):
        pair = new_pair(net, served)
        assert pair.step() == pair.subscriber.update()
    assert_holds(served, net)


def test_autograd_refuses_a_graph_of_the_old_weights(new_pair):
    pair = new_pair(mlp(), mlp(1))
    loss = pair.served(torch.ones(4)).sum()
    pair.step()
    pair.subscriber.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_module_of_wider_floats_gets_deltas(new_pair, relay):
    pair = new_pair(policy(), policy(1, torch.float32))
    pair.step()
    relay.take()
    pair.subscriber.update()
    assert relay.take() < size_of(pair.net) / 20
    assert_holds(pair.served, bits(pair.net, torch.float32))


def test_a_module_of_narrower_floats_gets_rounded_values_and_one_warning(new_pair):
    with pytest.warns(UserWarning, match=r"'embed\.weight'.*dtype=torch\.bfloat16") as warned:
        pair = new_pair(policy(dtype=torch.float32), policy(1))
        assert pair.step() == pair.subscriber.update()
    assert [each.filename for each in warned] == [__file__]
    assert_holds(pair.served, bits(pair.net, torch.bfloat16))


def test_a_module_need_not_tie_what_the_model_does(new_pair):
    pair = new_pair(policy(), policy(1, tied=False))
    pair.served.head.weight.data[0, 0] = 3
    assert pair.step() == pair.subscriber.update()
    assert_holds(pair.served, pair.net)


def test_a_module_may_tie_tensors_only_while_they_are_equal(new_pair):
    net = policy(tied=False)
    net.head.load_state_dict(net.embed.state_dict())
    pair = new_pair(net, policy(1))
    assert pair.step() == pair.subscriber.update()
    old = bits(net)
    nudge(net.head)
    pair.publisher.publish()
    with pytest.raises(stepwell.InvalidArgument, match=r"ties \['embed.weight', 'head.weight'\]"):
        pair.subscriber.update()
    assert_holds(pair.served, old)


@pytest.mark.parametrize(
    ("others", "error"),
    [
        ({}, "the module lacks the model's 'b'"),
        ({"b": torch.ones(2), "c": torch.ones(1)}, "the model lacks the module's 'c'"),
        ({"b": torch.ones(1, 2)}, r"'b' has shape \[1, 2\] in the module, and \[2\] in the model"),
        ({"b": torch.ones(2).int()}, "'b' is torch.int32 in the module, and torch.float32 in"),
        ({"b": torch.ones(2).to(torch.float8_e5m2)}, "'b' is torch.float8_e5m2"),
        ({"b": torch.ones(1).expand(2)}, "'b' is expanded"),
    ],
)
def test_a_mismatch_is_named_before_anything_is_written(publisher, subscriber, others, error):
    publisher(holding(a=torch.zeros(2), b=torch.zeros(2))).publish()
    served = holding(a=torch.ones(2), **others)
    before = bits(served)
    with pytest.raises(stepwell.InvalidArgument, match=error):
        subscriber(served).update()
    assert_holds(served, before)


def test_a_module_goes_on_once_it_has_the_models_new_tensors(new_pair):
    pair = new_pair(mlp(), mlp(1))
    del pair.net[2]
    pair.step()
    with pytest.raises(stepwell.InvalidArgument, match=r"'2\.weight', '2\.bias'"):
        pair.subscriber.update()
    del pair.served[2]
    assert pair.subscriber.update() == 2
    assert_holds(pair.served, pair.net)


class WithExtraState(nn.Linear):
    notes = ()

    def get_extra_state(self):
        return {"notes": self.notes}

    def set_extra_state(self, state):
        self.notes = state["notes"]


def test_extra_state_is_part_of_a_version(new_pair):
    pair = new_pair(WithExtraState(2, 2), WithExtraState(2, 2))
    for notes in (("one" * 99,), ("two" * 99,), ("a", torch.float16)):
        pair.net.notes = notes
        assert pair.step() == pair.subscriber.update()
        assert pair.served.notes == notes
        assert pair.served.weight.equal(pair.net.weight)


def test_a_restore_is_followed(pair, client, name):
    old = bits(pair.net)
    client.checkpoint(name, "good")
    assert pair.step() == pair.subscriber.update()
    client.restore(name, "good")
    assert pair.subscriber.update() == 1
    assert_holds(pair.served, old)


def test_a_model_on_three_shards_is_followed(three_shards, name):
    options = {"name": name, "address": three_shards.address}
    sides = (functools.partial(side, **options) for side in (Publisher, Subscriber))
    pair = Pair(*sides, policy(dtype=torch.float32), policy(1, torch.float32))
    assert pair.step() == pair.subscriber.update()
    assert_holds(pair.served, pair.net)
    pair.served.embed.weight.data[::1000] = 3
    assert pair.step() == pair.subscriber.update()
    assert_holds(pair.served, pair.net)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_trained_model_is_followed_in_the_modules_type(server, name, subscriber, relay, dtype):
    net, served = policy(dtype=torch.float32), policy(1, dtype)
    following = subscriber(served)

    def loss(net, step, worker):
        return net.norm(net.embed(torch.arange(step, step + 3))).sin().sum()

    with RemoteOptimizer(net, sgd(net), name, address=server.address) as optimizer:
        assert following.update() == 0
        assert relay.take() < 1.1 * size_of(served)
        for step in (1, 2):
            train(net, optimizer, [step], loss=loss)
            assert following.update() == step
            assert relay.take() < size_of(served) / 20
            assert_holds(served, bits(net, dtype))
        assert not following.finished
    assert following.update() == 2
    assert following.finished


def test_a_trained_models_frozen_tensors_and_extra_state_come_too(server, name, subscriber, relay):
    def make(seed):
        frozen = seeded(lambda: nn.Linear(4, 40_000), seed).requires_grad_(False)
        return nn.Sequential(frozen, seeded(lambda: WithExtraState(40_000, 2), seed))

    net, served = make(0), make(1)
    following = subscriber(served)
    with RemoteOptimizer(net, sgd(net[1]), name, address=server.address) as optimizer:
        following.update()
        for step in (1, 2):
            net[1].notes = (step,)
            train(net, optimizer, [step])
            relay.take()
            assert following.update() == step
            assert (relay.take() > net[0].weight.nbytes) == (step == 2)
            assert all(map(torch.equal, served.parameters(), net.parameters()))
            assert served[1].notes == (step,)
            served[0].weight.data[0] = 3


def test_a_model_with_tables_is_left_to_attach(client, name, subscriber):
    table = stepwell.Table(2, stepwell.SGD(lr=1))
    client.open(name, tables={"users": table}).close()
    with pytest.raises(stepwell.InvalidArgument, match=r"'users' is a table.*attach"):
        subscriber(mlp()).update()
