"""A DiLoCo site's parameters, in fragments, and how far each has moved from the global model."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import stepwell
from stepwell.torch._balancing import share_out
from stepwell.torch._global_model import GlobalModel
from stepwell.torch._host import as_real
from stepwell.torch._mirror import Changes


@dataclass(frozen=True)
class Sent:
    """What a push was made from."""

    fragments: Collection[int]
    values: Mapping[str, torch.Tensor]  # Copies, on the host.
    weight: float  # With none, the push is a skip.


class Fragments:
    """Divides the parameters. Sites that have the same parameters divide them in the same way."""

    def __init__(self, mirror: GlobalModel, params: Mapping[str, torch.Tensor], count: int) -> None:
        if count > len(params):
            raise stepwell.InvalidArgument(
                f"fragments is {count}, but the optimizer trains only {len(params)} tensors, "
                "and a tensor is never cut"
            )
        self._mirror = mirror
        self._params = params
        self._names = _balance(params, count)
        self._weights = [0.0] * count  # Of the local steps that each fragment has yet to send.
        # The global values as the site took them, so that rounding is not taken for progress.
        self._anchors: dict[str, torch.Tensor] = {}
        self._last_taken: list[int] = []
        self.pushes = 0  #: How often fragments have been taken.

    def __len__(self) -> int:
        return len(self._names)

    def names(self) -> dict[int, str]:
        """The parameters' names, by their ids."""
        return {id(param): name for name, param in self._params.items()}

    def note_step(self, weight: float) -> None:
        self._weights = [before + weight for before in self._weights]

    def unsent(self) -> list[int]:
        """The fragments that have seen data since they were last sent."""
        return [fragment for fragment, weight in enumerate(self._weights) if weight > 0]

    def take(self, fragments: Collection[int]) -> Sent:
        """Copies those fragments' values for a push, and resets their weights to 0."""
        weight = max(self._weights[fragment] for fragment in fragments)
        for fragment in fragments:
            self._weights[fragment] = 0
        self._last_taken = list(fragments)
        self.pushes += 1
        return Sent(fragments, self._on_host(self._names_in(fragments)), weight)

    def put_back(self, sent: Sent) -> None:
        """Undoes `take` after a refused push, so that the progress is sent later."""
        for fragment in sent.fragments:
            self._weights[fragment] += sent.weight

    def global_minus(self, local: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: _minus(self._anchors[name], value) for name, value in local.items()}

    def progress(self) -> dict[str, torch.Tensor]:
        """`global_minus` for every parameter as it stands."""
        return self.global_minus(self._on_host(self._params))

    def progress_in(self, captured: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """As `progress`, for the unsent fragments in `captured`, which must `fit`."""
        others = self._names_in(set(range(len(self))).difference(captured["taken"]))
        return {n: _minus(captured["anchors"][n], captured["values"][n].cpu()) for n in others}

    @torch.no_grad()
    def merge(
        self, model: stepwell.Model, sent: Mapping[str, torch.Tensor], changes: Changes | None
    ) -> None:
        """Moves what was `sent` to its new global value, plus whatever it has learned since."""
        masters = self._mirror.masters
        local = {name: masters.read(self._params[name]) for name in sent}
        # Subtracting these keeps the sign of a zero, which adding their opposites would not.
        behind = {name: sent[name].to(value) - value for name, value in local.items()}
        kept = {id(param) for name, param in self._params.items() if name not in sent}
        self._mirror.absorb(model, changes, kept)
        self._anchors |= self._on_host(sent)
        for name, value in local.items():
            value.sub_(behind[name])
            masters.publish(self._params[name])

    def start_afresh(self) -> None:
        """Forgets all progress. Call it when the module has been given the global values."""
        self._anchors = self._on_host(self._params)
        self._weights = [0.0] * len(self)

    def capture(self, unmerged: bool) -> dict[str, Any]:
        """The site's state that the global model lacks. Call it just after `take`.

        With `unmerged`, training goes on before the push is merged, so every local value is
        included.
        """
        others = self._names_in(set(range(len(self))).difference(self._last_taken))
        ids = {id(self._params[name]) for name in others}
        return {
            "names": self._names,
            "weights": self._weights,
            "pushes": self.pushes,
            "taken": self._last_taken,
            "unmerged": unmerged,
            # All of them, so that each keeps its place, and is sent only when it has changed.
            "anchors": self._anchors if others else {},
            "values": self._mirror.local_values(None if unmerged else ids),
        }

    def fit(self, captured: Mapping[str, Any]) -> bool:
        """Whether `captured` is from a site with the same fragments."""
        return bool(captured["names"] == self._names)

    def restore(self, captured: Mapping[str, Any]) -> Sent:
        """Loads `captured`, and returns the push that it was captured for.

        Call it once the module has the captured values, after `start_afresh`.
        """
        self._weights, self.pushes = list(captured["weights"]), captured["pushes"]
        taken = self._on_host(self._names_in(captured["taken"]))
        self._anchors |= {n: each for n, each in captured["anchors"].items() if n not in taken}
        return Sent(captured["taken"], taken, weight=0)

    def _names_in(self, fragments: Iterable[int]) -> list[str]:
        return [name for fragment in fragments for name in self._names[fragment]]

    def _on_host(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        read = self._mirror.masters.read
        return {name: read(self._params[name]).detach().to("cpu", copy=True) for name in names}


def _minus(anchor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    return as_real(anchor).float() - as_real(local).float()


def _balance(params: Mapping[str, torch.Tensor], count: int) -> list[list[str]]:
    """The names in each of `count` fragments. The order of `params` makes no difference."""
    ordered = sorted(params, key=lambda name: (-params[name].numel(), name))
    chosen = share_out([max(params[name].numel(), 1) for name in ordered], count)
    names: list[list[str]] = [[] for _ in range(count)]
    for name, fragment in zip(ordered, chosen, strict=True):
        names[fragment].append(name)
    return names
