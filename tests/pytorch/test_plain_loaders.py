"""A loop over a plain DataLoader resumes to the same bits, or is refused before it trains."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

import stepwell
from stepwell.torch import DiLoCo, RemoteOptimizer
from tests.pytorch.resuming import STEPS, Killed, start
from tests.pytorch.test_tracking import Holder
from tests.pytorch.training import assert_same_bits, batch

BATCHES, EPOCHS = 3, 3
DATA = TensorDataset(*batch(0))


def loader_of(data=DATA, **options):
    """It has a generator of its own, so that beginning an epoch leaves dropout alone."""
    return DataLoader(data, 2, **{"generator": torch.Generator()} | options)


def learn(net, optimizer, *batches):
    optimizer.zero_grad()
    for inputs, targets in batches:
        nn.functional.mse_loss(net(inputs), targets).backward()
    optimizer.step()


def from_the_top(net, optimizer, **options):
    loader = loader_of(**options)
    for _ in range(EPOCHS):
        for each in loader:
            learn(net, optimizer, each)


def from_the_epoch(net, optimizer):
    for _ in range(optimizer.global_step // BATCHES, EPOCHS):
        for each in loader_of():
            learn(net, optimizer, each)


def skipping(net, optimizer, loader=None, first=None):
    loader = loader or loader_of(sampler=DistributedSampler(DATA, 1, 0))
    first = optimizer.global_step if first is None else first
    for epoch in range(first // BATCHES, EPOCHS):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for step, each in enumerate(loader, epoch * BATCHES):
            if step >= first:
                learn(net, optimizer, each)


def shuffling_anew(net, optimizer):
    skipping(net, optimizer, loader_of(shuffle=True, generator=None))


@pytest.fixture
def killed(wrap):
    def killed(script, stop, wrap=wrap):
        with pytest.raises(Killed):
            script(*start(wrap, stop))
        return start(wrap, None)

    return killed


@pytest.mark.parametrize(
    ("script", "stop", "fault"),
    [
        (from_the_top, 2, "batch 2 of 3.*first batch"),
        (from_the_top, 4, "batch 1 of 3.*first batch"),
        (functools.partial(from_the_top, shuffle=True), 5, "batch 2 of 3.*first batch"),
        (from_the_epoch, 5, "batch 2 of 3.*first batch"),
        (from_the_epoch, 6, "batch 3 of 3.*first batch"),
        (shuffling_anew, 5, "batch 2 of 3.*another order"),
    ],
)
def test_a_loader_that_has_lost_its_place_is_refused(killed, client, name, script, stop, fault):
    net, optimizer = killed(script, stop)
    with pytest.raises(stepwell.InvalidArgument, match=f"{fault}.*StatefulDataLoader"):
        script(net, optimizer)
    with pytest.raises(stepwell.InvalidArgument, match=fault):
        optimizer.step()
    assert client.read(name).global_step == stop


def test_a_loader_with_persistent_workers_is_judged_too(killed):
    loader = loader_of(num_workers=1, persistent_workers=True, multiprocessing_context="fork")

    def script(net, optimizer):
        for each in itertools.chain.from_iterable([loader] * EPOCHS):
            learn(net, optimizer, each)

    try:
        with pytest.raises(stepwell.InvalidArgument, match="batch 2 of 3"):
            script(*killed(script, 5))
    finally:
        loader._iterator._shutdown_workers()


def test_a_refused_job_ends_on_the_same_bits_once_its_loop_skips(killed, wrap, server, new_name):
    with pytest.raises(stepwell.InvalidArgument):
        from_the_top(*killed(from_the_top, 5))
    net, optimizer = start(wrap, None)
    skipping(net, optimizer, loader_of())
    undisturbed = functools.partial(RemoteOptimizer, name=new_name(), address=server.address)
    reference, optimizer = start(undisturbed, None)
    from_the_top(reference, optimizer)
    assert_same_bits(net, reference)


def test_a_diloco_site_is_judged_too(server, name):
    def run(script, steps):
        net = nn.Linear(4, 2)
        inner, outer = torch.optim.SGD(net.parameters()), stepwell.SGD(lr=1)
        optimizer = DiLoCo(net, inner, name, outer=outer, every=2, address=server.address)
        for each in itertools.islice(script(optimizer), steps):
            learn(net, optimizer, each)
        return optimizer.global_step

    def skips(optimizer):
        return itertools.islice(loader_of(longer), 2 * optimizer.global_step, None)

    longer = torch.utils.data.ConcatDataset([DATA] * 3)
    run(skips, 5)
    with pytest.raises(stepwell.InvalidArgument, match="batch 4 of 9"):
        run(lambda optimizer: loader_of(longer), 5)
    assert run(skips, 4) == 3


class Moved(Dataset):
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        return DATA[(self.first + index) % len(DATA)]


class Drawn(Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.randn(4), torch.randn(2)


@pytest.mark.parametrize(
    "loader_from",
    [
        lambda step: loader_of(Subset(Moved(0), range(2 * step, 2 * STEPS))),
        lambda step: loader_of(Subset(Moved(0), [(2 * step + at) % 18 for at in range(18)])),
        lambda step: loader_of(Moved(0), sampler=range(2 * step, 2 * step + 2 * STEPS)),
        lambda step: loader_of(Moved(2 * step)),
        lambda step: loader_of(Drawn()),
    ],
    ids=["the rest", "rotated", "own sampler", "moved", "drawn"],
)
def test_a_loader_that_begins_at_the_loops_place_resumes(assert_resumes, loader_from):
    def script(net, optimizer):
        first = optimizer.global_step
        for each in itertools.islice(loader_from(first), STEPS - first):
            learn(net, optimizer, each)

    assert_resumes(script, stops=[1, 2, 5])


def test_a_loop_that_skips_to_its_place_resumes(assert_resumes):
    assert_resumes(skipping)


def test_a_loop_that_keeps_its_own_count_resumes(assert_resumes):
    def script(net, optimizer):
        count, idle = Holder(0), iter(loader_of(Moved(0)))
        next(idle)
        optimizer.track(count=count)
        loader = loader_of(Moved(1))  # Its epochs are cut short.
        for epoch in range(count.value // BATCHES, EPOCHS):
            for step, each in enumerate(itertools.islice(loader, BATCHES), epoch * BATCHES):
                if step >= count.value:
                    count.value += 1
                    learn(net, optimizer, each)

    assert_resumes(script, stops=range(1, STEPS))


def test_a_misplaced_batch_that_is_only_repeated_does_no_harm(assert_resumes):
    def script(net, optimizer):
        batches = iter(loader_of(Moved(0)))
        while optimizer.global_step < STEPS:
            learn(net, optimizer, next(batches))

    assert_resumes(script, stops=[STEPS])


def test_a_new_pass_may_follow_a_close_or_the_end_of_an_epoch(wrap):
    for batches, closes in [(2, True), (BATCHES, False), (1, True)]:
        net, optimizer = start(wrap, None)
        for each in itertools.islice(loader_of(), batches):
            learn(net, optimizer, each)
        if closes:
            optimizer.close()
    assert optimizer.global_step == 6


def test_outside_sync_a_loader_may_start_again(killed, wrap):
    elastic = functools.partial(wrap, mode=stepwell.Elastic(1, grace=0), worker="a")
    net, optimizer = killed(from_the_top, 2, elastic)
    from_the_top(net, optimizer)
    assert optimizer.global_step == 2 + STEPS
