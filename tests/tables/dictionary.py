"""What a table does, said as plainly as possible. A row is one number, and a step subtracts."""

from collections import Counter
from dataclasses import dataclass, field

BINS = 256
BLOCKS_OF_EACH_SIZE = 32


def bin_of(id):
    x = (id + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) % BINS


@dataclass
class Dictionary:
    """`expire_after` must be below 64, so that rows expire while their era is a single step."""

    step: int = 0
    admit_after: int = 1
    expire_after: int | None = None
    max_rows: int | None = None
    rows: dict = field(default_factory=dict)  # By id, the value and the step that last touched it.
    sightings: dict = field(default_factory=dict)  # Likewise, with a count for the value.
    # Eviction has stopped in this era, having taken so many of its bins.
    era: range = range(0)
    bins: int = 0
    evictions: int = 0

    def values(self):
        return {id: value for id, (value, _) in self.rows.items()}

    def push(self, gradients):
        """A step, with the summed gradient of each id. A row can be touched as it would expire."""
        self.step += 1
        for id, gradient in gradients.items():
            seen = self.sightings.pop(id, (0, 0))[0] + 1
            if id in self.rows or seen >= self.admit_after:
                self.rows[id] = self.rows.get(id, (0, 0))[0] - gradient, self._stamp(id)
            else:
                self.sightings[id] = seen, self._stamp(id)
        self._forget()

    def load(self, values):
        for id, value in values.items():
            self.sightings.pop(id, None)
            self.rows[id] = value, self._stamp(id)
        self._forget()

    def put(self, values):
        """Rows that it has get new values, and keep their steps."""
        for id, value in values.items():
            self.rows[id] = value, self.rows[id][1]

    def delete(self, ids):
        for id in ids:
            self.rows.pop(id, None)
            self.sightings.pop(id, None)

    def alter(self, **options):
        vars(self).update(options)
        self._forget()

    def _is_evicted(self, id, touched):
        return touched < self.era.start or (touched in self.era and bin_of(id) < self.bins)

    def _stamp(self, id):
        """A row that would be born evicted counts as just younger than those that were."""
        return self.era.stop if self._is_evicted(id, self.step) else self.step

    def _era_of(self, touched):
        if touched < self.era.stop:
            return self.era
        sizes = (2**k for k in range(1, 20))
        old_enough = [s for s in sizes if self.step // s - touched // s >= BLOCKS_OF_EACH_SIZE]
        size = max(old_enough, default=1)
        first = touched // size * size
        return range(max(first, self.era.stop), first + size)

    def _forget(self):
        if self.expire_after:
            self._remove(lambda id, touched: touched <= self.step - self.expire_after)
        if not self.max_rows or len(self.rows) <= self.max_rows:
            return
        groups = Counter((self._era_of(at), bin_of(id)) for id, (_, at) in self.rows.items())
        left = len(self.rows)
        for era, bin in sorted(groups, key=lambda group: (group[0].start, group[1])):
            if left > self.max_rows:
                left -= groups[era, bin]
                self.era, self.bins = era, bin + 1
        self.evictions += len(self.rows) - left
        self._remove(self._is_evicted)

    def _remove(self, is_gone):
        for held in (self.rows, self.sightings):
            for id in [id for id, (_, touched) in held.items() if is_gone(id, touched)]:
                del held[id]
