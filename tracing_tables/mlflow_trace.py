"""Reads the trace that an agent returns with its answer."""

from collections.abc import Mapping
from typing import Any, get_args

import orjson

from tracing_tables.records import Event, Span, SpanKind, exception_type, new_span_id

_KINDS: dict[str, SpanKind] = {f"SPAN_KIND_{kind}": kind for kind in get_args(SpanKind)}


def spans_from_mlflow(trace: Any, trace_id: str, parent_span_id: str) -> list[Span]:
    """The spans of an MLflow trace as part of ours, with its top spans under `parent_span_id`.

    Spans get new ids, since an agent may return the same ones twice. Whatever cannot be read is left out.

    >>> trace = {"data": {"spans": [{"name": "search", "start_time": 1}, {"name": "no start"}]}}
    >>> [span.name for span in spans_from_mlflow(trace, "ab" * 16, new_span_id())]
    ['search']
    """
    spans: list[Span] = []
    # Their ids are only compared with each other, so base64 and hex both serve as they are.
    by_their_id: dict[str, Span] = {}
    their_parents = []
    for raw in _dicts(_dict(_dict(trace).get("data")).get("spans")):
        if span := _span(raw, trace_id, parent_span_id):
            spans.append(span)
            their_parents.append(_text(raw.get("parent_span_id") or raw.get("parent_id")))
            if their_id := _text(raw.get("span_id") or _dict(raw.get("context")).get("span_id")):
                by_their_id.setdefault(their_id, span)

    tops = {span.span_id: span.span_id for span in spans}
    for span, their_parent in zip(spans, their_parents, strict=True):
        parent = by_their_id.get(their_parent)
        if parent and (top := _top(tops, parent.span_id)) != span.span_id:  # or it would close a cycle
            span.parent_span_id = parent.span_id
            tops[span.span_id] = top
    return spans


def _top(tops: dict[str, str], span_id: str) -> str:
    while tops[span_id] != span_id:
        tops[span_id] = tops[tops[span_id]]
        span_id = tops[span_id]
    return span_id


def _span(raw: Mapping[str, Any], trace_id: str, parent_span_id: str) -> Span | None:
    start = _time(raw.get("start_time_unix_nano") or raw.get("start_time"))
    if start is None:
        return None
    end = _time(raw.get("end_time_unix_nano") or raw.get("end_time")) or start
    # `aiquery.*` marks a call of ours, which an agent's span must not pass for.
    attributes = {
        key: _decoded(value)
        for key, value in _dict(raw.get("attributes")).items()
        if not str(key).startswith("aiquery.")
    }
    events = tuple(
        Event(
            _text(event.get("name")),
            _time(event.get("time_unix_nano") or event.get("timestamp")) or start,
            _dict(event.get("attributes")),
        )
        for event in _dicts(raw.get("events"))
    )
    status = _dict(raw.get("status"))
    failed = (status.get("code") or raw.get("status_code")) in ("STATUS_CODE_ERROR", "ERROR", 2)
    return Span(
        trace_id,
        new_span_id(),
        parent_span_id,
        _text(raw.get("name")),
        start,
        max(start, end),
        attributes,
        kind=_KINDS.get(_text(raw.get("kind")), "INTERNAL"),
        error=_text(status.get("message") or raw.get("status_message")) if failed else None,
        error_type=exception_type(events),
        events=events,
    )


def _time(value: object) -> int | None:
    # Protobuf's JSON form writes an int64 as a string.
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else None


def _decoded(value: object) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _dicts(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
