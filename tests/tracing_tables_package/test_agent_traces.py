import json

import pytest
from hypothesis import given
from rich.console import Console

from tests.tracing_tables_package.samples import span, start_python, write
from tests.tracing_tables_package.strategies import any_traces
from tracing_tables import read_traces, spans_from_mlflow, waterfall

pytestmark = pytest.mark.slow

AGENT = """
import mlflow, json
mlflow.set_tracking_uri(f"sqlite:///{warehouse}/mlflow.db")
with mlflow.start_span("agent", "AGENT") as root:
    root.set_inputs({"question": "Weather?"})
    try:
        mlflow.trace(lambda: 1 / 0, name="tool", span_type="TOOL")()
    except ZeroDivisionError:
        pass
mlflow.flush_trace_async_logging()
print(json.dumps(mlflow.get_trace(root.trace_id).to_dict()))
"""


def test_a_real_mlflow_trace_is_grafted(tmp_path):
    output, _ = start_python(f"os.chdir(warehouse){AGENT}", tmp_path).communicate()
    spans = spans_from_mlflow(json.loads(output.splitlines()[-1]), "a" * 32, "b" * 16)
    root, tool = sorted(spans, key=lambda span: span.name)
    assert (root.parent_span_id, tool.parent_span_id, tool.trace_id) == ("b" * 16, root.span_id, "a" * 32)
    assert root.attributes["mlflow.spanInputs"] == {"question": "Weather?"}
    assert (root.error, tool.error_type) == (None, "ZeroDivisionError")


@given(any_traces)
def test_any_input_gives_a_tree_under_our_span(trace):
    parents = {span.span_id: span.parent_span_id for span in spans_from_mlflow(trace, "t", "ours")}
    for span_id in parents:
        for _ in parents:
            span_id = parents.get(span_id, span_id)
        assert span_id == "ours"


def test_any_trace_can_be_stored_queried_read_back_and_drawn(engine, tmp_path, odd_spans):
    write(tmp_path, odd_spans)
    engine.expose(tmp_path)
    as_text = ", ".join(
        f"count(CAST({name} AS {engine.text_type})) AS {name}" for name in ("attributes", "events", "time")
    )
    (counts,) = engine.rows(f"SELECT {as_text} FROM main.agents.support_otel_spans")
    assert set(counts.values()) == {len(odd_spans)}
    assert engine.rows(
        f"SELECT count(CAST(spans AS {engine.text_type})) AS n FROM main.agents.support_trace_unified"
    ) == [{"n": 1}]
    (stored,) = read_traces(tmp_path, ["a" * 32]).values()
    assert sorted(span.span_id for span in stored) == sorted(span.span_id for span in odd_spans)
    with (console := Console(width=100)).capture() as capture:
        console.print(waterfall(stored))
    assert capture.get().count(" ms") >= len(stored)


def test_the_waterfall_keeps_text_as_text():
    root = span(name="[bold]x[/]\x1b[2J", ms=20)
    console = Console(width=100, color_system=None)
    with console.capture() as capture:
        console.print(waterfall([span(name="tool", under=root, error="[/oops]\n"), root]))
    _, first, second, error = capture.get().splitlines()
    assert r"[bold]x[/]\x1b[2J" in first and "20.0 ms" in first and "└─ tool" in second
    assert first.count("█") > second.count("█")
    assert error.strip() == r"tool failed: [/oops]\n"
