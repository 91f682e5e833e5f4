"""Reads traces back as spans."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import orjson

from tracing_tables.destination import Destination
from tracing_tables.folders import Warehouse, existing
from tracing_tables.records import Event, Span, exception_type
from tracing_tables.schema import SPANS
from tracing_tables.storage import maintaining, recover

_COLUMNS = [
    *("trace_id", "span_id", "parent_span_id", "name", "kind"),
    *("start_time_unix_nano", "end_time_unix_nano", "attributes", "events", "status"),
]


def read_traces(
    warehouse: Warehouse, trace_ids: Iterable[str], destination: Destination | None = None
) -> dict[str, list[Span]]:
    """The spans of each trace in order of start, from one destination or all. An unknown id has no entry."""
    import pyarrow as pa
    import pyarrow.dataset as ds

    wanted = ds.field("trace_id").isin(pa.array(set(trace_ids), pa.string()))
    traces: dict[str, list[Span]] = {}
    for _, folders in existing(warehouse, destination):
        recover(folders)
        with maintaining(folders) if os.access(folders.spool, os.W_OK) else nullcontext():
            files = [str(file) for file in folders.table(SPANS).glob("*.parquet")]
            found = ds.dataset(files, format="parquet").to_table(_COLUMNS, wanted) if files else pa.table({})
        for row in found.to_pylist():
            traces.setdefault(row["trace_id"], []).append(_span(row))
    for spans in traces.values():
        spans.sort(key=lambda span: span.start_ns)
    return traces


def _span(row: dict[str, Any]) -> Span:
    events = [Event(e["name"], e["time_unix_nano"], _attributes(e)) for e in row["events"]]
    span = Span(
        row["trace_id"],
        row["span_id"],
        row["parent_span_id"],
        row["name"],
        row["start_time_unix_nano"],
        row["end_time_unix_nano"],
        _attributes(row),
        kind=row["kind"].removeprefix("SPAN_KIND_"),
        error=row["status"]["message"],
    )
    if span.error is not None:
        span.error_type = exception_type(events)
        events = [event for event in events if event != span.exception_event()]
    span.events = tuple(events)
    return span


def _attributes(row: dict[str, Any]) -> dict[str, Any]:
    attributes: dict[str, Any] = orjson.loads(row["attributes"] or "{}")
    return attributes
