"""Spooled spans as OTLP protobuf requests. This is the one module that needs the `otlp` extra."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tracing_tables.records import SERVICE_NAME

# Databricks takes under 9 MiB a request.
_MAX_REQUEST_BYTES = 8 * 2**20
# Parsers stop at 100 nested messages, and a level of JSON takes up to three.
_MAX_DEPTH = 24


def requests(lines: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
    """Request bodies for these spans, each with the number of spans in it."""
    spans: list[Span] = []
    size = 0
    for line in lines:
        record = orjson.loads(line)
        span = _span(record, _MAX_DEPTH)
        if span.ByteSize() > _MAX_REQUEST_BYTES:  # short numbers are far smaller as JSON text
            span = _span(record, 0)
        if spans and size + span.ByteSize() > _MAX_REQUEST_BYTES:
            yield _request(spans), len(spans)
            spans, size = [], 0
        spans.append(span)
        size += span.ByteSize()
    yield _request(spans), len(spans)


def rejected_spans(reply: bytes, sent: int) -> int:
    """How many of the spans a successful reply says that the server did not keep."""
    try:
        rejected = int(ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans)
    except DecodeError:
        return 0
    return min(max(rejected, 0), sent)


def _request(spans: list[Span]) -> bytes:
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    _add_members(resource_spans.resource.attributes, {"service.name": SERVICE_NAME}, 0)
    scope_spans = resource_spans.scope_spans.add()
    scope_spans.scope.name = SERVICE_NAME
    scope_spans.spans.extend(spans)
    return bytes(request.SerializeToString())


def _span(record: dict[str, Any], depth: int) -> Span:
    span = Span(
        trace_id=bytes.fromhex(record["trace_id"]),
        span_id=bytes.fromhex(record["span_id"]),
        parent_span_id=bytes.fromhex(record["parent_span_id"] or ""),
        flags=1,
        name=record["name"],
        kind=Span.SpanKind.Value(f"SPAN_KIND_{record['kind']}"),
        start_time_unix_nano=record["start_ns"],
        end_time_unix_nano=record["end_ns"],
    )
    span.status.code = Status.STATUS_CODE_OK if record["error"] is None else Status.STATUS_CODE_ERROR
    span.status.message = record["error"] or ""
    _add_members(span.attributes, record["attributes"], depth)
    for event in record["events"]:
        added = span.events.add(name=event["name"], time_unix_nano=event["time_ns"])
        _add_members(added.attributes, event["attributes"], depth)
    return span


def _add_members(pairs: Any, members: dict[str, Any], depth: int) -> None:
    for key, value in members.items():
        _set(pairs.add(key=key).value, value, depth)


def _set(target: AnyValue, value: Any, depth: int) -> None:
    if isinstance(value, str):
        target.string_value = value
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and value < 2**63:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, dict) and depth:
        target.kvlist_value.SetInParent()
        _add_members(target.kvlist_value.values, value, depth - 1)
    elif isinstance(value, list) and depth:
        target.array_value.SetInParent()
        for item in value:
            _set(target.array_value.values.add(), item, depth - 1)
    elif value is not None:
        target.string_value = orjson.dumps(value).decode()
