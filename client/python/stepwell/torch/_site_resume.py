"""Resumes a DiLoCo site with what only the site had: its inner optimizer and its local progress."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

import stepwell
from stepwell.torch import _codec
from stepwell.torch._error_buffer import ErrorBuffer, Unsent
from stepwell.torch._fragments import Fragments, Sent
from stepwell.torch._global_model import GlobalModel
from stepwell.torch._inner import Inner
from stepwell.torch._parcel import Parcel
from stepwell.torch._resume import Commit, Resume
from stepwell.torch._saved import Saved
from stepwell.torch._seat import Seat
from stepwell.torch._site_record import SITE, SiteRecord

# The names of sections in the worker's record.
_INNER = SITE + "inner"
_PROGRESS = SITE + "progress"
_UNSENT = SITE + "unsent"

_REMEDY = "give DiLoCo a state_dir= that moves with the site, or state_on_server=True"


class SiteResume(Resume):
    """Also commits the error buffer and, if `exact`, the inner optimizer and local progress."""

    def __init__(
        self,
        seat: Seat,
        optimizer: torch.optim.Optimizer,
        mirror: GlobalModel,
        inner: Inner,
        fragments: Fragments,
        errors: ErrorBuffer,
        record: SiteRecord,
        *,
        interval: int,
        overlaps: bool,
        exact: bool,
        accept_lost_state: bool,
    ) -> None:
        super().__init__(seat, optimizer, steps_per_push=interval, record=record)
        self._mirror, self._inner, self._fragments = mirror, inner, fragments
        self._errors, self._site_record = errors, record
        self._unsent_after_push: Unsent | None = None
        self._overlaps, self._exact = overlaps, exact
        is_promised = exact and isinstance(seat.model.mode, stepwell.Sync)
        self._needs_state = is_promised and not accept_lost_state
        if self._stopped_in_step:  # A site that had closed may have nothing left to do.
            self.check_has_state()
        if record.lost and not self._needs_state:
            warnings.warn(
                f"{_lost(record)}. It goes on from the global model, without its error buffer, "
                "inner optimizer state, random number generators and large tracked objects. To "
                f"keep them, {_REMEDY}",
                stacklevel=3,
            )
        #: Evaluates the closure of a repeated step, which may change buffers and generators.
        self.before_putting_back: Callable[[], object] | None = None
        # What an earlier run committed. It is fetched once, and held until training goes on.
        self._kept: dict[str, Any] = {}
        if exact and (saved := self.state.saved) is not None:
            self._kept = {name: saved.read(name) for name in (_INNER, _PROGRESS) if name in saved}
            if saved.loop.in_step and saved.loop.positions:
                # A kill may come between their pushes, and neither record has the other's state.
                warnings.warn(
                    "this site has several wrapped optimizers, so it does not resume on the same "
                    "bits; give one DiLoCo an inner optimizer that steps all the parameters",
                    stacklevel=3,
                )
        if _INNER in self._kept and self._kept[_INNER]["form"] != inner.form(fragments.names()):
            if self._needs_state and self._stopped_in_step:
                raise stepwell.InvalidArgument(
                    "the inner optimizer is of another kind than in the run that is being resumed, "
                    "or has other parameters, so its state would be lost; make it as it was, or "
                    "pass accept_lost_state=True to start it afresh"
                )
            warnings.warn(
                "the inner optimizer is of another kind than in the run that is being resumed, or "
                "has other parameters, so it starts afresh",
                stacklevel=3,
            )
            self._kept = {}
        if (saved := self.state.saved) is not None and _UNSENT in saved:
            self._kept[_UNSENT] = saved.read(_UNSENT)
        self._had_closed = not self._stopped_in_step

    def check_has_state(self) -> None:
        """Raises if going on without the site's file would change a `Sync` job's result."""
        if self._needs_state and self._site_record.lost:
            raise stepwell.StateLost(
                f"{_lost(self._site_record)}, and without it the job would end on other bits. Put "
                "the file back, or pass accept_lost_state=True to go on from the global model. In "
                f"future, {_REMEDY}"
            )

    def put_site_back(self) -> Sent | None:
        """Restores the site, once its module has been given the model's values.

        Returns the site's last push, if it had yet to merge the result.
        """
        model, mirror = self._seat.model, self._mirror
        if _INNER in self._kept:
            self._inner.restore(self._kept[_INNER]["state"])
        if _UNSENT in self._kept:
            self._errors.restore(self._kept[_UNSENT])
        if self._had_closed:
            self._errors.withdraw()
        progress = self._kept.get(_PROGRESS)
        if progress and not self._fragments.fit(progress):
            progress = None
        if progress and model.global_step != self._position:
            # The other sites have gone on, so this one drops its progress as a late site does.
            if _UNSENT in self._kept:
                self._errors.take_in(self._fragments.progress_in(progress), weight=0)
            progress = None
        values = progress["values"] if progress else {}
        if values or mirror.stand_ins or mirror.offsets:
            mirror.stand_ins = values
            mirror.absorb(model)
        self._fragments.start_afresh()
        if not progress:
            return None
        last = self._fragments.restore(progress)
        return last if progress["unmerged"] else None

    def go_on(self) -> None:
        """Ends resuming. From here on, updates give the module the global values."""
        self._kept, self._mirror.stand_ins, self.before_putting_back = {}, {}, None

    def add_push_record(self, parcel: Parcel, in_step: bool, unsent: Unsent) -> Commit:
        """As `add_record`, for a push that leaves `unsent` in the error buffer."""
        self._unsent_after_push = unsent
        try:
            return self.add_record(parcel, in_step)
        finally:
            self._unsent_after_push = None

    def discard(self, commit: Commit) -> None:
        """Removes the file of a push that certainly has not counted."""
        self._site_record.discard(commit.draft)

    def start_without_a_step(self) -> None:
        """Takes up an earlier run's record, so that a push outside `step()` may replace it."""
        if (saved := self.state.saved) is not None:
            self._end_without_a_step(saved, edits="")
            self.state.saved, self.is_starting = None, False

    def _repeat(self, saved: Saved) -> None:
        if self.before_putting_back is not None:
            self.before_putting_back()
        super()._repeat(saved)

    def _own_sections(self, in_step: bool) -> dict[str, Any]:
        unsent = self._unsent_after_push or self._errors.unsent
        sections: dict[str, Any] = {_UNSENT: vars(unsent)} if unsent.values else {}
        if not self._exact:
            return sections
        groups = self._inner.optimizer.param_groups
        tracked = self.state.tracker.named.values()
        if not any(getattr(each, "param_groups", None) is groups for each in tracked):
            form = self._inner.form(self._fragments.names())
            sections[_INNER] = {"form": form, "state": _encodable(self._inner.capture())}
        if in_step:  # Otherwise the site is closing, and takes the global model.
            sections[_PROGRESS] = self._fragments.capture(unmerged=self._overlaps)
        return sections


def _lost(record: SiteRecord) -> str:
    return (
        f"the state that this site committed with its last push cannot be read ({record.lost}), "
        "as on another machine or after a restore to an earlier step"
    )


def _encodable(state: dict[str, Any]) -> dict[str, Any]:
    try:
        _codec.encode(state)
    except TypeError as error:
        raise stepwell.InvalidArgument(
            f"cannot commit the inner optimizer's state, as {error}; have its state_dict() hold "
            f"only {_codec.SUPPORTED}, or give DiLoCo exact_resume=False"
        ) from None
    return state
