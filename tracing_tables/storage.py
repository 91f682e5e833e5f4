"""Changes to a destination's files. Each can be killed at any point, and `recover` finishes it."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import Timeout

from tracing_tables.dialects import DUCKDB
from tracing_tables.folders import EMPTY_FILE, Folders, draft_of, make_private, sync
from tracing_tables.rows import no_rows, rows_of
from tracing_tables.schema import TABLES

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


class ParquetWriter:
    """Writes query results with a private DuckDB, which works without the GIL and starts on first use."""

    def __init__(self) -> None:
        self._connection: DuckDBPyConnection | None = None

    def draft(self, query: str, target: Path) -> Path:
        """Write the query's rows to disk in full, where no reader sees them yet."""
        import duckdb

        if self._connection is None:
            self._connection = duckdb.connect(
                config={
                    "threads": 1,
                    "autoinstall_known_extensions": False,
                    "preserve_insertion_order": False,
                    "enable_external_file_cache": False,
                }
            )
            # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses to set it.
            if self._connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
                self._connection.execute("SET enable_progress_bar = false")
        draft = draft_of(target)
        try:
            self._connection.execute(
                f"COPY ({query}) TO {DUCKDB.literal(str(draft))} "
                "(FORMAT parquet, USE_TMP_FILE false, ROW_GROUP_SIZE_BYTES '64MB')"
            )
        except duckdb.IOException as error:  # such as a full disk
            draft.unlink(missing_ok=True)
            raise OSError(str(error)) from None
        sync(draft)
        return draft

    def write(self, query: str, target: Path) -> None:
        self.draft(query, target).replace(target)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def publish_segment(folders: Folders, segment: Path, parquet: ParquetWriter) -> None:
    """Move a segment's records into their table. The file's name is fixed, so a repeat adds nothing."""
    target = folders.parquet_for(segment)
    if not target.exists():
        parquet.write(rows_of(segment), target)
    segment.unlink(missing_ok=True)


def finish_merges(folders: Folders) -> None:
    """Swap each merged file for those that it replaces. Its draft was complete before its plan was written."""
    for merge in folders.spool.glob("*.merge"):
        target = folders.parquet_for(merge)
        if not target.exists():
            draft_of(target).replace(target)
        for name in merge.read_text().splitlines():
            target.with_name(name).unlink(missing_ok=True)
        merge.unlink()


@contextmanager
def maintaining(folders: Folders) -> Iterator[None]:
    """While this is held no merge is half done, so each record is in exactly one file."""
    with folders.maintenance_lock():
        finish_merges(folders)
        yield


def create_tables(folders: Folders) -> None:
    def missing() -> list[str]:
        return [table for table in TABLES if not (folders.table(table) / EMPTY_FILE).exists()]

    if missing():
        with folders.maintenance_lock(), closing(ParquetWriter()) as parquet:
            for table in missing():
                make_private(folders.table(table))
                parquet.write(no_rows(table), folders.table(table) / EMPTY_FILE)


def recover(folders: Folders) -> None:
    """Finish what killed processes left. With nothing pending, this needs no right to write."""
    if not any(path.suffix in (".jsonl", ".lock", ".merge") for path in folders.spool.glob("*")):
        return
    with maintaining(folders), closing(ParquetWriter()) as parquet:
        writers = {path.stem for path in folders.spool.glob("*.lock")}
        writers |= {path.name.partition("-")[0] for path in folders.spool.glob("*.jsonl")}
        for writer in writers:
            lock = folders.writer_lock(writer)
            with suppress(Timeout):  # that writer is alive
                with lock:
                    for segment in folders.spool.glob(f"{writer}-*.jsonl"):
                        _drop_zeros(segment)
                        publish_segment(folders, segment, parquet)
                Path(lock.lock_file).unlink(missing_ok=True)


def _drop_zeros(segment: Path) -> None:
    """A power cut leaves zeros where lines were, and DuckDB refuses a whole file for one overlong line."""
    if b"\0" in (data := segment.read_bytes()):
        draft_of(segment).write_bytes(re.sub(b"\0+", b"\n", data))
        sync(draft_of(segment))
        draft_of(segment).replace(segment)


def open_tables(folders: Folders) -> None:
    create_tables(folders)
    recover(folders)
