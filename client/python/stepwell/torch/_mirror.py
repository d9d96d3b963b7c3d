"""Keeps a module and a worker's copy of the model in step with each other."""

import itertools
import warnings
from collections.abc import Container, Iterable, Mapping

import torch
from torch import nn

import stepwell
from stepwell._arrays import BF16, Array


def _unwrap(module: nn.Module) -> nn.Module:
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
        warnings.warn(
            "the module is still wrapped in DistributedDataParallel, which averages the "
            "gradients a second time and stops when any worker does; RemoteOptimizer replaces it",
            stacklevel=4,
        )
    while True:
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


def _is_storable(buffer: torch.Tensor) -> bool:
    """Whether the server can hold its values, and they can be copied back into it."""
    if buffer.is_complex() or buffer.layout != torch.strided:
        return False
    return all(step or size < 2 for step, size in zip(buffer.stride(), buffer.shape, strict=True))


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
        # What the module holds, unless someone has changed it.
        self._baseline: Mapping[str, torch.Tensor] = self._server
        self._versions: list[int] | None = None  # The parameters', from the first check on.
        self._staged: dict[tuple[str, torch.dtype], torch.Tensor] = {}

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

    def users(self) -> dict[torch.Tensor, tuple[str, list[nn.Module]]]:
        """Each parameter's name, and the modules that hold it."""
        found: dict[torch.Tensor, tuple[str, list[nn.Module]]] = {}
        for path, module in self._module.named_modules():
            for name, param in module.named_parameters(path, recurse=False):
                found.setdefault(param, (_canonical(name), []))[1].append(module)
        return found

    def find_buffers(self) -> dict[str, tuple[nn.Module, str]]:
        """The buffers that belong in a state_dict, as their modules and attributes.

        A module may replace a buffer with a new tensor, so each is looked up when it is needed.
        """
        found = {}
        for path, buffer in self._module.named_buffers():
            parent, _, attribute = path.rpartition(".")
            owner = self._module.get_submodule(parent)
            if attribute not in owner._non_persistent_buffers_set and _is_storable(buffer):
                found[_canonical(path)] = (owner, attribute)
        return found

    def initial_buffers(self) -> dict[str, Array]:
        # Copies, since a tensor that has lent its memory to NumPy can never be resized.
        buffers = {name: getattr(*at).clone() for name, at in self.find_buffers().items()}
        if any(buffer.dtype == torch.float64 for buffer in buffers.values()):
            warnings.warn("the server holds float64 buffers as float32", stacklevel=3)
        return self.to_host(buffers)

    def aliases(self, params: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """The other names in a state_dict of `params` and of the buffers."""
        buffers = {name: getattr(*at) for name, at in self.find_buffers().items()}
        names = {tensor: name for name, tensor in {**params, **buffers}.items()}
        everything = itertools.chain(
            self._module.named_parameters(remove_duplicate=False),
            self._module.named_buffers(remove_duplicate=False),
        )
        found = ((_canonical(path), names.get(tensor)) for path, tensor in everything)
        return {alias: name for alias, name in found if name is not None and name != alias}

    def attach(self, model: stepwell.Model) -> None:
        """Pairs the module's tensors with the model's. Call it whenever the model has grown."""
        arrays = {name: entry.array for name, entry in model._replica.by_name.items()}
        self._server = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self._baseline = self._server
        named = ((_canonical(name), param) for name, param in self._module.named_parameters())
        self.params = {name: param for name, param in named if name in model.params}
        self.names = {param: name for name, param in self.params.items()}
        self._versions = None
        self._buffers = {n: at for n, at in self.find_buffers().items() if n in model.buffers}

    def is_attached_to_all_of(self, model: stepwell.Model) -> bool:
        return len(self._server) == len(model.params) + len(model.buffers)

    @property
    def behind(self) -> bool:
        """Whether the module has yet to see the result of an interrupted round."""
        return self._baseline is not self._server

    def fall_behind(self) -> None:
        """Notes the module's values, since the model's may now move on without being loaded."""
        tensors = self.params | self._current_buffers()
        self._baseline = {name: t.detach().to("cpu", copy=True) for name, t in tensors.items()}

    def to_host(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
        """Arrays that share memory with `tensors`, or with buffers that the next call reuses."""
        arrays = {}
        devices = set()
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                tensor = tensor.detach()
            if tensor.is_sparse:
                tensor = tensor.to_dense()
            if not (tensor.is_cpu and tensor.is_contiguous()):
                devices.add(tensor.device)
                tensor = self._staging(name, tensor).copy_(tensor, non_blocking=tensor.is_cuda)
            arrays[name] = _to_numpy(tensor)
        _synchronize(devices)
        return arrays

    def changed_buffers(self) -> dict[str, torch.Tensor]:
        """By value, because BatchNorm updates its statistics without raising their versions."""
        return {
            n: buffer for n, buffer in self._current_buffers().items() if self._differs(n, buffer)
        }

    def check_untouched(self) -> None:
        """Raises if parameters were written to behind the server's back.

        The first check reads every value, and so sees writes through `.data` too. Later ones read
        only the parameters whose version has risen.
        """
        versions = self._current_versions()
        if versions == self._versions:
            return
        known = self._versions or [-1] * len(versions)
        for (name, param), now, before in zip(self.params.items(), versions, known, strict=True):
            if now != before and self._differs(name, param):
                raise stepwell.InvalidArgument(
                    f"parameter {name!r} was changed in the module, but the server holds the "
                    "weights and would overwrite it; load weights before wrapping the optimizer, "
                    "use restore to go back to a checkpoint, or call pull() to drop the change"
                )
        self._versions = versions

    def check_not_replaced(self) -> None:
        """Raises if the module has swapped parameters for others, which no step would reach."""
        current = set(self._module.parameters())
        for name, param in self.params.items():
            if param.requires_grad and param not in current:
                raise stepwell.InvalidArgument(
                    f"parameter {name!r} was replaced in the module, as load_state_dict("
                    "assign=True) does; load weights before making the optimizer"
                )

    @torch.no_grad()
    def load(self, keep: Container[str] = ()) -> None:
        """Copies the model's values into the module, except for the tensors in `keep`."""
        devices = set()
        for name, target in (self.params | self._current_buffers()).items():
            if name in keep:
                continue
            if target.is_cuda:
                staged = self._staging(name, target).copy_(self._server[name])
                target.copy_(staged, non_blocking=True)
                devices.add(target.device)
            else:
                target.copy_(self._server[name])
        _synchronize(devices)
        self._baseline = self._server
        if self._versions is not None:
            self._versions = self._current_versions()

    def _current_buffers(self) -> dict[str, torch.Tensor]:
        return {name: getattr(*at) for name, at in self._buffers.items()}

    def _current_versions(self) -> list[int]:
        return [param._version for param in self.params.values()]

    def _differs(self, name: str, tensor: torch.Tensor) -> bool:
        return not torch.equal(tensor.cpu(), self._baseline[name].to(tensor.dtype))

    def _staging(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """A contiguous host buffer for one tensor, pinned if that is on a GPU."""
        buffer = self._staged.get((name, like.dtype))
        if buffer is None or buffer.shape != like.shape:
            buffer = torch.empty(
                like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda
            )
            self._staged[name, like.dtype] = buffer
        return buffer


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
