"""Where a destination's files lie.

<warehouse>/<catalog>/<schema>/
    <prefix>_<table>/<name>.parquet     immutable; no other file here ends in .parquet
    .<prefix>_spool/
        <writer>.lock                   held for as long as the writer lives
        <writer>-<n>.<table>.jsonl      a segment, which becomes <writer>-<n>.parquet
        <name>.<table>.merge            the files that <name>.parquet replaces
        maintenance                     locked to create, recover, compact or read traces
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from tracing_tables.destination import Destination
from tracing_tables.schema import SPANS

Warehouse = str | os.PathLike[str]

# Both engines refuse a folder without files, so each table has this one, with no rows.
EMPTY_FILE = "empty.parquet"


@dataclass(frozen=True)
class Folders:
    root: Path
    prefix: str

    @classmethod
    def of(cls, warehouse: Warehouse, destination: Destination) -> Self:
        root = Path(warehouse).resolve() / destination.catalog_name / destination.schema_name
        return cls(root, destination.table_prefix)

    @property
    def spool(self) -> Path:
        return self.root / f".{self.prefix}_spool"

    def table(self, table: str) -> Path:
        return self.root / f"{self.prefix}_{table}"

    def parquet_for(self, pending: Path) -> Path:
        """The table file that a segment or a merge in the spool folder turns into."""
        name, table, _ = pending.name.split(".")
        return self.table(table) / f"{name}.parquet"

    def maintenance_lock(self) -> FileLock:
        make_private(self.spool)
        return FileLock(self.spool / "maintenance")

    def writer_lock(self, writer: str) -> FileLock:
        return FileLock(self.spool / f"{writer}.lock", blocking=False, thread_local=False)


def existing(warehouse: Warehouse, destination: Destination | None) -> Iterator[tuple[Destination, Folders]]:
    """The destinations that have tables in the warehouse, or only the one given."""
    for spans in sorted(Path(warehouse).glob(f"*/*/*_{SPANS}")):
        catalog, schema = spans.parts[-3:-1]
        try:
            found = Destination(catalog, schema, spans.name.removesuffix(f"_{SPANS}"))
        except ValueError:
            continue
        if destination in (None, found):
            yield found, Folders.of(warehouse, found)


def make_private(folder: Path) -> None:
    # `mkdir(parents=True)` would give the mode to the last folder only.
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def draft_of(target: Path) -> Path:
    """Where `target` is written first, under a name that neither engine reads."""
    return target.with_name(f".{target.name}.tmp")


def sync(file: Path) -> None:
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())
