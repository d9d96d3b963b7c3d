"""Names the leaves of a pytree by their paths."""

from collections.abc import Collection, Iterable
from typing import Any

import jax

#: The keys that lead from the root of a tree to a leaf.
Path = tuple[Any, ...]

_UNNAMED = "value"  # For a tree that is a single leaf.


def named(tree: Any) -> dict[str, Any]:
    """The leaves of `tree` by the names that the server has for them, such as "layers/0/w"."""
    pairs = jax.tree.leaves_with_path(tree)
    names = names_of(path for path, _ in pairs)
    return {name: leaf for name, (_, leaf) in zip(names, pairs, strict=True)}


def names_of(paths: Iterable[Path], taken: Collection[str] = ()) -> list[str]:
    """A name for each path. The names differ from each other, and from those in `taken`."""
    names, used = [], set(taken)
    for path in paths:
        name = first = name_of(path)
        # Keys such as 1 and "1" read alike. No escaped key has a backslash before a digit.
        count = 1
        while name in used:
            count += 1
            name = f"{first}\\{count}"
        used.add(name)
        names.append(name)
    return names


def name_of(path: Path) -> str:
    keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return "/".join(map(_escaped, keys)) or _UNNAMED


def _escaped(key: str) -> str:
    key = key.replace("\\", "\\\\").replace("/", "\\/")
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in key)
