"""Keeps a copy of a model up to date from its tables' feeds, as a serving process might.

    python examples/pytorch/follow_feed.py movielens    # while movielens.py trains

It needs no PyTorch, and ends when the model's workers have finished.
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, field

import stepwell


@dataclass
class Copy:
    """Values are kept as bytes, so that equal copies have equal bits."""

    params: dict[str, bytes] = field(default_factory=dict)
    rows: dict[str, dict[int, bytes]] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)  # The step that each table's rows show.
    updates: int = field(default=0, compare=False)
    rows_read: int = field(default=0, compare=False)

    def update(self, reader: stepwell.Reader, tables: Iterable[str]) -> None:
        """Reads each table whole the first time, and from then on only what has changed."""
        self.params = {name: value.tobytes() for name, value in reader.params.items()}
        for table in tables:
            while not self._catch_up(reader, table):
                pass
        self.updates += 1

    def _catch_up(self, reader: stepwell.Reader, table: str) -> bool:
        """Returns False, and leaves the rows as they were, if it has to be called again."""
        since = self.steps.get(table)
        try:
            batches = list(reader.scan(table, since))
        except stepwell.FeedBroken:  # The history is gone, or the model was restored.
            del self.steps[table]
            return False
        except stepwell.Unavailable:  # A shard died in mid-scan. The next one waits for it.
            return False
        rows = self.rows[table] = {} if since is None else self.rows[table]
        for batch in batches:
            rows.update(zip(batch.ids.tolist(), map(bytes, batch.values), strict=True))
            for gone in batch.deleted.tolist():
                rows.pop(gone, None)
            self.rows_read += len(batch.ids)
        self.steps[table] = batches[0].global_step
        return True


def follow(name: str, address: str | None = None) -> Copy:
    """Returns once the workers have finished, so it reads a finished model just once."""
    client = stepwell.connect(address)
    reader, copy = client.read(name, wait=True), Copy()
    tables = client.status(name).models[name].tables
    copy.update(reader, tables)
    while not reader.finished:
        reader.pull(after=reader.global_step)
        copy.update(reader, tables)
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description="Follows a model until its training ends.")
    parser.add_argument("name", help="the model's name on the server")
    copy = follow(parser.parse_args().name)
    for table, rows in copy.rows.items():
        print(f"{table} has {len(rows)} rows at step {copy.steps[table]}")
    print(f"read {copy.rows_read} rows in {copy.updates} updates")


if __name__ == "__main__":
    main()
