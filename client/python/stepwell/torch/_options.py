"""Translates the options and the state of PyTorch's optimizers into Stepwell's."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

import stepwell
from stepwell.torch import _state
from stepwell.torch._group_options import plain

_KINDS: dict[type[torch.optim.Optimizer], type[stepwell.Optimizer]] = {
    getattr(torch.optim, name): getattr(stepwell, name.removeprefix("Sparse"))
    for name in (
        *("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "SparseAdam", "Adadelta", "Adafactor"),
        *("Adamax", "ASGD", "Muon", "NAdam", "RAdam", "Rprop"),
    )
    if hasattr(torch.optim, name)  # Older versions of PyTorch lack some.
}

# The slots that an optimizer uses only with a certain option, and a value that turns it on.
_OPTIONAL_SLOTS: dict[str, tuple[str, float | bool]] = {
    "momentum_buffer": ("momentum", 0.9),
    "max_exp_avg_sq": ("amsgrad", True),
    "grad_avg": ("centered", True),
}

_ON_THE_WORKERS = "train with stepwell.torch.DiLoCo, whose inner optimizer may be any"


def translator_for(optimizer: torch.optim.Optimizer) -> "Translator":
    """Raises unless the server can step as `optimizer` does."""
    # The exact type, because a subclass may step in a way that the server knows nothing of.
    kind = type(optimizer)
    if kind in _KINDS:
        return Translator(optimizer, _KINDS[kind])
    if (kind.__module__, kind.__qualname__) == ("transformers.optimization", "Adafactor"):
        return _TransformersAdafactor(optimizer, stepwell.Adafactor)
    raise stepwell.InvalidArgument(
        f"the server cannot step as {kind.__name__} does; wrap one of torch.optim's "
        f"{', '.join(each.__name__ for each in _KINDS)} itself, and not a subclass or another "
        f"wrapper, or {_ON_THE_WORKERS}"
    )


class Translator:
    """Translates for one optimizer, which it does not keep alive."""

    def __init__(self, optimizer: torch.optim.Optimizer, kind: type[stepwell.Optimizer]) -> None:
        self.defaults = optimizer.defaults
        decoupled = kind is stepwell.Adam and self.defaults.get("decoupled_weight_decay")
        self.kind = stepwell.AdamW if decoupled else kind
        #: Whether it can step tables alone.
        self.sparse_only = isinstance(optimizer, torch.optim.SparseAdam)
        #: Whether, without momentum or decay, it moves only the rows that have gradients.
        self.can_be_lazy = self.sparse_only or kind in (stepwell.SGD, stepwell.Adagrad)
        # PyTorch ignores any other key of a group, even one that Stepwell has as an option.
        self._names = [f.name for f in dataclasses.fields(self.kind) if f.name in self.defaults]
        #: Options that PyTorch goes by whatever a group says.
        self.fixed: dict[str, Any] = {}
        if kind is stepwell.Adagrad:
            self.fixed["initial_accumulator_value"] = self.defaults["initial_accumulator_value"]
        if kind is stepwell.AdamW and self.defaults.get("decoupled_weight_decay"):
            self.fixed["decoupled_weight_decay"] = True

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The options in a group that decide a step. How PyTorch would compute it is left out."""
        group = {**group, **self.fixed}
        if group.get("differentiable"):
            raise stepwell.InvalidArgument("autograd cannot follow a step that the server takes")
        decoupled = self.kind is stepwell.AdamW
        kind_says = decoupled or self.kind is stepwell.Adam
        if kind_says and bool(group.get("decoupled_weight_decay", decoupled)) != decoupled:
            raise stepwell.InvalidArgument("decoupled_weight_decay must be the same in every group")
        options = {name: plain(group[name]) for name in self._names if name in group}
        if self.kind is stepwell.Adafactor and options["eps"][0] is None:
            options["eps"] = (_epsilon_of(group.get("params", ())), options["eps"][1])
        return options

    def optimizer(
        self, group: Mapping[str, Any], accepting: Collection[str] = ()
    ) -> stepwell.Optimizer:
        """The optimizer for `group`, with the options on that the slots in `accepting` need.

        The server refuses a slot that no option uses, whereas PyTorch keeps it in case one is
        turned on later. The options turned on here affect no step, as every step brings its own.
        """
        options = self.options(group)
        for slot, (name, on) in _OPTIONAL_SLOTS.items():
            if name in options and slot in accepting:
                options[name] = options[name] or on
        return self.kind(**options)

    def check_steps(self, name: str, param: torch.Tensor) -> None:
        """Raises if the plain optimizer would refuse that parameter, which is not a table."""
        if self.sparse_only:
            raise stepwell.InvalidArgument(
                f"SparseAdam cannot step {name!r}: it takes tables, and the untied weights of "
                "embeddings with sparse=True and no max_norm; give the rest to another optimizer"
            )
        if param.is_complex() and self.kind in (stepwell.Adafactor, stepwell.Muon):
            raise stepwell.InvalidArgument(
                f"{self.kind.__name__} cannot step {name!r}, which is complex; give it to another "
                "optimizer"
            )

    def from_plain(self, slots: Mapping[str, Any]) -> Mapping[str, Any]:
        """One parameter's state in the plain optimizer, with the server's names and shapes."""
        return slots

    def to_plain(self, state: Mapping[str, Any], param: torch.Tensor) -> dict[str, Any]:
        """The state that the server has for `param`, as the plain optimizer would hold it."""
        slots: dict[str, Any] = _state.for_torch(self.kind, state, param)
        # SparseAdam keeps its "step" as an int.
        return slots | {"step": state["step"]} if self.sparse_only else slots


class _TransformersAdafactor(Translator):
    """Transformers' Adafactor follows the paper, and has its own names for options and state."""

    # For each factor: the server's name, and the dimension of size 1 that Transformers leaves out.
    _FACTORS = (("exp_avg_sq_row", "row_var", -1), ("exp_avg_sq_col", "col_var", -2))

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        relative, scaled = bool(group["relative_step"]), bool(group["scale_parameter"])
        for what, is_used in (
            ("beta1", group["beta1"] is not None),
            ("warmup_init", relative and group["warmup_init"]),
            # It would decay by the scaled rate, where the server goes by the group's.
            (
                "weight_decay with relative_step or scale_parameter",
                group["weight_decay"] and (relative or scaled),
            ),
        ):
            if is_used:
                raise stepwell.InvalidArgument(
                    f"the server's Adafactor has no {what} as Transformers' does; leave that out, "
                    f"or {_ON_THE_WORKERS}"
                )
        square_eps, least_scale = plain(group["eps"])
        return {
            "lr": 1e-2 if relative else plain(group["lr"]),
            "beta2_decay": plain(group["decay_rate"]),
            "eps": (0, least_scale),
            "d": plain(group["clip_threshold"]),
            "weight_decay": plain(group["weight_decay"]),
            "square_eps": square_eps,
            "relative_step": relative,
            "scale_parameter": scaled,
        }

    def from_plain(self, slots: Mapping[str, Any]) -> Mapping[str, Any]:
        renamed = {name: value for name, value in slots.items() if name != "RMS"}
        if "exp_avg_sq" in renamed:
            renamed["variance"] = renamed.pop("exp_avg_sq")
        for theirs, ours, dimension in self._FACTORS:
            if theirs in renamed:
                renamed[ours] = renamed.pop(theirs).unsqueeze(dimension)
        return renamed

    def to_plain(self, state: Mapping[str, Any], param: torch.Tensor) -> dict[str, Any]:
        slots = super().to_plain(state, param)
        if "variance" in slots:
            slots["exp_avg_sq"] = slots.pop("variance")
        for theirs, ours, dimension in self._FACTORS:
            if ours in slots:
                slots[theirs] = slots.pop(ours).squeeze(dimension)
        # Each step works "RMS" out again before it uses it.
        rms = param.detach().float().square().mean().sqrt().cpu()
        return slots | {"step": state["step"], "RMS": rms}


def _epsilon_of(params: Collection[torch.Tensor]) -> float | None:
    """The first of Adafactor's `eps`, which by default depends on the parameters' type."""
    dtypes = {param.dtype for param in params if param.requires_grad}
    if len(dtypes) > 1:
        raise stepwell.InvalidArgument(
            "Adafactor's default eps depends on the type of the parameters, and a group has "
            "several types; give the first of eps, or put each type in a group of its own"
        )
    return torch.finfo(dtypes.pop()).eps if dtypes else None
