"""Runs the scripts of some seeds, and cuts each that fails down to the parts that it needs.

Usage: python -m tests.differential SEED...
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from tests.differential.harness import Harness
from tests.differential.parts import Parts, draw


def simpler(parts):
    """Each way to leave out one part."""
    for name in parts.chosen():
        if name not in ("seed", "layers"):
            yield dataclasses.replace(parts, **{name: getattr(Parts(), name)})
    for layer in parts.layers:
        rest = tuple(other for other in parts.layers if other != layer)
        yield dataclasses.replace(parts, layers=rest)


def shrink(harness, parts, failure):
    for candidate in filter(Parts.run_in_pytorch, simpler(parts)):
        smaller = harness.failure_of(candidate, failure.deaths)
        if smaller and smaller.kind == failure.kind:
            return shrink(harness, candidate, smaller)
    return failure


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential")
    parser.add_argument("seeds", nargs="+", type=int, metavar="SEED")
    seeds, passed = parser.parse_args().seeds, True
    with tempfile.TemporaryDirectory() as folder, Harness(Path(folder)) as harness:
        for parts in map(draw, seeds):
            failure = harness.failure_of(parts)
            print(shrink(harness, parts, failure) if failure else f"seed {parts.seed}: passed")
            passed = passed and not failure
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
