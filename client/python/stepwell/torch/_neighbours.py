"""The wrapped optimizers of one thread, which share its training loop and may share a module."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Roll(Generic[T]):
    """Lists things by the thread that added them, oldest first, without keeping them alive."""

    def __init__(self) -> None:
        self._local = threading.local()

    def join(self, key: object, item: T) -> "Place[T]":
        """Adds `item` to this thread's list, in place of any other with the same `key`."""
        if not hasattr(self._local, "items"):
            self._local.items, self._local.clock = weakref.WeakValueDictionary(), itertools.count(1)
        self._local.items.pop(key, None)
        self._local.items[key] = item
        return Place(self._local.items, self._local.clock, key, id(item))


class Place(Generic[T]):
    """One item's place in a `Roll`. It stays with the thread that joined."""

    def __init__(
        self,
        items: "weakref.WeakValueDictionary[object, T]",
        clock: Iterator[int],
        key: object,
        identity: int,
    ) -> None:
        self._items, self._clock, self._key, self._identity = items, clock, key, identity

    def now(self) -> int:
        """A logical clock that all of the thread's items share. Each call returns more."""
        return next(self._clock)

    def others(self) -> list[T]:
        if len(self._items) < 2 or not self._is_listed():
            return []
        return [item for item in self._items.values() if id(item) != self._identity]

    def leave(self) -> None:
        if self._is_listed():
            del self._items[self._key]

    def _is_listed(self) -> bool:
        return id(self._items.get(self._key)) == self._identity
