"""Keeps a module and a worker's copy of the model in step with each other."""

import warnings
from collections.abc import Container, Iterable, Mapping

import torch
from torch import nn

import stepwell
from stepwell._arrays import BF16, Array


def _unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            warnings.warn(
                "the module is still wrapped in DistributedDataParallel, which averages the "
                "gradients a second time and stops when any worker does; RemoteOptimizer replaces it",
                stacklevel=4,
            )
        children = list(module._modules)
        has_own = any(module._parameters) or any(module._buffers)
        if has_own or children not in (["module"], ["_orig_mod"]):
            return module
        module = getattr(module, children[0])


def _canonical(name: str) -> str:
    """A tensor's name, whether or not the modules on its path have been compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.numpy()


class Mirror:
    """Names a module's tensors, and moves their values to and from host arrays."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise stepwell.InvalidArgument("the first argument must be the torch.nn.Module")
        self._module = _unwrap(module)
        #: The parameters that the server has, by name. Tied ones are here once.
        self.params: dict[str, torch.Tensor] = {}
        self.names: dict[torch.Tensor, str] = {}
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._server: Mapping[str, torch.Tensor] = {}  # Views of the model's arrays.
        self._versions: list[int] = []
        self._pinned: dict[str, torch.Tensor] = {}

    def name(self, params: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those of the module's parameters by name, in the module's order."""
        wanted = set(params)
        named = {_canonical(n): p for n, p in self._module.named_parameters() if p in wanted}
        if len(named) < len(wanted):
            stray = next(iter(wanted - set(named.values())))
            raise stepwell.InvalidArgument(
                f"the optimizer has a parameter of shape {tuple(stray.shape)} that is not in the "
                "module; pass a module that holds them all, such as a torch.nn.ModuleDict"
            )
        for name, param in named.items():
            if nn.parameter.is_lazy(param) or not param.is_floating_point():
                raise stepwell.InvalidArgument(
                    f"parameter {name!r} is complex, or is lazy and awaits a first forward pass"
                )
            if param.dtype == torch.float64:
                warnings.warn("the server holds float64 parameters as float32", stacklevel=3)
        return dict(named)

    def find_buffers(self) -> dict[str, tuple[nn.Module, str]]:
        """The buffers that belong in a state_dict, as their modules and attributes.

        A module may replace a buffer with a new tensor, so each is looked up when it is needed.
        """
        found = {}
        for path, buffer in self._module.named_buffers():
            parent, _, attribute = path.rpartition(".")
            owner = self._module.get_submodule(parent)
            if attribute not in owner._non_persistent_buffers_set and not buffer.is_complex():
                found[_canonical(path)] = (owner, attribute)
        return found

    def initial_buffers(self) -> dict[str, Array]:
        return self.to_host({name: getattr(*at) for name, at in self.find_buffers().items()})

    def attach(self, model: stepwell.Model) -> None:
        """Pairs the module's tensors with the model's. Call it whenever the model has grown."""
        arrays = {name: entry.array for name, entry in model._replica.by_name.items()}
        self._server = {name: torch.from_numpy(array) for name, array in arrays.items()}
        named = ((_canonical(name), param) for name, param in self._module.named_parameters())
        self.params = {name: param for name, param in named if name in model.params}
        self.names = {param: name for name, param in self.params.items()}
        self._buffers = {n: at for n, at in self.find_buffers().items() if n in model.buffers}

    def is_attached_to_all_of(self, model: stepwell.Model) -> bool:
        return len(self._server) == len(model.params) + len(model.buffers)

    def to_host(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
        """Arrays that share memory with `tensors`, or else with buffers that the next call reuses."""
        staged = {}
        devices = set()
        for name, tensor in tensors.items():
            staged[name] = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
            if not (tensor.is_cpu and staged[name].is_contiguous()):
                staged[name] = self._staging(name, tensor).copy_(staged[name], tensor.is_cuda)
                devices.add(tensor.device)
        _synchronize(devices)
        return {name: _to_numpy(tensor) for name, tensor in staged.items()}

    def changed_buffers(self) -> dict[str, torch.Tensor]:
        """By value, because BatchNorm updates its statistics without raising their versions."""
        buffers = ((name, getattr(*at)) for name, at in self._buffers.items())
        return {name: buffer for name, buffer in buffers if self._differs(name, buffer)}

    def check_untouched(self) -> None:
        """Raises if parameters were written to behind the server's back."""
        if self._versions == [param._version for param in self.params.values()]:
            return
        for (name, param), version in zip(self.params.items(), self._versions, strict=True):
            if param._version != version and self._differs(name, param):
                raise stepwell.InvalidArgument(
                    f"parameter {name!r} was changed in the module, but the server holds the "
                    "weights and would overwrite it; load weights before wrapping the optimizer, "
                    "use restore to go back to a checkpoint, or call pull() to drop the change"
                )

    @torch.no_grad()
    def load(self, keep: Container[str] = ()) -> None:
        """Copies the model's values into the module, except for the buffers in `keep`."""
        targets = self.params | {
            n: getattr(*at) for n, at in self._buffers.items() if n not in keep
        }
        devices = set()
        for name, target in targets.items():
            if target.is_cuda:
                target.copy_(self._staging(name, target).copy_(self._server[name]), True)
                devices.add(target.device)
            else:
                target.copy_(self._server[name])
        _synchronize(devices)
        self._versions = [param._version for param in self.params.values()]

    def _differs(self, name: str, tensor: torch.Tensor) -> bool:
        return not torch.equal(tensor.detach().cpu(), self._server[name].to(tensor.dtype))

    def _staging(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """A contiguous host buffer for one tensor, pinned if that is on a GPU."""
        buffer = self._pinned.get(name)
        if buffer is None or (buffer.shape, buffer.dtype) != (like.shape, like.dtype):
            buffer = torch.empty(
                like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda
            )
            self._pinned[name] = buffer
        return buffer


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
