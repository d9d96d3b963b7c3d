"""Divides tensors into parts of about equal size."""

import heapq
from collections.abc import Sequence


def share_out(sizes: Sequence[int], parts: int) -> list[int]:
    """Chooses a part for each size. From the largest down, each goes to the smallest part so far.

    Ties go to the earlier size and the lower part, so every process comes to the same result.
    """
    loads = [(0, part) for part in range(min(parts, len(sizes)))]
    chosen = [0] * len(sizes)
    for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        load, chosen[at] = loads[0]
        heapq.heapreplace(loads, (load + sizes[at], chosen[at]))
    return chosen
