"""stepwell.torch.attach: a module that serves a model and follows its training."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import Embedding, EmbeddingBag, RemoteOptimizer
from tests.python.waiting import eventually, timing_out
from tests.pytorch.training import assert_same_bits, mlp, seeded, sgd, train

IDS = torch.arange(12).view(6, 2)


class Mixed(nn.Module):
    """It has every kind of value that a model can."""

    def __init__(self):
        super().__init__()
        self.sparse, self.table = nn.Embedding(20, 4, sparse=True), EmbeddingBag(4)
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("wide", torch.rand(3, dtype=torch.float64))
        self.passes = 0

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]

    def forward(self, ids):
        if self.training:
            self.passes += 1
            self.wide += 0.1
        rows = self.norm(self.sparse(ids).sum(1) + self.table(ids))
        return self.second(self.first(self.frozen(rows))) * self.wide.sum().float() + self.passes


def learn(net, optimizer, steps):
    train(net.train(), optimizer, steps, loss=lambda net, step, _: net(IDS + step).sin().mean())
    return net.eval()(IDS)


@pytest.fixture
def attach(server, name):
    def attach(net, **options):
        return stepwell.torch.attach(net, name, **{"address": server.address} | options)

    return attach


@pytest.fixture
def trainer(wrap):
    net = seeded(Mixed)
    return net, wrap(net, sgd(net))


@pytest.mark.parametrize("sharded", [False, True])
def test_each_forward_pass_has_the_latest_step(wrap, attach, server, three_shards, name, sharded):
    options = {"address": (three_shards if sharded else server).address}
    trained, net = seeded(Mixed), seeded(Mixed, 1).eval()
    optimizer = wrap(trained, sgd(trained), **options)
    served = attach(net, **options)
    assert_same_bits(net, trained)
    for steps in ([0], [], [1, 2, 3]):
        expected = learn(trained, optimizer, steps)
        with torch.inference_mode():
            assert torch.equal(net(IDS), expected)
        assert_same_bits(net, trained)
    assert served.global_step == 4
    status = stepwell.connect(options["address"]).status(name)
    assert [worker.name for worker in status.models[name].workers] == ["0"]


def test_it_follows_what_is_committed_between_steps(attach, trainer):
    trained, optimizer = trainer
    attach(net := Mixed().eval())
    trained.frozen.bias.add_(1)
    trained.first.bias.data.add_(1)
    optimizer.close()
    assert torch.equal(net.forward(IDS), trained.eval()(IDS))


def test_it_follows_a_restore_and_a_checkpoint_stays_as_it_was(attach, trainer, client, name):
    early = learn(*trainer, range(2))
    client.checkpoint(name, "early")
    late = learn(*trainer, range(2, 5))
    live, kept = Mixed().eval(), Mixed().eval()
    served = attach(live)
    assert attach(kept, checkpoint="early").global_step == 2
    assert torch.equal(kept(IDS), early)
    assert torch.equal(live(IDS), late)
    generation = served.generation
    client.restore(name, "early")
    assert torch.equal(live(IDS), early)
    assert served.generation != generation


@pytest.mark.parametrize("max_age", [3600, None])
def test_a_module_may_be_allowed_to_lag(wrap, attach, max_age):
    trained, net = mlp(), mlp(1)
    optimizer = wrap(trained, sgd(trained))
    served = attach(net, max_age=max_age)
    train(trained, optimizer, range(2))
    net(torch.ones(4))
    assert served.global_step == 0
    served.pull()
    assert_same_bits(net, trained)


def test_a_hold_a_copy_and_a_detached_module_keep_their_step(wrap, attach):
    trained, net, inputs = mlp(), mlp(1), torch.ones(4)
    optimizer = wrap(trained, sgd(trained))
    served, first = attach(net), trained(inputs)
    with served.hold():
        copied = copy.deepcopy(net)
        train(trained, optimizer, [0])
        assert torch.equal(net(inputs), first)
        with pytest.raises(stepwell.InvalidArgument, match="inside hold"):
            served.pull()
    assert torch.equal(second := net(inputs), trained(inputs))
    assert torch.equal(copied(inputs), first)
    served.detach()
    train(trained, optimizer, [1])
    assert torch.equal(net(inputs), second)


class Twins(nn.Module):
    """Each step takes 1 from both. It stops between them, for as long as it is told to."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.zeros(1 << 16)) for _ in "ab")

    def forward(self, pause=lambda: None):
        first = self.a.clone()
        pause()
        return torch.cat([first, self.b])


def count(trained, optimizer):
    train(trained, optimizer, [0], loss=lambda *_: trained().sum())


def test_threads_never_see_two_steps_at_once_nor_an_old_one(wrap, attach):
    trained, net, landed = Twins(), Twins(), [0]
    optimizer = wrap(trained, optim.SGD(trained.parameters(), lr=1))
    attach(net)

    def serve(_):
        while (least := landed[-1]) is not None:
            with torch.no_grad():
                low, high = net().aminmax()
            assert low == high <= -least

    with ThreadPoolExecutor(3) as pool:
        threads = pool.map(serve, range(3))
        try:
            for step in range(1, 30):
                count(trained, optimizer)
                landed.append(step)
        finally:
            landed.append(None)
        list(threads)


def test_passes_overlap_and_an_update_waits_for_them(wrap, attach):
    trained, net = Twins(), Twins()
    optimizer = wrap(trained, optim.SGD(trained.parameters(), lr=1))
    served, both = attach(net), threading.Barrier(3, timeout=60)

    def pause():
        both.wait()
        both.wait()

    with ThreadPoolExecutor(3) as pool:
        early = [pool.submit(net, pause) for _ in range(2)]
        both.wait()
        count(trained, optimizer)
        late = pool.submit(net)
        eventually(lambda: served._left._waiters)
        both.wait()
        assert [each.result().unique().item() for each in (*early, late)] == [0, 0, -1]


def test_an_interrupted_pass_holds_nothing_up(wrap, attach):
    def interrupt():
        raise KeyboardInterrupt

    trained, net = Twins(), Twins()
    optimizer = wrap(trained, optim.SGD(trained.parameters(), lr=1))
    attach(net)
    with pytest.raises(KeyboardInterrupt):
        net(interrupt)
    count(trained, optimizer)
    assert net().unique().item() == -1


@pytest.mark.parametrize(
    "dress",
    [lambda net: torch.compile(net, backend="eager"), torch.jit.script],
    ids=["compiled", "scripted"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_compiled_module_follows(wrap, attach, dress):
    trained, net, inputs = mlp(), dress(mlp(1)), torch.ones(4)
    optimizer = wrap(trained, sgd(trained))
    attach(net)
    for step in range(2):
        train(trained, optimizer, [step])
        assert torch.equal(net(inputs), trained(inputs))


def test_a_module_that_is_compiled_afterwards_follows(attach, trainer):
    attach(net := Mixed().eval())
    compiled = torch.compile(net, backend="eager")
    for step in range(2):
        expected = learn(*trainer, [step])
        assert torch.equal(compiled(IDS), expected)


def test_it_rides_out_a_restart_and_raises_rather_than_serve_an_old_step(
    wrap, attach, mortal_server
):
    server, trained, net = mortal_server(), seeded(Mixed), Mixed().eval()
    optimizer = wrap(trained, sgd(trained), address=server.address)
    served = attach(net, address=server.address)
    expected = learn(trained, optimizer, range(2))
    server.kill()
    with timing_out(served._copy.view):
        net(IDS)
    server.start()
    assert torch.equal(net(IDS), expected)


@pytest.mark.parametrize(
    ("part", "other", "problem"),
    [
        ("norm", nn.BatchNorm1d(5), r"'norm\.weight'.* does not match"),
        ("frozen", nn.Linear(4, 5), r"'frozen\.\w+' has shape"),
        ("table", EmbeddingBag(5), r"'table\.weight' does not match.* width 4"),
        ("table", nn.EmbeddingBag(9, 4), r"'table\.weight' does not match.* any number of rows"),
        ("sparse", nn.Embedding(21, 4), r"'sparse\.weight' does not match.* 20 rows"),
        ("second", nn.Linear(4, 4), r"model lacks the module's \['second\.weight'\]"),
        ("extra", Embedding(4), r"model lacks the module's \['extra\.weight'\]"),
        ("extra", nn.PReLU(), r"model lacks the module's \['extra\.weight'\]"),
        ("table", nn.Identity(), r"module lacks the model's \['table\.weight'\]"),
        ("frozen", nn.Linear(4, 4, False), r"module lacks the model's \['frozen\.bias'\]"),
    ],
)
def test_a_mismatch_is_refused_by_name(attach, trainer, part, other, problem):
    setattr(net := Mixed(), part, other)
    with pytest.raises(stepwell.InvalidArgument, match=problem):
        attach(net)


def test_other_mistakes_name_their_cause(attach, trainer, server):
    with pytest.raises(stepwell.InvalidArgument, match=r"'table\.weight' is being trained"):
        attach(trainer[0])
    with pytest.raises(stepwell.InvalidArgument, match="max_age"):
        attach(Mixed(), max_age=-1)
    with pytest.raises(stepwell.NotFound, match="absent"):
        stepwell.torch.attach(Mixed(), "absent", address=server.address)


def test_two_models_serve_one_module_that_two_optimizers_train(server, name):
    trained, net, inputs = mlp(), mlp(1), torch.ones(4)
    optimizers = [
        RemoteOptimizer(trained, sgd(trained[at]), f"{name}-{at}", address=server.address)
        for at in (0, 2)
    ]
    for at in (0, 2):
        stepwell.torch.attach(net, f"{name}-{at}", address=server.address, strict=False)
    for _ in range(2):
        trained(inputs).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(net(inputs), trained(inputs))


def test_a_model_may_grow_while_it_is_served_but_not_lose_a_part(wrap, attach, client, name):
    trained, net = (nn.Sequential(Embedding(4), nn.Linear(4, 2)) for _ in range(2))
    wrap(trained, sgd(trained)).close()
    attach(net)
    with client.open(name) as model:
        model.add({"more": torch.ones(2)}, tables={"new": stepwell.Table(2)})
        assert torch.equal(net(IDS), trained(IDS))
        model.drop_table("0.weight")
    with pytest.raises(stepwell.InvalidArgument, match=r"lacks the module's \['0\.weight'\]"):
        net(IDS)
