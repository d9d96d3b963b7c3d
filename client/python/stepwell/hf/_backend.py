"""An Accelerator whose steps the server takes. `Trainer` and `Accelerator` both build on it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import accelerate
import torch
from torch import nn

import stepwell
from stepwell._optimizers import Clip
from stepwell.hf import _refusals
from stepwell.hf._clipping import pending_norm
from stepwell.hf._job import Job, PreparedOptimizer
from stepwell.hf._place import Place, stop_keeping_workers


class Backend(accelerate.Accelerator):  # type: ignore[misc]
    """Wraps no model in DistributedDataParallel, and opens a job for the optimizers."""

    @classmethod
    def in_place_of(cls, stock: Any, name: str, options: Mapping[str, Any]) -> "Backend":
        """Makes a Backend from the `stock` accelerator that Transformers has made, and not used."""
        backend: Backend = cls.__new__(cls)
        backend.__dict__.update(vars(stock))
        backend._set_up(name, options)
        return backend

    def _set_up(self, name: str, options: Mapping[str, Any]) -> None:
        _refusals.check_accelerator(self)
        self._name, self._options = name, options
        self.begin_job([], [])

    def begin_job(self, modules: list[nn.Module], places: list[Place]) -> None:
        """Forgets any earlier job. The next is opened when its optimizers are prepared."""
        self.job: Job | None = None
        self._modules, self._places = modules, places

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        prepared = list(args)
        placements = device_placement or [None] * len(args)
        # Models come first, so that their parameters are on their devices when the job is opened.
        for at, (each, placement) in enumerate(zip(args, placements, strict=True)):
            if isinstance(each, nn.Module):
                prepared[at] = self.prepare_model(each, placement)
        plain = [at for at, each in enumerate(args) if _is_plain_optimizer(each)]
        for at, optimizer in zip(plain, self._open([args[at] for at in plain]), strict=True):
            prepared[at] = optimizer
        return super().prepare(*prepared, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if accelerate.utils.model_has_dtensor(model):
            raise _refusals.refuse_splitting("a sharded model")
        if not getattr(model, "_is_accelerate_prepared", False) and model not in self._modules:
            self._modules.append(model)
        # Evaluation mode leaves out only the wrapper that would average the gradients.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        stop_keeping_workers(loader)
        return loader

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if _is_plain_optimizer(optimizer):
            [optimizer] = self._open([optimizer])
        return super().prepare_optimizer(optimizer, device_placement)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self.job:
            self.job.check_between_steps()
        if not self._is_replaying:
            super().backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if not self._is_replaying:
            super().unscale_gradients(self.job.remote if self.job else optimizer)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """With several workers, the norm that it returns can be read after the step."""
        if self.job is None or self._is_replaying:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.job.check_between_steps()
        if self.num_processes == 1:
            norm = super().clip_grad_norm_(parameters, max_norm, norm_type)
        elif norm_type != 2:
            raise stepwell.InvalidArgument("with several workers, norm_type must be 2")
        else:
            clip = None if max_norm == math.inf else stepwell.ClipNorm(max_norm)
            self._clip_on_server(self.job, parameters, clip)
            norm = pending_norm(self.device)
        self.job.norms.append(norm)
        return norm

    def clip_grad_value_(self, parameters: Iterable[torch.Tensor], clip_value: float) -> None:
        if self._is_replaying:
            return
        if self.job is None or self.num_processes == 1:
            super().clip_grad_value_(parameters, clip_value)
        else:
            self._clip_on_server(self.job, parameters, stepwell.ClipValue(clip_value))

    @property
    def _is_replaying(self) -> bool:
        return self.job is not None and self.job.is_replaying

    def _clip_on_server(
        self, job: Job, parameters: Iterable[torch.Tensor], clip: Clip | None
    ) -> None:
        job.check_between_steps()
        listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        if not (self.sync_gradients and job.can_clip(listed)):
            raise stepwell.InvalidArgument(
                "with several workers the server clips their mean gradient, once in a step; clip "
                "all the optimizer's parameters in one call, under `if accelerator.sync_gradients`"
            )
        self.unscale_gradients()
        job.remote.clip = clip

    def _open(self, optimizers: list[torch.optim.Optimizer]) -> list[PreparedOptimizer]:
        if not optimizers:
            return []
        if self.job is not None:
            raise stepwell.InvalidArgument(
                "a job has one set of optimizers; pass them all to one call of prepare()"
            )
        stepped = {id(p) for each in optimizers for g in each.param_groups for p in g["params"]}
        modules = [m for m in self._modules if not stepped.isdisjoint(map(id, m.parameters()))]
        if not modules:
            raise stepwell.InvalidArgument("prepare the model before its optimizer, or with it")
        module = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        self.job = Job(self, module, optimizers, self._places, self._name, self._options)
        self._note_opened(self.job)
        return self.job.optimizers

    def _note_opened(self, job: Job) -> None:
        """Tells a subclass that `job` has been opened."""


def _is_plain_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer) and not isinstance(value, PreparedOptimizer)
