"""Where a served run's spans go: into the tables that the request names, and into its response."""

import asyncio
import base64
import collections
import datetime
from collections.abc import Sequence

from aiquery.folders import make_private
from aiquery.jsontext import Json, to_json
from aiquery.runtime.tracing import Tracer
from aiquery.settings import Settings
from tracing_tables import Destination, Record, Span, TraceWriter

_MOST_OPEN_DESTINATIONS = 16


class TraceTables:
    """One task writes for all runs, so those that end together share a file."""

    def __init__(self, settings: Settings, tracer: Tracer) -> None:
        self._settings = settings
        self._tracer = tracer
        self._writers: collections.OrderedDict[Destination, TraceWriter] = collections.OrderedDict()
        self._waiting: dict[Destination, list[Record]] = {}
        self._writing = asyncio.Lock()

    async def write(self, destination: Destination, records: list[Record]) -> None:
        """Returns once the records can be queried."""
        batch = self._waiting.setdefault(destination, [])
        batch += records
        async with self._writing:
            if self._waiting.get(destination) is batch:
                await asyncio.to_thread(self._write, destination, self._waiting.pop(destination))

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _write(self, destination: Destination, records: list[Record]) -> None:
        writer = self._writer(destination)
        writer.append(records)
        writer.flush()

    def _writer(self, destination: Destination) -> TraceWriter:
        if self._tracer.writer and destination == self._settings.trace_destination:
            return self._tracer.writer
        if destination not in self._writers:
            if len(self._writers) >= _MOST_OPEN_DESTINATIONS:
                self._writers.popitem(last=False)[1].close()
            make_private(self._settings.warehouse)
            self._writers[destination] = TraceWriter(self._settings.warehouse, destination)
        self._writers.move_to_end(destination)
        return self._writers[destination]


def mlflow_trace(records: Sequence[Record]) -> Json:
    """What `mlflow.entities.Trace.from_dict` reads. The first record is the top span."""
    spans = [record for record in records if isinstance(record, Span)]
    top, trace_id = spans[0], f"tr-{spans[0].trace_id}"
    began = datetime.datetime.fromtimestamp(top.start_ns / 1e9, datetime.UTC)
    info = {
        "trace_id": trace_id,
        "trace_location": {"type": "TRACE_LOCATION_TYPE_UNSPECIFIED"},
        "request_time": began.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "execution_duration_ms": (top.end_ns - top.start_ns) // 10**6,
        "state": "OK" if top.error is None else "ERROR",
        "trace_metadata": {"mlflow.trace_schema.version": "3"},
    }
    return {"info": info, "data": {"spans": [_mlflow_span(span, trace_id) for span in spans]}}


def _mlflow_span(span: Span, trace_id: str) -> Json:
    attributes = span.attributes | {"mlflow.traceRequestId": trace_id}
    return {
        "trace_id": _base64(span.trace_id),
        "span_id": _base64(span.span_id),
        "parent_span_id": span.parent_span_id and _base64(span.parent_span_id),
        "name": span.name,
        "start_time_unix_nano": span.start_ns,
        "end_time_unix_nano": span.end_ns,
        "attributes": {name: to_json(value).decode() for name, value in attributes.items()},
        "events": [
            {"name": event.name, "time_unix_nano": event.time_ns, "attributes": dict(event.attributes)}
            for event in span.all_events()
        ],
        "status": {
            "code": "STATUS_CODE_OK" if span.error is None else "STATUS_CODE_ERROR",
            "message": span.error or "",
        },
    }


def _base64(hex_id: str) -> str:
    return base64.b64encode(bytes.fromhex(hex_id)).decode()
