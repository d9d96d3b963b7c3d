"""Reads TorchRec's configs and inputs, and makes its outputs. Only `keyed_tensor` imports it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import stepwell
from stepwell.torch._bags import refusal

_DTYPES = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}
_MODES = {"SUM": "sum", "MEAN": "mean"}

#: Flat ids, offsets that include the last, and any weights.
Jagged = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def bag_options(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of an `EmbeddingBag` for an `EmbeddingBagConfig`. `given` overrides them."""
    options = {"embedding_dim": config.embedding_dim, **given}
    for option, kind, known in (("mode", "pooling", _MODES), ("dtype", "data_type", _DTYPES)):
        if option not in options:
            if (name := getattr(config, kind).name) not in known:
                raise refusal(config.name, f"its {kind} must be one of {list(known)}, not {name}")
            options[option] = known[name]
    if "init" not in options:
        options["init"] = _nearest_normal(config)
    return options


def features_of(keyed: Any, tables: Sequence[str], weighted: bool) -> dict[str, Jagged]:
    """The parts of a `KeyedJaggedTensor`, which is for those tables."""
    ids, offsets, strides = keyed.values(), keyed.offsets(), keyed.stride_per_key()
    weights = keyed.weights_or_none() if weighted else None
    counts = {int(offsets[-1]), len(ids), len(ids if weights is None else weights)}
    if len(offsets) != sum(strides) + 1 or offsets[0] != 0 or len(counts) > 1:
        raise stepwell.InvalidArgument(
            f"the KeyedJaggedTensor for tables {list(tables)} has {len(strides)} keys, "
            f"{len(offsets) - 1} bags over ids {int(offsets[0])} to {int(offsets[-1])}, "
            f"{len(ids)} ids and {'no' if weights is None else len(weights)} weights; give "
            "lengths or offsets for each key's whole batch, which cover the ids"
        )
    firsts = [0, *itertools.accumulate(strides)]
    starts = offsets[firsts].tolist()
    return {
        key: (
            ids[starts[at] : starts[at + 1]],
            offsets[firsts[at] : firsts[at + 1] + 1] - starts[at],
            None if weights is None else weights[starts[at] : starts[at + 1]],
        )
        for at, key in enumerate(keyed.keys())
    }


def keyed_tensor(pooled: Mapping[str, torch.Tensor], features: Sequence[str], keyed: Any) -> Any:
    """A `KeyedTensor` of `pooled`, which came from those features of a `KeyedJaggedTensor`."""
    from torchrec import KeyedTensor

    parts = list(pooled.values())
    if (inverse := keyed.inverse_indices_or_none()) is not None:  # Its bags were deduplicated.
        places = dict(zip(*inverse, strict=True))
        parts = [part[places[feature]] for part, feature in zip(parts, features, strict=True)]
    widths = [part.shape[1] for part in parts]
    return KeyedTensor(keys=list(pooled), length_per_key=widths, values=torch.cat(parts, dim=1))


def _nearest_normal(config: Any) -> stepwell.Normal | None:
    """The normal distribution with the mean and variance of the config's uniform one."""
    is_uniform = getattr(config.init_fn, "func", None) is torch.nn.init.uniform_
    bounds = config.init_fn.keywords if is_uniform else {}
    low, high = bounds.get("a", 0), bounds.get("b", 1)
    if low != -high:
        raise refusal(
            config.name,
            "the server draws rows from a normal distribution about 0, so it can follow neither an "
            "init_fn nor a range with another centre; give init=stepwell.Normal(std)",
        )
    return stepwell.Normal(high / math.sqrt(3)) if high else None
