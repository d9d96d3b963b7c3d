"""What a DiLoCo site has learned, and its sparse pushes have yet to send."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stepwell._top_k import TopK, take_largest
from stepwell.torch._global_model import GlobalModel
from stepwell.torch._host import as_real, to_arrays


@dataclass(frozen=True)
class Unsent:
    """The contents of an error buffer. They are finite, and are never changed in place."""

    values: Mapping[str, torch.Tensor] = field(default_factory=dict)  # As global minus local.
    weight: float = 0  # The weight of the last push that added to them.


class ErrorBuffer:
    """The module holds the global values less this buffer, so the site keeps what it has learned.

    A site that went on from the global values alone would learn the same again in each round, and
    would at last push the sum of all those times.
    """

    def __init__(
        self, mirror: GlobalModel, params: Mapping[str, torch.Tensor], wire: TopK | None
    ) -> None:
        """With no `wire`, pushes are whole, and the buffer has only what an earlier run left."""
        self._mirror = mirror
        self._params = params
        self.wire = wire
        self.unsent = Unsent()

    def is_empty(self) -> bool:
        return not any(each.any() for each in self.unsent.values.values())

    def split(
        self, progress: Mapping[str, torch.Tensor], weight: float, whole: bool
    ) -> tuple[dict[str, Any], Unsent]:
        """Divides `progress` plus the buffer into a push's gradients and what they leave unsent.

        It may overwrite `progress`. The buffer changes only when `hold` is given the result.
        """
        sums = self._added_to(progress)
        arrays = to_arrays(sums)
        # The server refuses values that are not finite, and names them.
        if whole or self.wire is None or not all(np.isfinite(a).all() for a in arrays.values()):
            others = {name: each for name, each in self.unsent.values.items() if name not in sums}
            return dict(arrays), Unsent(others, weight)
        grads = {name: take_largest(array, self.wire) for name, array in arrays.items()}
        return grads, Unsent({**self.unsent.values, **sums}, weight)

    def hold(self, unsent: Unsent) -> None:
        """Makes `unsent` the buffer. It reaches the module with the next global values."""
        self.unsent, self._mirror.offsets = unsent, unsent.values

    def take_in(self, progress: Mapping[str, torch.Tensor], weight: float) -> None:
        """Under `TopK`, keeps progress that no push has sent, unless the server would refuse it."""
        sums = self._added_to(progress)
        if self.wire is not None and all(each.square().sum().isfinite() for each in sums.values()):
            self.hold(Unsent({**self.unsent.values, **sums}, weight or self.unsent.weight))

    def withdraw(self) -> None:
        """Has the module take the global values as they are. The buffer still joins a push."""
        self._mirror.offsets = {}

    def restore(self, captured: Mapping[str, Any]) -> None:
        """Loads the fields of an `Unsent`, leaving out what the site no longer trains."""
        shapes = {name: as_real(param).shape for name, param in self._params.items()}
        values = {n: each for n, each in captured["values"].items() if shapes.get(n) == each.shape}
        self.hold(Unsent(values, captured["weight"]))

    def _added_to(self, progress: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        held = self.unsent.values
        return {
            name: (each.add_(held[name]) if name in held else each).contiguous()
            for name, each in progress.items()
        }
