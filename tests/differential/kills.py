"""Where workers are killed."""

import random
from typing import NamedTuple


class Kill(NamedTuple):
    """A process dies when it comes to this line of its script for the `visit`th time."""

    line: str
    visit: int


def draw(seed, trace):
    """For each of two ranks, how its processes die, one after another.

    Args:
        trace: The lines that an undisturbed worker ran, in order.
    """
    rng = random.Random(f"kills {seed}")
    lines = _from_loop_to_close(trace)

    def anywhere(latest=None):
        line = rng.choice(list(dict.fromkeys(lines)))
        return Kill(line, rng.randint(1, latest or lines.count(line)))

    kill = anywhere()
    # A process that dies again at its first or second visit does so in or just after resuming.
    lives = [kill, anywhere(latest=2)] if rng.random() < 0.25 else [kill]
    return rng.choice([(lives, []), ([], lives), (lives, lives), (lives, [anywhere()])])


def _from_loop_to_close(trace):
    start = next(n for n, line in enumerate(trace) if line.startswith(("while ", "for ")))
    end = max(n for n, line in enumerate(trace) if line.endswith(".close()"))
    return trace[start : end + 1]
