"""Which server is each shard's primary, as far as the servers that answer can tell."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell._addresses import is_address
from stepwell._call import Wait, from_rpc_error, method_path
from stepwell._channels import Channels
from stepwell._credentials import Credentials
from stepwell._errors import Error, InvalidArgument, Timeout, Unavailable
from stepwell._grpc import grpc
from stepwell._threads import PAUSE, spawn
from stepwell.v1.service_pb2 import GetClusterResponse

# The shortest time in seconds between two surveys of the servers: after a failure, during a long
# wait, and otherwise. Routine surveys find a standby that has joined, before it is needed.
AFTER_FAILURE = 0.02
WHILE_WAITING = 0.5
ROUTINELY = 3.0

_PATIENCE = 3.0  # How many seconds to wait for one server's answer.
_GRACE = 0.25  # On connecting, how long to wait for the other servers once one has answered.
_MEMORY = 600.0  # How long a server is still asked after the others have stopped naming it.


@dataclass(frozen=True, slots=True)
class Primary:
    """Where a shard's calls go. Without an arbiter, its only server, in term 0."""

    address: str
    term: int = 0
    is_confirmed: bool = False  #: The server at that very address said so.

    def supersedes(self, earlier: "Primary") -> bool:
        """Whether a call that went to `earlier` should be given up, and sent here instead."""
        # The address that a server advertises may be one that this client cannot reach.
        is_better_way = self.is_confirmed and not earlier.is_confirmed
        return self.term > earlier.term or (is_better_way and self.address != earlier.address)


class Primaries:
    """Keeps track of each shard's primary. Thread-safe.

    Only `greet` blocks. After it, the lock is taken and gRPC is run only on background threads,
    which Ctrl-C cannot interrupt.
    """

    def __init__(self, given: Sequence[str], channels: Channels, credentials: Credentials) -> None:
        #: One for each shard. Like `_heard`, it is replaced rather than changed in place, so that
        #: it can be read without the lock.
        self.current: tuple[Primary, ...] = (Primary(given[0]),)
        self.has_arbiter = False
        self._given = given
        self._channels = channels
        self._credentials = credentials
        self._surveyed_at = -math.inf
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._heard: Mapping[str, GetClusterResponse | Error] = {}
        self._lock = threading.Lock()
        self._is_laid_out = False
        self._named_at: dict[str, float] = {}  # The servers that others have named, and when last.
        self._asking: set[grpc.Channel] = set()

    def greet(self, wait: Wait) -> GetClusterResponse:
        """Waits for any of the given servers, and returns its answer, or raises its refusal."""
        enough_at, now = wait.deadline, wait.deadline - wait.timeout
        while True:
            self.survey(PAUSE, max(_PATIENCE, wait.remaining()))
            with contextlib.suppress(queue.Empty):
                self._news.get(timeout=max(0, min(PAUSE, enough_at - time.monotonic())))
            before, now = now, time.monotonic()
            # Time for which this process was paused, as by its garbage collector, does not count.
            enough_at += max(0, now - before - 2 * PAUSE)
            heard = self._heard
            outcomes = [heard[address] for address in self._given if address in heard]
            replies = [each for each in outcomes if not isinstance(each, Unavailable | Timeout)]
            if replies:
                enough_at = min(enough_at, now + _GRACE)
            if now >= enough_at or (replies and len(outcomes) == len(self._given)):
                break
        for address, answer in self._answers(heard):
            self._lay_out(address, answer)
            return answer
        for refusal in replies:
            assert isinstance(refusal, Error)
            raise refusal
        wait.reason += "".join(f" ({failure})" for failure in outcomes)
        raise wait.expired()

    def survey(self, interval: float, patience: float = _PATIENCE) -> None:
        """Asks every known server in the background, at most once in `interval` seconds."""
        if (now := time.monotonic()) >= self._surveyed_at + interval:
            self._surveyed_at = now
            spawn("survey", functools.partial(self._ask_all, patience))

    def watch(self, shard: int, used: Primary, wait: Wait | None) -> None:
        """Raises Unavailable if a call that is waiting for `used` should go to another server.

        `wait` is None for a call that the server holds as a matter of course.
        """
        if (primary := self.current[shard]).supersedes(used):
            raise Unavailable(f"{primary.address} is the primary now, in term {primary.term}")
        is_long = wait is not None and wait.elapsed() >= WHILE_WAITING
        self.survey(WHILE_WAITING if is_long else ROUTINELY)

    def any_server(self) -> str:
        """The address of a server that answered the last survey, preferably one the user gave."""
        return next((address for address, _ in self._answers(self._heard)), self._given[0])

    def _answers(
        self, heard: Mapping[str, GetClusterResponse | Error]
    ) -> Iterator[tuple[str, GetClusterResponse]]:
        """Yields each address that answered and its answer, the user's addresses first."""
        for address in dict.fromkeys([*self._given, *heard]):
            if isinstance(answer := heard.get(address), GetClusterResponse):
                yield address, answer

    def _lay_out(self, address: str, answer: GetClusterResponse) -> None:
        """Fixes the number of shards. Until then, answers are stored and choose no primary."""
        addresses = answer.addresses if len(answer.addresses) > 1 else [address]
        with self._lock:
            self.current = tuple(map(Primary, addresses))
            self._is_laid_out = True
            self._choose()

    def _ask_all(self, patience: float) -> None:
        """Asks each known server that is not being asked already, so threads cannot pile up."""
        with self._lock:
            for address in {*self._given, *self._named_at}:
                # If the token must not go there, that matters only once it is the primary.
                with contextlib.suppress(InvalidArgument):
                    channel = self._channels.to(address)
                    if channel not in self._asking:
                        self._asking.add(channel)
                        spawn("survey", functools.partial(self._ask, address, channel, patience))

    def _ask(self, address: str, channel: grpc.Channel, patience: float) -> None:
        outcome: GetClusterResponse | Error
        try:
            method: Any = channel.unary_unary(
                method_path("GetCluster"), response_deserializer=GetClusterResponse.FromString
            )
            outcome = method(b"", timeout=patience, metadata=self._credentials.metadata())
        except grpc.RpcError as error:
            outcome = from_rpc_error(error)
            self._channels.forget(address)
        with self._lock:
            self._asking.remove(channel)
            self._heard = {**self._heard, address: outcome}
            if self._is_laid_out and isinstance(outcome, GetClusterResponse):
                self._choose()
        if self._news.empty():
            self._news.put(None)

    def _choose(self) -> None:
        """Chooses the primaries from each server's latest answer.

        It remembers no earlier term, since terms start again if the arbiter is replaced.
        """
        shards = len(self.current)
        views = {
            address: answer
            for address, answer in self._answers(self._heard)
            if len(answer.copies) == shards
        }
        if views:
            self.has_arbiter = True
            self.current = tuple(self._choose_for(shard, views) for shard in range(shards))
            self._note_names(views)

    def _choose_for(self, shard: int, views: Mapping[str, GetClusterResponse]) -> Primary:
        held = self.current[shard]
        candidates = []
        for address, view in views.items():
            copies = view.copies[shard]
            if view.is_primary and view.shard == shard:
                candidates.append(Primary(address, copies.term, is_confirmed=True))
            elif is_address(copies.primary):
                candidates.append(Primary(copies.primary, copies.term))

        def rank(each: Primary) -> tuple[int, ...]:
            is_given = each.address in self._given
            return each.term, each.is_confirmed, is_given, each.address == held.address

        return max(candidates, key=rank, default=held)

    def _note_names(self, views: Mapping[str, GetClusterResponse]) -> None:
        now = time.monotonic()
        for view in views.values():
            names = [name for each in view.copies for name in (each.primary, *each.standbys)]
            self._named_at |= dict.fromkeys(filter(is_address, [*view.addresses, *names]), now)
        for address in [each for each, at in self._named_at.items() if now > at + _MEMORY]:
            del self._named_at[address]
            if address not in self._given:
                self._channels.forget(address)
                self._heard = {each: said for each, said in self._heard.items() if each != address}
