"""Trains a small policy by reinforcement, and publishes it to two generating processes.

    python examples/pytorch/publish_policy.py

The policy learns to count. The trainer has float32 weights, and publishes them as bf16 after each
step. One generator starts with the trainer, and the other once half of the versions are out. The
script starts its own server, and exits with 0 if every version that was served had exactly the
published bits, and the late generator began with the newest.
"""

import argparse
import hashlib
import multiprocessing
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
from torch import nn

import stepwell.torch

NAME = "policy"
DIGITS, WIDTH, LENGTH, BATCH = 10, 128, 12, 64


def make_policy() -> nn.Module:
    """Gives the logits of the next digit."""
    layers = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, DIGITS)
    return nn.Sequential(nn.Embedding(DIGITS, WIDTH), *layers)


def digest(policy: nn.Module) -> str:
    """Of its weights as bf16."""
    weights = nn.utils.parameters_to_vector(policy.parameters()).detach().bfloat16()
    return hashlib.sha256(weights.view(torch.uint8).numpy().tobytes()).hexdigest()


def train(policy: nn.Module, steps: int) -> Iterator[None]:
    """Yields after each step of REINFORCE, which rewards a digit that is one above the last."""
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    for _ in range(steps):
        digits = torch.randint(DIGITS, [BATCH])
        logits = policy(digits)
        chosen = torch.multinomial(logits.softmax(1), 1)[:, 0]
        rewards = (chosen == (digits + 1) % DIGITS).float()
        surprise = nn.functional.cross_entropy(logits, chosen, reduction="none")
        optimizer.zero_grad()
        torch.autograd.backward((surprise * (rewards - rewards.mean())).mean())
        optimizer.step()
        yield


@torch.inference_mode()
def generate(policy: nn.Module) -> str:
    digits = [0]
    while len(digits) < LENGTH:
        digits.append(int(policy(torch.tensor(digits[-1])).argmax()))
    return "".join(map(str, digits))


def serve(address: str, last: int, samples: Connection) -> None:
    """A generating process. It sends a sample for each version that it loads, up to `last`."""
    policy = make_policy().bfloat16()
    subscriber = stepwell.torch.Subscriber(policy, name=NAME, address=address)
    while subscriber.version != last:
        version = subscriber.update()  # It skips any that came out while it was generating.
        samples.send((version, generate(policy), digest(policy)))


class Generator:
    """Starts a generating process, and collects its samples."""

    def __init__(self, address: str, last: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._samples, sender = spawn.Pipe(duplex=False)
        self.process = spawn.Process(target=serve, args=(address, last, sender), daemon=True)
        self.process.start()
        sender.close()  # So that `wait_for` raises if the process dies.
        self.texts: dict[int, str] = {}  # By version, as are the digests.
        self.digests: dict[int, str] = {}

    def wait_for(self, version: int) -> None:
        while version not in self.texts:
            served, self.texts[served], self.digests[served] = self._samples.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes a policy to two generators.")
    parser.add_argument("--steps", type=int, default=60, help="one version each (%(default)s)")
    if (steps := parser.parse_args().steps) < 2:
        parser.error("--steps must be at least 2")

    torch.manual_seed(0)
    policy, published, halfway = make_policy(), {}, steps // 2
    with stepwell.serve() as server:
        address = server.address
        publisher = stepwell.torch.Publisher(policy, NAME, address=address, dtype=torch.bfloat16)
        generators = {"early": Generator(address, steps)}
        for _ in train(policy, steps):
            version = publisher.publish()
            published[version] = digest(policy)
            if version == halfway:
                generators["late"] = Generator(address, steps)
            # A real trainer would not wait. This one would be done before a generator had started.
            if version in (1, halfway, steps):
                for generator in generators.values():
                    generator.wait_for(version)
        for generator in generators.values():
            generator.process.join()

    for name, generator in generators.items():
        print(f"The {name} generator served {len(generator.texts)} versions:")
        for version in sorted(generator.texts.keys() & {1, halfway, steps}):
            print(f"  version {version:3}: {generator.texts[version]}")
    checks = {
        "every version that was served had the published bits": all(
            generator.digests.items() <= published.items() for generator in generators.values()
        ),
        "the late generator began with the newest": min(generators["late"].texts) == halfway,
    }
    for claim, holds in checks.items():
        print("ok" if holds else "FAILED", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
