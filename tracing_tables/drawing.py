"""Draws a trace in the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from tracing_tables.records import Span

_MAX_TEXT_CHARS = 200
_MAX_INDENT_CHARS = 36


def waterfall(spans: Sequence[Span]) -> RenderableType:
    """The spans as a tree, each with its type, its duration, a bar for when it ran, and its error.

    >>> rich.print(waterfall(read_traces("warehouse", [trace_id])[trace_id]))  # doctest: +SKIP
    """
    table = Table(
        Column("Span", ratio=3, no_wrap=True),
        Column("Type", no_wrap=True, max_width=12),
        Column("Duration", justify="right", no_wrap=True),
        Column("Timeline", ratio=2),
        box=None,
        expand=True,
    )
    start = min((span.start_ns for span in spans), default=0)
    length = max(1, max((span.end_ns for span in spans), default=0) - start)
    sliver = length / 50  # so that an instant still shows
    errors = []
    for span, branch in _tree(spans):
        color = "cyan" if span.error is None else "red"
        begin = min(span.start_ns - start, length - sliver)
        table.add_row(
            Text(branch[-_MAX_INDENT_CHARS:] + _printable(span.name)),
            Text(_printable(span.attributes.get("mlflow.spanType", ""))),
            Text(f"{(span.end_ns - span.start_ns) / 1e6:,.1f} ms"),
            Bar(length, begin, max(span.end_ns - start, begin + sliver), color=color),
        )
        if span.error is not None:
            errors.append(Text(f" {_printable(span.name)} failed: {_printable(span.error)}", style="red"))
    return Group(table, *errors)


def _tree(spans: Sequence[Span]) -> Iterator[tuple[Span, str]]:
    """Each span once, parents first, with the lines to draw before it."""
    ordered = sorted(spans, key=lambda span: span.start_ns)
    children: defaultdict[str | None, list[Span]] = defaultdict(list)
    for span in ordered:
        children[span.parent_span_id].append(span)
    known = {span.span_id for span in spans}
    drawn: set[int] = set()
    # Top spans come first. Any other that is not drawn by its turn is part of a cycle.
    for top in sorted(ordered, key=lambda span: span.parent_span_id in known):
        stack = [(top, "", "")]
        while stack:
            span, branch, stem = stack.pop()
            if id(span) not in drawn:
                drawn.add(id(span))
                yield span, branch
                for from_last, child in enumerate(reversed(children.pop(span.span_id, []))):
                    fork, line = ("├─ ", "│  ") if from_last else ("└─ ", "   ")
                    stack.append((child, stem + fork, stem + line))


def _printable(value: object) -> str:
    text = str(value)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_MAX_TEXT_CHARS])
    return shown + ("…" if len(text) > _MAX_TEXT_CHARS else "")
