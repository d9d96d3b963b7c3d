"""Float32 values behind a DiLoCo site's 16-bit parameters, in which small steps add up."""

import torch
from torch import nn

from stepwell.torch._host import as_real

_HALVES = (torch.bfloat16, torch.float16)


def needs_master(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _HALVES


class Masters:
    """A 16-bit parameter holds its master, rounded. Any other is its own master."""

    def __init__(self) -> None:
        self._masters: dict[torch.Tensor, torch.Tensor] = {}  # By parameter.

    def read(self, param: torch.Tensor) -> torch.Tensor:
        """The master of `param`, updated with any elements that the script has edited."""
        if not needs_master(param):
            return param
        master, rounded = self._master(param), param.data
        torch.where(master.data.to(param.dtype) == rounded, master.data, rounded, out=master.data)
        return master

    def write(self, param: torch.Tensor, values: torch.Tensor) -> None:
        """Sets `param` and its master. For a complex one, `values` may be pairs of real numbers."""
        if needs_master(param):
            values = self._master(param).data.copy_(values)
        as_real(param.data).copy_(as_real(values))

    @torch.no_grad()
    def publish(self, param: torch.Tensor) -> None:
        """Rounds a master that has been changed into its parameter."""
        if needs_master(param):
            param.copy_(self._masters[param])

    def _master(self, param: torch.Tensor) -> torch.Tensor:
        master = self._masters.get(param)
        if master is None or master.shape != param.shape:
            master = self._masters[param] = nn.Parameter(param.detach().float())
        elif master.device != param.device:
            master = self._masters[param] = nn.Parameter(master.detach().to(param.device))
        return master
