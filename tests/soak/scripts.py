"""Generated PyTorch scripts give DDP's result or a named error, and the same bits after a kill."""

import sys

from tests.differential.harness import Harness
from tests.differential.parts import draw

SCRIPTS = 1000


def run(folder, seed, short):
    """Goes on after a failure, since one run may show several."""
    seeds = range(seed * SCRIPTS, seed * SCRIPTS + (5 if short else SCRIPTS))
    failed = []
    with Harness(folder) as harness:
        for parts in map(draw, seeds):
            if failure := harness.failure_of(parts):
                print(failure, file=sys.stderr, flush=True)
                failed.append(str(parts.seed))
    assert not failed, f"to cut them down, run: python -m tests.differential {' '.join(failed)}"
    return {"scripts": len(seeds), **dict(sorted(harness.counts.items()))}
