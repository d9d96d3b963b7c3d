"""What a script ends with, in a form that can leave its process and be compared."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch


class Value(NamedTuple):
    kind: str
    array: np.ndarray


def of_script(names):
    """What a script has left in its globals `shared` and `own`."""
    return {name: flatten(names.get(name, {}), name) for name in ("shared", "own")}


def flatten(thing, path):
    """The tensors, numbers and strings in nested containers, as a `Value` for each path."""
    if isinstance(thing, Mapping | list | tuple):
        items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        parts = (flatten(item, f"{path}/{key}") for key, item in items)
        return {name: value for part in parts for name, value in part.items()}
    if isinstance(thing, torch.Tensor):
        wide = thing.float() if thing.dtype == torch.bfloat16 else thing
        return {path: Value(str(thing.dtype), wide.detach().numpy().copy())}
    if isinstance(thing, int | float):
        return {path: Value("number", np.array(float(thing)))}
    return {path: Value("other", np.array(repr(thing)))}


def same_bits(got, wanted):
    return got.tobytes() == wanted.tobytes()


def same_to_rounding(got, wanted):
    if wanted.dtype.kind not in "fc":
        return same_bits(got, wanted)
    return np.allclose(got, wanted, rtol=1e-4, atol=1e-5)


def differences(got, wanted, same):
    """A line for each value that is missing, extra, or not the `same`."""
    lines = [f"{name} is missing" for name in wanted if name not in got]
    lines += [f"{name} is extra" for name in got if name not in wanted]
    for name in (name for name in wanted if name in got):
        ours, theirs = got[name], wanted[name]
        if (ours.kind, ours.array.shape) != (theirs.kind, theirs.array.shape):
            lines.append(f"{name} is {_form(ours)}, and not {_form(theirs)}")
        elif not same(ours.array, theirs.array):
            lines.append(f"{name} {_mismatch(ours.array, theirs.array)}")
    return lines


def _form(value):
    return f"{value.kind} {list(value.array.shape)}"


def _mismatch(got, wanted):
    if wanted.dtype.kind in "fc" and wanted.size > 1:
        unequal = got != wanted
        return f"is off by {np.abs(got[unequal] - wanted[unequal]).max(initial=0):.3g}"
    return f"is {got.tolist()}, and not {wanted.tolist()}"
