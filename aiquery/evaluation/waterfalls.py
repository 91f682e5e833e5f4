"""Each call's spans, flattened for the report."""

from collections import defaultdict
from typing import Any

import pyarrow as pa

from aiquery.evaluation.cases import repeated, values
from aiquery.evaluation.formats import clipped
from aiquery.settings import Settings
from tracing_tables import Span, read_traces

_LONGEST_DETAIL = 2_000


def waterfalls(rows: pa.Table, settings: Settings) -> list[list[dict[str, Any]]]:
    """For each row its spans, parents first. Calls within a caller's trace are told apart by their rowKey."""
    traces = values(rows["trace_id"])
    roots: dict[tuple[str, str], Span] = {}
    children: defaultdict[tuple[str, str | None], list[Span]] = defaultdict(list)
    if settings.trace_destination:
        for trace, spans in read_traces(
            settings.warehouse, filter(None, traces), settings.trace_destination
        ).items():
            for span in spans:
                children[trace, span.parent_span_id].append(span)
                if "aiquery.run" in span.attributes:
                    roots[trace, span.attributes.get("aiquery.row_key", "")] = span

    def flattened(root: Span | None) -> list[dict[str, Any]]:
        if root is None:
            return []
        lines, stack = [], [(root, 0)]
        while stack:
            span, depth = stack.pop()
            lines.append(_line(span, depth, root.start_ns))
            stack += [
                (child, depth + 1) for child in reversed(children.pop((span.trace_id, span.span_id), []))
            ]
        return lines

    calls = list(zip(traces, values(rows["row_key"]), strict=True))
    # Without a key, rows share a rowKey, and none must show another's spans.
    shared = set(repeated(calls))
    return [flattened(None if call in shared else roots.get(call)) for call in calls]


def _line(span: Span, depth: int, origin: int) -> dict[str, Any]:
    attributes = span.attributes
    line = {
        "name": clipped(span.name, 200),
        "depth": depth,
        "start": round((span.start_ns - origin) / 1e6, 2),
        "length": round((span.end_ns - span.start_ns) / 1e6, 2),
        "type": clipped(attributes.get("mlflow.spanType") or attributes.get("http.response.status_code"), 40),
        "error": clipped(span.error, _LONGEST_DETAIL),
        "input": clipped(attributes.get("mlflow.spanInputs"), _LONGEST_DETAIL),
        # The root's output is the answer, which the page has already.
        "output": clipped(attributes.get("mlflow.spanOutputs"), _LONGEST_DETAIL) if depth else None,
    }
    return {name: value for name, value in line.items() if value is not None}
