"""One lookup that is made ahead of its forward pass, and kept up with the steps in between."""

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np
import torch

import stepwell
from stepwell._threads import Task
from stepwell.torch._bags import Bags, is_smaller_pooled
from stepwell.torch._row_fetcher import Fetched, RowFetcher, Wanted
from stepwell.v1.service_pb2 import Version

_SAMPLED_IDS = 256


class Prefetch:
    """Its work runs on other threads, one piece after another. For one thread at a time.

    After a step it fetches the rows that have changed, and the sums of the bags that hold any. Bags
    of which a step would change most are not fetched until it has landed.
    """

    def __init__(
        self, fetcher: RowFetcher, wanted: Mapping[str, Wanted], trained: Mapping[str, torch.Tensor]
    ) -> None:
        """`trained` has the ids of each table's latest batch, if that was for training."""
        self._fetcher = fetcher
        self._asked = wanted
        self._wanted = dict(wanted)  # Without the `ends` of bags that are pooled here.
        self._version = Version()
        self._fetched: dict[str, Fetched] = {}  # As of that version.
        self._task = Task("prefetch", lambda: self._begin(trained))
        self._task.start()

    def serves(self, wanted: Mapping[str, Wanted]) -> bool:
        """Whether it covers `wanted`, which names the same tables."""

        def covers(own: Wanted, other: Wanted) -> bool:
            return torch.equal(own.ids, other.ids) and (
                own.ends is None or (other.ends is not None and torch.equal(own.ends, other.ends))
            )

        return all(covers(self._asked[name], each) for name, each in wanted.items())

    def follow(self, version: Version) -> None:
        """Starts to catch up with a step that has landed."""
        earlier = self._task
        self._task = Task("prefetch", lambda: self._catch_up(earlier, version))
        self._task.start()

    def result(self, version: Version) -> dict[str, Fetched]:
        """Waits for the rows, as of `version` or later. The prefetch is then used up."""
        self._catch_up(self._task, version)
        return self._fetched

    def _begin(self, trained: Mapping[str, torch.Tensor]) -> None:
        early = {}
        for name, each in self._asked.items():
            bags = None if each.ends is None else Bags(each.ids, each.ends)
            if not (bags and self._fetcher.can_pool(each) and is_smaller_pooled(bags, each.width)):
                early[name] = self._wanted[name] = dataclasses.replace(each, ends=None)
            elif name not in trained or not _is_mostly_touched(bags, trained[name]):
                early[name] = each
        if early:
            self._version, self._fetched = self._fetcher.fetch(early)

    def _catch_up(self, earlier: Task[None], version: Version) -> None:
        with contextlib.suppress(stepwell.Error):  # What follows tries again, and raises.
            earlier.result()
        # `_fetched` stays empty meanwhile, so that a failure leaves no mix of two steps.
        fetched, self._fetched = self._fetched, {}
        stale: dict[str, torch.Tensor] = {}
        if self._version.generation != version.generation:
            fetched = {}
        # A Sync model cannot pass the step of a worker that has yet to push.
        if fetched and self._version.step < version.step:
            stale = self._renew_rows(fetched)
        rest = {name: each for name, each in self._wanted.items() if name not in fetched}
        rest |= {name: _chosen(self._wanted[name], bags) for name, bags in stale.items()}
        if rest:
            now, found = self._fetcher.fetch(rest)
            if fetched and (
                now != self._version or any(found[n].places is not None for n in stale)
            ):
                # Another step has landed meanwhile, or these are too many bags to sum.
                now, found, stale = *self._fetcher.fetch(self._wanted), {}
            for name, bags in stale.items():
                fetched[name].floats[bags] = found.pop(name).floats
            self._version, fetched = now, fetched | found
        self._fetched = fetched

    def _renew_rows(self, fetched: Mapping[str, Fetched]) -> dict[str, torch.Tensor]:
        """Replaces the rows that have changed. Returns masks of the bags whose sums have."""
        held = {}
        for name, each in fetched.items():
            wanted = self._wanted[name]
            distinct = torch.unique(wanted.ids) if each.distinct is None else each.distinct
            held[name] = Wanted(distinct, wanted.width)
        found = self._fetcher.find(held, held=self._version)
        self._version, stale = found.version, {}
        for name, each in fetched.items():
            changed, wanted = torch.tensor(found.ids[name], device="cpu"), self._wanted[name]
            if each.distinct is not None:
                places = torch.searchsorted(each.distinct, changed)
                each.floats[places] = torch.from_numpy(found.floats[name])
            elif len(changed) and wanted.ends is not None:
                places = torch.isin(wanted.ids, changed).nonzero()[:, 0]
                stale[name] = torch.zeros_like(wanted.ends, dtype=torch.bool)
                stale[name][torch.searchsorted(wanted.ends, places, right=True)] = True
        return stale


def _chosen(wanted: Wanted, mask: torch.Tensor) -> Wanted:
    """The bags of `wanted` that `mask` selects."""
    assert wanted.ends is not None
    lengths = Bags(wanted.ids, wanted.ends).lengths()
    return Wanted(
        wanted.ids[mask.repeat_interleave(lengths)], wanted.width, lengths[mask].cumsum(0)
    )


def _is_mostly_touched(bags: Bags, trained: torch.Tensor) -> bool:
    """Estimates whether a step on ids like `trained` changes half of the bags or more."""
    sample = bags.ids.numpy()[:: max(1, len(bags.ids) // _SAMPLED_IDS)]
    touched = np.sort(trained.numpy())
    is_touched = np.searchsorted(touched, sample, "right") > np.searchsorted(touched, sample)
    return bool(2 * is_touched.mean() * len(bags.ids) >= len(bags.ends))
