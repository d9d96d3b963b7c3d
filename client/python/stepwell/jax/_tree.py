"""Turns pytrees into arrays by name, and back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import stepwell
from stepwell._arrays import Array, DType
from stepwell.jax._paths import Path, name_of, names_of


@dataclass(frozen=True, slots=True)
class _Leaf:
    """What a leaf is, apart from its values."""

    name: str
    dtype: DType
    sharding: jax.sharding.Sharding | None  # If it was committed to devices.
    device: Any  # Where it was otherwise. None stands for JAX's default.

    def place(self, values: Array) -> jax.Array:
        # On a CPU, JAX may use an array's memory as it is, and the next step overwrites `values`.
        own = values.astype(self.dtype, copy=True)
        placed: jax.Array
        if self.device is None:
            placed = jax.device_put(own, self.sharding)
        else:
            with jax.default_device(self.device):
                placed = jax.device_put(own)
        return placed


class Tree:
    """The structure of a pytree, with each leaf's name, type and placement. It holds no values."""

    def __init__(self, what: str, tree: Any, root: Path = (), taken: Collection[str] = ()) -> None:
        """`what` names it in errors. Its leaves' names start with `root`, and are not `taken`."""
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        names = names_of((root + path for path, _ in pairs), taken)
        self._what = what
        self._leaves = {
            path: _describe(name, leaf) for name, (path, leaf) in zip(names, pairs, strict=True)
        }
        if len(self._leaves) < len(pairs):
            raise stepwell.InvalidArgument(
                f"two leaves of {what} have one path; have each node give its children keys that "
                "differ"
            )
        self.names = set(names)
        #: The names of the leaves that hold integers or flags.
        self.integers = {
            leaf.name
            for leaf in self._leaves.values()
            if not jnp.issubdtype(leaf.dtype, jnp.floating)
        }

    def to_arrays(self, what: str, tree: Any) -> dict[str, Array]:
        """The leaves of a tree of this structure, on the host. None leaves out a leaf or a node."""
        given = dict(jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None))
        left_out = {path for path, leaf in given.items() if leaf is None}
        for path, leaf in given.items():
            if leaf is not None and path not in self._leaves:
                raise self._mismatch(what, f"a leaf at {_place(path)}, and {self._what} has none")
            _check_not_traced(leaf)
        for path in self._leaves:
            if path not in given and left_out.isdisjoint(path[:n] for n in range(len(path))):
                raise self._mismatch(what, f"nothing at {_place(path)}, not even None")
        leaves = {self._leaves[p].name: leaf for p, leaf in given.items() if leaf is not None}
        names, arrays = list(leaves), jax.device_get(list(leaves.values()))
        return dict(zip(names, arrays, strict=True))

    def from_arrays(self, arrays: Mapping[str, Array]) -> Any:
        """A tree of new device arrays."""
        leaves = [leaf.place(arrays[leaf.name]) for leaf in self._leaves.values()]
        return jax.tree.unflatten(self._structure, leaves)

    def _mismatch(self, what: str, found: str) -> stepwell.InvalidArgument:
        return stepwell.InvalidArgument(
            f"{what} must have the structure of {self._what}, but has {found}"
        )


def check_not_tracing() -> None:
    """Raises under `jit`, where a call would run once in tracing and never when compiled."""
    _check_not_traced(jax.device_put(np.float32(0)))


def _check_not_traced(value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise stepwell.InvalidArgument(
            "the model is a server's, so it cannot be used under jit, scan, grad or vmap; "
            "transform the function that takes params and returns gradients, and call the model "
            "outside it"
        )


def _place(path: Path) -> str:
    return repr(name_of(path)) if path else "the root"


def _describe(name: str, leaf: Any) -> _Leaf:
    _check_not_traced(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise stepwell.InvalidArgument(
            f"leaf {name!r} is a {type(leaf).__name__} and not an array; make it None, or a static "
            "field of its node"
        )
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise stepwell.InvalidArgument(
            f"leaf {name!r} is of type {dtype}, and the server holds only floats, integers and "
            "flags; split a complex array in two, and get keys by fold_in(key, model.global_step)"
        )
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if not isinstance(leaf, jax.Array):
        return _Leaf(name, dtype, None, None)
    if not leaf.is_fully_addressable:
        raise stepwell.InvalidArgument(
            f"leaf {name!r} is spread over several processes; make each process a worker, with "
            "all of the model on its own devices"
        )
    if leaf.committed:
        return _Leaf(name, dtype, leaf.sharding, None)
    return _Leaf(name, dtype, None, next(iter(leaf.devices())))
