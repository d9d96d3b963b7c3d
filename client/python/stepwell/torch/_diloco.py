"""Many local steps for each step that the server takes."""

import dataclasses
import dis
import functools
import math
import sys
import warnings
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn

import stepwell
from stepwell._arguments import number, whole_number
from stepwell._errors import IN_DOUBT
from stepwell._modes import Mode
from stepwell._results import to_reply
from stepwell._top_k import TopK
from stepwell.torch._error_buffer import ErrorBuffer
from stepwell.torch._exchange import Exchange
from stepwell.torch._fragments import Fragments, Sent
from stepwell.torch._global_model import GlobalModel
from stepwell.torch._hooks import uncompiled
from stepwell.torch._inner import Inner
from stepwell.torch._seat import Seat
from stepwell.torch._site_record import SiteRecord
from stepwell.torch._site_resume import SiteResume
from stepwell.torch._state_folder import StatePath, StateRoot
from stepwell.torch._wrapper import Wrapper


class DiLoCo(Wrapper):
    """Trains locally, and now and then pushes global minus local. For one thread at a time.

    A site whose push is turned away as late drops its local progress for the global model, and
    carries on. Under `wire=stepwell.TopK(...)` it keeps that progress in its error buffer. Call
    `close()`, or use `with`, at the end of this site's data.

    Args:
        module: Its `state_dict()` is the model. If the model exists, its values are loaded.
        inner: Any torch optimizer. Its groups and state are shared. For 16-bit parameters it
            steps float32 masters.
        name: The model's name on the server.
        outer: The server's optimizer, which takes global minus local for a gradient.
        every: The number of local steps between two pushes of a parameter.
        worker: This site's name.
        mode: As for `Client.open`.
        address: As for `stepwell.connect`.
        fragments: Pushes one of this many parts of the model at a time, that many times as often.
        overlap: Pushes in the background, and merges the result this many local steps later.
        exact_resume: Commits the inner optimizer's state and any unmerged progress with each push,
            so that a restart changes nothing. On the server, that multiplies the bytes of a push.
            Without it, a restarted site starts from the global model with a fresh inner optimizer.
        state_dir: A folder for that state and the error buffer, of which a push then commits only
            a digest. Default, under `TopK` only: `$XDG_STATE_HOME/stepwell/sites`.
        state_on_server: Sends that state and the error buffer with each push, even under `TopK`, so
            that the site needs no disk.
        accept_lost_state: Lets a site in `Sync` go on to other bits, rather than raise, if its file
            of state is missing or damaged, or its inner optimizer is of another kind.
        frozen: As for `RemoteOptimizer`.
        narrow: Lets float64 parameters be rounded to float32.
        **options: Those of `stepwell.connect` and `Client.open`, such as `timeout`, `clip`,
            `schedule`, `run_id` and `wire`, which here may also be a `stepwell.TopK`.
    """

    _resume: SiteResume

    def __init__(
        self,
        module: nn.Module,
        inner: torch.optim.Optimizer,
        name: str,
        *,
        outer: stepwell.Optimizer,
        every: int,
        worker: str | int | None = None,
        mode: Mode | None = None,
        address: str | None = None,
        fragments: int = 1,
        overlap: int | None = None,
        exact_resume: bool = True,
        state_dir: StatePath | None = None,
        state_on_server: bool = False,
        accept_lost_state: bool = False,
        frozen: Literal["store", "check"] = "store",
        narrow: bool = False,
        **options: Any,
    ) -> None:
        mirror = GlobalModel(module, frozen)
        if not isinstance(inner, torch.optim.Optimizer):
            raise stepwell.InvalidArgument(f"inner must be a torch.optim.Optimizer, not {inner!r}")
        self._interval, self._overlap = _timing(every, fragments, overlap)
        top_k = wire if isinstance(wire := options.get("wire"), TopK) else None
        root = StateRoot(state_dir)
        if state_on_server and state_dir is not None:
            raise stepwell.InvalidArgument("give state_dir or state_on_server, and not both")
        if on_disk := not state_on_server and (top_k is not None or state_dir is not None):
            root.prepare()
        # Copies, since this replaces each group's list of parameters, which LBFGS has kept.
        super().__init__([dict(group) for group in inner.param_groups], inner.defaults)
        self._inner = Inner(inner, mirror.masters)
        self.param_groups, self.state = inner.param_groups, inner.state
        options |= {"address": address, "mode": mode, "worker": worker}
        seat = Seat(mirror, name, narrow, options, sparse=top_k is not None)
        trainable = self._trainable()
        members = seat.train(trainable)
        if len(members) < len(trainable):
            raise stepwell.InvalidArgument(
                "the inner optimizer has a parameter that is not in the module, or is a table; "
                "pass a module that holds them all, such as a torch.nn.ModuleDict"
            )
        self._params = {member.name: member.value for member in members}
        self._fragments = Fragments(mirror, self._params, fragments)
        self._errors = ErrorBuffer(mirror, self._params, top_k)
        self._exchange: Exchange | None = None
        # A push of an earlier run, which the model has and this site has yet to merge.
        self._unmerged: Sent | None = None

        seat.open(optimizer=outer)
        self._seat = seat
        self._resume = SiteResume(
            seat,
            self,
            mirror,
            self._inner,
            self._fragments,
            self._errors,
            SiteRecord(seat.model, root, on_disk),
            interval=self._interval,
            overlaps=self._overlap > 0,
            exact=exact_resume,
            accept_lost_state=accept_lost_state,
        )
        if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
            self._resume.state.note_ddp(stacklevel=3)
        self._put_back()

    @property
    def global_step(self) -> int:
        """The number of outer steps, over all restarts, as of the latest merge.

        If the site stopped without `close()`, it is one less until the loop has repeated the local
        steps of its last push, which change nothing.
        """
        reader = sys._getframe(1)
        self._resume.prologue.note_position_read(reader)
        repeating, unmerged = self._resume.steps_to_repeat() > 0, self._unmerged is not None
        behind = int(repeating or unmerged)
        if repeating and unmerged and self._overlap == self._interval and _compares(reader):
            # The repeated step also merges the push before its own, so a loop that compares
            # global_step with a limit would stop one step short. A loop that only takes its
            # starting round from global_step must not go back that far.
            behind += 1
        return max(self._global_step - behind, 0)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0) -> Any:
        """Takes a local step, and pushes or merges if that is due. Returns what `closure` does.

        Args:
            closure: Evaluates the model and its gradients.
            weight: The samples or tokens in this step. Their sum is the push's share of the mean.
        """
        if not 0 <= (weight := number("weight", weight)) < math.inf:
            raise stepwell.InvalidArgument(f"weight must be finite and at least 0, not {weight}")
        if self._seat.model._closed:
            raise stepwell.InvalidArgument("the optimizer is closed; make another")
        if self._resume.is_starting:
            self._resume.check_has_state()
            evaluate_once = functools.cache(torch.enable_grad()(closure or _no_loss))
            self._resume.before_putting_back = evaluate_once
            if self._resume.repeats(self, scaled=False):
                self._inner.optimizer._opt_called = True  # type: ignore[attr-defined]
                self.last_reply = to_reply(self._seat.model._seat.outcome)
                if not self._resume.is_starting:
                    self._put_back()
                return evaluate_once()
        else:
            self._resume.passes.note_step()
        self._resume.go_on()
        loss = self._inner.step(closure)
        self._fragments.note_step(weight)
        self._steps_since_push += 1
        if self._steps_since_push >= self._overlap:
            self._merge()
        if self._steps_since_push < self._interval:
            return loss
        exchange = self._prepare([self._next_fragment()], in_step=True)
        if self._overlap:
            exchange.start_in_background()
        else:
            self._merge()
        return loss

    def pull(self) -> None:
        """Drops this site's local progress for the global model. The error buffer is kept."""
        self._resume.go_on()
        self._merge()
        self._errors.withdraw()
        self._seat.reload()
        self._start_afresh()

    def close(self, *, flush: bool = False) -> None:
        """Pushes what is unsent, loads the global model, and says that this site has finished.

        Args:
            flush: Under `TopK`, sends all of the error buffer too, as float32. Otherwise that is
                committed, for the site to send if it is opened again.
        """
        seat = self._seat
        if seat.model._closed:
            return
        self._resume.go_on()
        self._merge()
        if flush:
            self._flush()
        elif unsent := self._fragments.unsent():
            self._prepare(unsent, in_step=False)
            self._merge()
        self._resume.commit_between_steps(local=self._local())
        self._errors.withdraw()
        seat.reload()
        self._start_afresh()
        self._leave()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state."""
        return self._inner.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state into the inner optimizer."""
        self._inner.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):  # The base class's constructor calls this too.
            raise stepwell.InvalidArgument(_FIXED_PARAMETERS)
        super().add_param_group(param_group)

    def _trainable(self) -> list[torch.Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def _next_fragment(self) -> int:
        # In Async, the other sites' steps could keep bringing this one back to the same fragment.
        is_async = isinstance(self._seat.model.mode, stepwell.Async)
        return (self._fragments.pushes if is_async else self._global_step) % len(self._fragments)

    def _local(self) -> set[int]:
        return set(map(id, self._params.values()))

    def _flush(self) -> None:
        """Sends all unsent progress and the error buffer, trying again if the push comes late."""
        self._resume.check_has_state()
        attempts = 0
        while self._fragments.unsent() or not self._errors.is_empty():
            if (attempts := attempts + 1) > _MOST_FLUSHES:
                warnings.warn(
                    f"the error buffer came too late {_MOST_FLUSHES} times, so it is committed and "
                    "not sent; raise the mode's grace or max_staleness, and open the site again",
                    stacklevel=3,
                )
                return
            self._resume.start_without_a_step()
            self._prepare(range(len(self._fragments)), in_step=False, whole=True)
            self._merge()

    def _prepare(self, fragments: Collection[int], in_step: bool, whole: bool = False) -> Exchange:
        """Copies all that the push needs, since training may go on while it is sent.

        With `whole`, it has all that the error buffer holds of those fragments.
        """
        seat, local = self._seat, self._local()
        seat.mirror.refresh()
        names = {id(member.value): e.spec.name for member, e in seat.mirror.entries.items()}
        if not set(map(id, self._trainable())) <= local <= names.keys():
            raise stepwell.InvalidArgument(_FIXED_PARAMETERS)
        parcel = seat.pack(local=local)
        self._resume.state.find_companions(self, None, scaled=False)
        sent, push = self._fragments.take(fragments), parcel.request.push
        unsent = self._errors.unsent
        if whole and sent.weight == 0:
            sent = dataclasses.replace(sent, weight=unsent.weight)
        try:
            if sent.weight > 0:
                progress = self._fragments.global_minus(sent.values)
                grads, unsent = self._errors.split(progress, sent.weight, whole)
                parcel.grads = {names[id(self._params[n])]: grad for n, grad in grads.items()}
            commit = self._resume.add_push_record(parcel, in_step, unsent)
        except BaseException:
            self._fragments.put_back(sent)
            raise
        if sent.weight > 0:
            push.weight = sent.weight
            seat.model._echo_options(push)
        else:
            push.skip = True
        parcel.detach()
        self._exchange = Exchange(seat, sent, unsent, parcel, commit)
        self._steps_since_push = 0
        return self._exchange

    def _merge(self) -> None:
        """Completes the open exchange, if any. One that is in doubt stays open."""
        if (earlier := self._unmerged) is not None:
            self._unmerged = None
            self._fragments.merge(self._seat.model, earlier.values, None)
        if (exchange := self._exchange) is None:
            return
        try:
            self.last_reply = exchange.finish()
        except stepwell.Error as error:
            if not isinstance(error, IN_DOUBT):
                self._exchange = None
                self._fragments.put_back(exchange.sent)
            if isinstance(error, _REFUSALS):
                self._resume.discard(exchange.commit)
            raise
        self._exchange = None
        seat = self._seat
        if seat.has_counted(exchange.parcel, self.last_reply):
            self._resume.committed(exchange.commit, self.last_reply.global_step)
        elif exchange.sent.weight > 0:
            self._resume.discard(exchange.commit)
        if self.last_reply.applied or exchange.sent.weight == 0:
            self._errors.hold(exchange.unsent)
            self._fragments.merge(seat.model, exchange.sent.values, exchange.parcel.changes)
            self._global_step = seat.model.global_step
        else:
            if self._errors.wire is not None:
                self._errors.take_in(self._fragments.progress(), exchange.sent.weight)
            seat.mirror.absorb(seat.model, exchange.parcel.changes)
            self._start_afresh()

    def _put_back(self) -> None:
        """Returns the site to where it stood after its last push in an earlier run."""
        self._unmerged = self._resume.put_site_back()
        self._start_counting()

    def _start_afresh(self) -> None:
        self._fragments.start_afresh()
        self._start_counting()

    def _start_counting(self) -> None:
        self._global_step = self._seat.model.global_step
        self._steps_since_push = 0


_MOST_FLUSHES = 3

#: After these, a push certainly has not counted.
_REFUSALS = (
    stepwell.InvalidArgument,
    stepwell.NonFinite,
    stepwell.Diverged,
    stepwell.ResourceExhausted,
)

_FIXED_PARAMETERS = (
    "DiLoCo trains the parameters that it was made with; give the inner optimizer all of them, "
    "unfrozen, before wrapping it"
)


def _compares(reader: FrameType) -> bool:
    """Whether the rest of its line has a comparison, as in `while optimizer.global_step < n`."""
    code = reader.f_code
    spans = [range(start, end) for start, end, line in code.co_lines() if line == reader.f_lineno]
    later = (each for each in dis.get_instructions(code) if each.offset > reader.f_lasti)
    return any(each.offset in s for each in later if each.opname == "COMPARE_OP" for s in spans)


def _no_loss() -> None:
    return None


def _timing(every: int, fragments: int, overlap: int | None) -> tuple[int, int]:
    """The local steps from one push to the next, and from a push to its merge."""
    every = whole_number("every", every, range(1, 2**63))
    interval, rest = divmod(every, whole_number("fragments", fragments, range(1, 2**63)))
    if rest:
        raise stepwell.InvalidArgument(
            f"every must be a multiple of fragments, but every is {every} and fragments {fragments}"
        )
    # RemoteOptimizer's `overlap` is a flag, so this is an easy mistake.
    if isinstance(overlap, bool):
        raise stepwell.InvalidArgument(f"overlap must be a number of local steps, not {overlap}")
    delay = 0 if overlap is None else whole_number("overlap", overlap, range(2**63))
    if delay > interval:
        raise stepwell.InvalidArgument(
            f"overlap is {delay}, but the next push comes after {interval} local steps"
        )
    return interval, delay
