"""The options of an optimizer's groups, which schedulers and scripts change as training goes on."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

Options = list[dict[str, Any]]

# A made-up option that lists the positions of a group's frozen parameters.
_FROZEN = "frozen params"
_SIMPLE = frozenset({bool, int, float, str, type(None)})


def plain(value: Any) -> Any:
    """Converts an option to plain Python. It may be a tensor, and the betas a pair of them."""
    if isinstance(value, tuple | list):
        return tuple(plain(item) for item in value)
    return value.item() if isinstance(value, torch.Tensor | np.generic) else value


def read(groups: Sequence[Mapping[str, Any]]) -> Options:
    """The options of each group that are numbers, flags or text."""
    return [
        {
            name: value if type(value) in _SIMPLE else plain(value)
            for name, value in group.items()
            if type(value) in _SIMPLE or _is_numeric(value)
        }
        | {_FROZEN: _frozen(group["params"])}
        for group in groups
    ]


class GroupOptions:
    """Tells what the script asked for from what training has made of it.

    On resuming, an option goes back to where training had brought it, unless the script now asks
    for another value than it did then.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        #: As the script set them before its loop.
        self.asked = read(groups)
        self._seen = self.asked

    def note_script(self) -> None:
        """Counts as the script's wish whatever has changed since this or `ignore_changes` ran."""
        now = read(self._groups)
        padding: Options = [{}] * (len(now) - len(self.asked))
        self.asked = [
            asked
            | {name: value for name, value in group.items() if (name, value) not in seen.items()}
            for group, seen, asked in zip(
                now, self._seen + padding, self.asked + padding, strict=False
            )
        ]
        self._seen = now

    def ignore_changes(self) -> None:
        self._seen = read(self._groups)[: len(self.asked)]

    def restore(self, saved: Options, asked_then: Options) -> None:
        for at, (group, options) in enumerate(zip(self._groups, saved, strict=False)):
            both = at < len(self.asked) and at < len(asked_then)
            for name, value in options.items():
                if both and self.asked[at].get(name) != asked_then[at].get(name):
                    continue
                if name == _FROZEN:
                    frozen = set(value)
                    for position, param in enumerate(group["params"]):
                        param.requires_grad_(position not in frozen)
                elif isinstance(group.get(name), torch.Tensor):
                    group[name].fill_(value)
                elif plain(group.get(name)) != value:
                    group[name] = value
        self.ignore_changes()


def _frozen(params: Sequence[torch.Tensor]) -> tuple[int, ...]:
    trainable = list(map(operator.attrgetter("requires_grad"), params))
    return () if all(trainable) else tuple(at for at, each in enumerate(trainable) if not each)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | np.number) or (
        isinstance(value, torch.Tensor) and value.numel() == 1
    )
