"""Takes records quickly and durably, and makes them readable on demand."""

import itertools
import logging
import os
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from io import BufferedWriter
from pathlib import Path
from typing import Self

from tracing_tables import schema
from tracing_tables.destination import Destination
from tracing_tables.encoding import encode
from tracing_tables.export import OtlpExporter
from tracing_tables.folders import Folders, Warehouse
from tracing_tables.records import Annotation, Log, Metric, Record, Span
from tracing_tables.storage import ParquetWriter, create_tables, open_tables, publish_segment

_log = logging.getLogger(__name__)

# A segment is converted in one piece, so its size bounds the memory of a flush.
_SEGMENT_BYTES = 32 * 2**20
_TABLE_OF = {Span: schema.SPANS, Log: schema.LOGS, Metric: schema.METRICS, Annotation: schema.ANNOTATIONS}


class TraceWriter:
    """Writes records into a destination's tables. Any number of threads and processes may do so at once.

    Spans also go to `exporter`, which is closed with the writer. `on_export_error` gets a message for the
    user when some did not arrive, and may be called from any thread.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        destination: Destination,
        exporter: OtlpExporter | None = None,
        on_export_error: Callable[[str], object] = _log.warning,
    ) -> None:
        self._folders = Folders.of(warehouse, destination)
        self._name = secrets.token_hex(8)
        self._segment_numbers = itertools.count()
        self._open: dict[str, BufferedWriter] = {}
        self._sealed: deque[Path] = deque()
        self._closed = False
        self._appending = threading.Lock()
        self._flushing = threading.Lock()
        self._parquet = ParquetWriter()
        self._exporter = exporter

        open_tables(self._folders)
        self._alive = self._folders.writer_lock(self._name)
        self._show_alive()
        if exporter is not None:
            exporter.start(on_export_error)

    def append(self, records: Iterable[Record]) -> None:
        """Spool the records. Once this returns, they outlive the process."""
        lines: defaultdict[str, list[bytes]] = defaultdict(list)
        for record in records:
            lines[_TABLE_OF[type(record)]].append(encode(record))
        with self._appending:
            if self._closed:
                raise ValueError("This TraceWriter is closed. Open a new one to write more records.")
            if not os.path.exists(self._alive.lock_file):
                self._start_again()
            for table, table_lines in lines.items():
                self._spool(table, table_lines)
        if self._exporter is not None:
            self._exporter.submit(lines[schema.SPANS])

    def flush(self) -> None:
        """Make everything appended so far readable. What an error leaves over, the next flush takes up."""
        with self._flushing:
            with self._appending:
                for table in list(self._open):
                    self._seal(table)
                count = len(self._sealed)
            for _ in range(count):
                self._publish(self._sealed[0])
                self._sealed.popleft()

    def close(self) -> None:
        """Flush, wait for the export, and release the spool. Closing again does nothing."""
        with self._appending:
            if self._closed:
                return
            self._closed = True
        try:
            self.flush()
        finally:
            self._parquet.close()
            self._alive.release()
            Path(self._alive.lock_file).unlink(missing_ok=True)
            if self._exporter is not None:
                self._exporter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _show_alive(self) -> None:
        with self._folders.maintenance_lock():  # or a recovery could take the new lock file for a dead one
            self._alive.acquire()

    def _start_again(self) -> None:
        """The warehouse was deleted, and what we had written with it."""
        for table in list(self._open):
            self._seal(table)
        self._alive.release()
        self._show_alive()

    def _publish(self, segment: Path) -> None:
        try:
            if segment.exists():
                create_tables(self._folders)
                publish_segment(self._folders, segment, self._parquet)
        except OSError:
            if segment.exists():  # or else it was deleted just now
                raise

    def _spool(self, table: str, lines: list[bytes]) -> None:
        if table not in self._open:
            name = f"{self._name}-{next(self._segment_numbers):08x}.{table}.jsonl"
            self._open[table] = (self._folders.spool / name).open("xb")
        segment = self._open[table]
        # The leading newline keeps these lines apart from the torn end of a write that failed.
        segment.write(b"\n".join([b"", *lines, b""]))
        segment.flush()
        if segment.tell() >= _SEGMENT_BYTES:
            self._seal(table)

    def _seal(self, table: str) -> None:
        segment = self._open.pop(table)
        self._sealed.append(Path(segment.name))
        segment.close()
