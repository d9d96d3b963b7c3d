"""Publishes distilgpt2 as it is fine-tuned, and measures what a subscriber gets and how soon."""

import copy
import dataclasses
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from torch import nn

import stepwell
from bench.network import shaped_link, socket_bytes
from bench.peers import delta_codecs
from bench.servers import metric, running_server
from bench.workloads import Result, seconds_of
from stepwell.torch import Publisher, Subscriber

#: The workloads are learning rates, each with its steps. The last step is the one that is measured.
RATES = {"1e-6": 4, "3e-6": 12, "1e-5": 4, "1e-4": 4, "1e-3": 4}
USUAL = "3e-6"
SLOW, SLOW_WHOLE = "deltas/100mbit", "deltas/100mbit/whole"
FAST, FAST_WHOLE = "deltas/loopback", "deltas/loopback/whole"
PUBLISH, APPLY, CROWD = "deltas/loopback/publish", "deltas/loopback/apply", "deltas/crowd"
TIMES = {
    SLOW: "100 Mbit/s: an update",
    SLOW_WHOLE: "100 Mbit/s: the whole model",
    FAST: "Loopback: an update",
    APPLY: "Loopback: the `apply` in that",
    FAST_WHOLE: "Loopback: the whole model",
    PUBLISH: "Loopback: `publish`",
}
SUBSCRIBERS = 32
#: Names in `Result.counts`. All of `SIZES` are bytes for each changed weight.
CHANGED, RECEIVED, UPLOADED = "% changed", "Stepwell, received", "Stepwell, uploaded"
_PEERS = {
    "XOR with zstd": delta_codecs.xor_with_zstd,
    "Positions and values": delta_codecs.positions_and_values,
}
SIZES = (RECEIVED, UPLOADED, *_PEERS)
FOR_ONE, FOR_ALL = "spans encoded for one subscriber", f"spans encoded for {SUBSCRIBERS}"

_PRETRAINED, _NAME = "distilbert/distilgpt2", "policy"
_BATCH, _TOKENS = 4, 64
_REPEATS = 7

#: A bf16 module before a step, and one after it.
Step = tuple[nn.Module, nn.Module]


class _Feed:
    """A publisher and a subscriber on one server, each with a module of its own."""

    def __init__(self, server: stepwell.Server, like: nn.Module) -> None:
        self.address = server.address
        self._source, self._served = copy.deepcopy(like), copy.deepcopy(like)
        self._publisher = Publisher(self._source, _NAME, address=self.address)
        self.subscriber = Subscriber(self._served, _NAME, address=self.address)

    def publish(self, module: nn.Module) -> float:
        """Returns the seconds that it takes, as the next two do."""
        self._source.load_state_dict(module.state_dict())
        return seconds_of(self._publisher.publish)

    def update(self) -> float:
        seconds = seconds_of(self.subscriber.update)
        self.check()
        return seconds

    def update_whole(self) -> float:
        """A new subscriber takes the place of the old one."""
        self.subscriber = Subscriber(self._served, _NAME, address=self.address)
        return self.update()

    def check(self) -> None:
        _check(self._served, self._source)


def download() -> None:
    """Puts distilgpt2 in Hugging Face's cache, since `measure` has no network."""
    transformers.AutoTokenizer.from_pretrained(_PRETRAINED)
    transformers.AutoModelForCausalLM.from_pretrained(_PRETRAINED)


def measure() -> Iterator[Result]:
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(
        _PRETRAINED, local_files_only=True
    )
    start = _as_served(pretrained)
    with shaped_link("100mbit") as link, running_server(link) as far, running_server() as near:
        slow, fast = _Feed(far, start), _Feed(near, start)
        slow.publish(start)
        yield Result.of_timed(SLOW_WHOLE, USUAL, [slow.update()])
        for rate, steps in RATES.items():
            step = _fine_tune(copy.deepcopy(pretrained), float(rate), steps)
            yield _on_a_slow_link(slow, rate, step)
            yield from _on_loopback(fast, rate, step)
            if rate == USUAL:
                yield _crowd(step)


def _fine_tune(net: nn.Module, rate: float, steps: int) -> Step:
    """With float32 masters, on Python's own documentation. Returns the last step."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_PRETRAINED, local_files_only=True)
    tokens = torch.tensor(tokenizer.encode(" ".join(topics.values()), verbose=False))
    *batches, last = tokens[: steps * _BATCH * _TOKENS].view(steps, _BATCH, _TOKENS)
    optimizer = torch.optim.AdamW(net.train().parameters(), lr=rate, fused=True)

    def learn(ids: torch.Tensor) -> None:
        net(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for ids in batches:
        learn(ids)
    before = _as_served(net)
    learn(last)
    return before, _as_served(net)


def _on_a_slow_link(feed: _Feed, rate: str, step: Step) -> Result:
    """Stepwell's bytes are those that the kernel counts on the sockets."""
    before, after = step
    feed.publish(before)
    feed.update()
    sent, _ = socket_bytes(feed.address)
    feed.publish(after)
    sent_since, received = socket_bytes(feed.address)
    seconds = feed.update()
    sizes = {RECEIVED: socket_bytes(feed.address)[1] - received, UPLOADED: sent_since - sent}

    pairs = list(zip(_bits(before), _bits(after), strict=True))
    sizes |= {label: sum(itertools.starmap(size, pairs)) for label, size in _PEERS.items()}
    changed = sum(int(np.count_nonzero(old != new)) for old, new in pairs)
    counts = {label: size / changed for label, size in sizes.items()}
    counts[CHANGED] = 100 * changed / sum(old.size for old, _ in pairs)
    return dataclasses.replace(Result.of_timed(SLOW, rate, [seconds]), counts=counts)


def _on_loopback(feed: _Feed, rate: str, step: Step) -> Iterator[Result]:
    """Goes back and forth over the step, so that an update and the whole each follow a publish."""
    before, after = step
    seconds: dict[str, list[float]] = {PUBLISH: [], FAST: [], APPLY: [], FAST_WHOLE: []}
    for _ in range(_REPEATS):
        feed.publish(before)
        seconds[FAST_WHOLE].append(feed.update_whole())
        seconds[PUBLISH].append(feed.publish(after))
        fetching, applying = seconds_of(feed.subscriber.fetch), seconds_of(feed.subscriber.apply)
        feed.check()
        seconds[FAST].append(fetching + applying)
        seconds[APPLY].append(applying)
    yield from (Result.of_timed(system, rate, each) for system, each in seconds.items())


def _crowd(step: Step) -> Result:
    """Of one of the model's six blocks, since every subscriber has a copy in this process."""
    before, after = (net.get_submodule("transformer.h.0") for net in step)
    counts = {}
    for label, count in ((FOR_ONE, 1), (FOR_ALL, SUBSCRIBERS)):
        with running_server() as server, ThreadPoolExecutor(count) as threads:
            feed, modules = _Feed(server, before), [copy.deepcopy(before) for _ in range(count)]
            subscribers = [Subscriber(each, _NAME, address=server.address) for each in modules]
            for module in before, after:
                feed.publish(module)
                start = time.perf_counter()
                list(threads.map(Subscriber.update, subscribers))
                seconds = time.perf_counter() - start
            for module in modules:
                _check(module, after)
            counts[label] = metric(server, "stepwell_delta_encodings_total")
    return dataclasses.replace(Result.of_timed(CROWD, USUAL, [seconds]), counts=counts)


def _as_served(net: nn.Module) -> nn.Module:
    return copy.deepcopy(net).bfloat16()


def _bits(net: nn.Module) -> list[delta_codecs.Bits]:
    return [each.detach().view(torch.uint16).numpy().ravel() for each in net.parameters()]


def _check(served: nn.Module, published: nn.Module) -> None:
    if not all(map(np.array_equal, _bits(served), _bits(published))):
        raise RuntimeError("a subscriber's weights are wrong")
