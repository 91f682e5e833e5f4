"""Merges a table's small files."""

import secrets
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tracing_tables.destination import Destination
from tracing_tables.dialects import DUCKDB
from tracing_tables.folders import EMPTY_FILE, Folders, Warehouse, draft_of, existing, sync
from tracing_tables.schema import TABLES
from tracing_tables.storage import ParquetWriter, finish_merges, maintaining, open_tables

_TARGET_BYTES = 128 * 2**20


@dataclass(frozen=True, slots=True)
class Merged:
    """In the table with this three-part name, `files_before` small files became `files_after`."""

    table: str
    files_before: int
    files_after: int


def compact(warehouse: Warehouse, destination: Destination | None = None) -> list[Merged]:
    """Merge the small files of a destination, or of all. Writers may go on meanwhile, but no query should.

    >>> compact("warehouse")  # doctest: +SKIP
    [Merged(table='main.agents.support_otel_spans', files_before=412, files_after=1)]
    """
    merged = []
    for found, folders in existing(warehouse, destination):
        open_tables(folders)
        with maintaining(folders), closing(ParquetWriter()) as parquet:
            _remove_killed_drafts(folders)
            for table in TABLES:
                groups = [group for group in _groups(_small_files(folders, table)) if len(group) > 1]
                for group in groups:
                    _merge(folders, table, group, parquet)
                if groups:
                    merged.append(Merged(f"{found}_{table}", sum(map(len, groups)), len(groups)))
    return merged


def _remove_killed_drafts(folders: Folders) -> None:
    for folder in (folders.spool, *map(folders.table, TABLES)):
        for draft in folder.glob(".merged-*.tmp"):
            draft.unlink()


def _small_files(folders: Folders, table: str) -> list[Path]:
    files = set(folders.table(table).glob("*.parquet")) - {folders.table(table) / EMPTY_FILE}
    # While its segment exists, a file has to stay: it is the proof that the segment was published.
    files -= {folders.parquet_for(segment) for segment in folders.spool.glob("*.jsonl")}
    return sorted(file for file in files if file.stat().st_size < _TARGET_BYTES // 2)


def _groups(files: list[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.stat().st_size
        if size >= _TARGET_BYTES:
            yield group
            group, size = [], 0
    yield group


def _merge(folders: Folders, table: str, files: list[Path], parquet: ParquetWriter) -> None:
    merge = folders.spool / f"merged-{secrets.token_hex(8)}.{table}.merge"
    paths = "[" + ", ".join(DUCKDB.path(file) for file in files) + "]"
    parquet.draft(f"FROM {DUCKDB.parquet(paths)}", folders.parquet_for(merge))
    plan = draft_of(merge)
    plan.write_text("\n".join(file.name for file in files))
    sync(plan)
    plan.replace(merge)  # from here on, the merge will be finished even if we are killed
    finish_merges(folders)
