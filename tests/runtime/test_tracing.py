"""Every call leaves a trace that both engines can query."""

import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.child import CONNECT, Child
from tests.engines import everything_in
from tests.stand_ins.counting import CountingServer, echo, responses_reply, status
from tests.stand_ins.mlflow_tracking import mlflow_tracking  # noqa: F401
from tests.stand_ins.workspace import Workspace

TRACED = {"trace_destination": "main.agents.support"}
SPANS = "main.agents.support_otel_spans"
STORED = Path(__file__).parents[1] / "stored" / "format-1"
STORED_QUERY = (
    "SELECT q, ai_query('model', q, 'STRUCT<n: INT>'), ai_query('bot', q, failOnError => false), "
    "ai_query('embed', q), ai_invoke('bot', q, rowKey => 1).status FROM (VALUES ('a'), ('a'), ('b')) t(q)"
)


def attribute(engine, name, table=""):
    if engine.name == "spark":
        return f"{table}attributes:['{name}']::string"
    return f"{table}attributes['{name}']::string"


@pytest.mark.slow
def test_every_row_joins_its_root_span_and_every_request_has_a_span(engine, server):
    chance = random.Random(5)
    faults = [
        lambda call: status(429),
        lambda call: status(503),
        lambda call: call.drop(),
        lambda call: status(400),
    ]
    server.answer = lambda call: (chance.choice(faults) if chance.random() < 0.2 else echo)(call)
    engine.register(**TRACED)
    engine.questions(200)
    results = engine.column("SELECT ai_invoke('model', q) FROM t")
    roots = engine.column(f"SELECT trace_id FROM {SPANS} WHERE parent_span_id IS NULL")
    assert sorted(roots) == sorted(result["trace_id"] for result in results)
    requests = engine.rows(f"SELECT trace_id, span_id FROM {SPANS} WHERE kind = 'SPAN_KIND_CLIENT'")
    sent = [tuple(call.headers["traceparent"].split("-")[1:3]) for call in server.received]
    assert sorted(requests) == sorted(sent)
    assert sum(result["attempts"] for result in results) == server.count
    assert engine.value("SELECT count(*) FROM main.agents.support_otel_logs") == server.count - 200
    metric = "SELECT sum(m.sum.value) FROM main.agents.support_otel_metrics m WHERE name = 'aiquery.{}'"
    assert engine.value(metric.format("calls")) == 200
    assert engine.value(metric.format("tokens")) == 15 * sum(r["status"] == "completed" for r in results)


def test_ai_calls_has_one_flat_row_a_call(engine, server):
    server.answer = lambda call: status(400) if call.text == "q1" else echo(call)
    engine.register(endpoints={"bot": {"input_price": 1, "output_price": 4}}, **TRACED)
    engine.questions(2)
    with engine.ai.run("it's <one>"):
        engine.rows("SELECT ai_query('bot', q, failOnError => false, rowKey => id) FROM t")
    columns = "run, row_key, endpoint, status, attempts, input_tokens, output_tokens, cost, latency_ms > 0"
    assert engine.rows(f"SELECT {columns} FROM ai_calls ORDER BY row_key") == [
        ("it's <one>", "0", "bot", "completed", 1, 10, 5, pytest.approx(30e-6), True),
        ("it's <one>", "1", "bot", "failed", 1, None, None, None, True),
    ]
    states = engine.rows("SELECT state, response, tags FROM main.agents.support_trace_unified ORDER BY state")
    tags = {"aiquery.run": "it's <one>", "aiquery.endpoint": "bot"}
    assert [(state, tags) for state, _, tags in states] == [("ERROR", tags), ("OK", tags)]
    assert "echo: q0" in states[1][1]


def test_span_types_and_the_tools_that_a_reply_shows(engine, server):
    used = {"type": "function_call", "call_id": "1", "name": "search", "arguments": "{}"}
    found = {"type": "function_call_output", "call_id": "1", "output": "three hits"}
    server.answer = lambda call: (
        responses_reply("done", used, found) if "responses" in call.path else echo(call)
    )
    engine.register(**TRACED)
    engine.rows("SELECT ai_query('bot', 'a'), ai_query('model', 'b'), ai_query('embed', 'c')")
    kinds = engine.rows(f"SELECT {attribute(engine, 'mlflow.spanType')}, count(*) FROM {SPANS} GROUP BY 1")
    assert dict(kinds) == {"AGENT": 1, "CHAT_MODEL": 1, "EMBEDDING": 1, "TOOL": 1, None: 3}
    assert (
        engine.value(f"SELECT {attribute(engine, 'mlflow.spanOutputs')} FROM {SPANS} WHERE name = 'search'")
        == "three hits"
    )


def test_a_replayed_answer_keeps_its_trace(engine):
    engine.register(**TRACED)
    engine.questions(10)
    with engine.ai.run("twice"):
        first, second = (engine.column("SELECT ai_invoke('bot', q).trace_id FROM t") for _ in range(2))
    assert first == second
    assert sorted(engine.column("SELECT trace_id FROM ai_calls")) == sorted(first)


@pytest.mark.slow
def test_rows_under_a_limit_can_be_joined_at_once(engine, server):
    server.delay = 0.02
    engine.register(max_concurrency=4, **TRACED)
    engine.questions(10_000)
    shown = {row[0] for row in engine.fetch("SELECT ai_invoke('bot', q).trace_id FROM t LIMIT 30")}
    assert len(shown & set(engine.column("SELECT trace_id FROM ai_calls"))) == 30


def test_each_engine_reads_what_the_other_wrote(duckdb_engine, spark_engine):
    for engine in (duckdb_engine, spark_engine):
        engine.register(**TRACED)
    for engine in (duckdb_engine, spark_engine):
        engine.value(f"SELECT ai_query('bot', 'hi', rowKey => '{engine.name}')")
    for engine in (duckdb_engine, spark_engine):
        assert engine.column("SELECT row_key FROM ai_calls ORDER BY 1") == ["duckdb", "spark"]


def test_calls_join_the_callers_trace(engine, server):
    from opentelemetry.sdk.trace import TracerProvider

    engine.register(**TRACED)
    with TracerProvider().get_tracer("test").start_as_current_span("outer") as span:
        engine.value("SELECT ai_query('bot', 'inside')")
    engine.value("SELECT ai_query('bot', 'outside')")
    parents = engine.rows(
        f"SELECT trace_id, parent_span_id FROM {SPANS} WHERE name = 'ai_query' ORDER BY time"
    )
    context = span.get_span_context()
    assert parents[0] == (f"{context.trace_id:032x}", f"{context.span_id:016x}")
    assert parents[1][1] is None
    assert parents[0][0] in server.received[0].headers["traceparent"]


@pytest.mark.parametrize("content", [True, False])
def test_content_can_be_left_out(duckdb_engine, server, tmp_path, content):
    server.answer = lambda call: status(503, f"busy with {call.text}") if not call.repeat else echo(call)
    hosted = {"url": server.url, "protocol": "supervisor", "model": "small"}
    duckdb_engine.register(endpoints={"hosted": hosted}, trace_content=content, **TRACED)
    duckdb_engine.rows(
        "SELECT ai_query('hosted', 'private words'), ai_query('bot', 'private too', 'INT', false)"
    )
    assert duckdb_engine.value("SELECT sum(input_tokens) FROM ai_calls") == 20
    assert ("private" in everything_in(tmp_path / "warehouse")) == content
    forwarded = (
        {"catalog_name": "main", "schema_name": "agents", "table_prefix": "support"} if content else None
    )
    assert {call.text: call.body.get("trace_destination") for call in server.received} == {
        "private words": forwarded,
        "private too": None,
    }


@pytest.mark.slow
def test_spans_survive_a_crash_with_their_answers(duckdb_engine, server, tmp_path):
    server.delay = 0.01
    query = "SELECT ai_invoke('bot', 'q' || id).trace_id FROM range(1000) t(id)"
    with Child(tmp_path) as child:
        register = "ai = aiquery.register(con, endpoints=endpoints, state_dir='state', warehouse='warehouse', **traced)"
        child.run(
            f"{CONNECT['duckdb']}\n{register}",
            endpoints=server.endpoints,
            traced=TRACED | {"max_concurrency": 8},
        )
        child.start("with ai.run('crash'): fetch(con.sql(query))", query=query)
        server.wait_for(400)
    with duckdb_engine.register(**TRACED).run("crash") as run:
        trace_ids = duckdb_engine.column(query)
    traced = duckdb_engine.column("SELECT trace_id FROM ai_calls")
    assert run.reused > 300
    assert set(trace_ids) <= set(traced)
    # A row that the crash cut short may have a span from then, and one that reports its unknown outcome.
    assert len(set(traced)) == len(traced) <= 1000 + 8
    assert len(set(server.texts)) == server.count


@pytest.mark.slow
def test_clean_failed_and_empty_batches_leave_one_schema(engine, server):
    server.answer = lambda call: echo(call) if call.text < "q5" else status(400)
    engine.questions(10)
    exposed, stored = set(), set()
    for number, (where, calls) in enumerate([("id < 5", 5), ("id >= 5", 5), ("id < 0", 0)]):
        warehouse = engine.folder / f"warehouse-{number}"
        engine.register(warehouse=warehouse, **TRACED)
        engine.rows(f"SELECT ai_query('model', q, failOnError => false) FROM t WHERE {where}")
        assert engine.value(f"SELECT count(*) FROM {SPANS}") == 2 * calls
        exposed.add(str(engine.rows(f"DESCRIBE {SPANS}")))
        stored |= {str(pq.read_schema(file).types) for file in warehouse.rglob("*_otel_spans/*.parquet")}
    assert len(exposed) == len(stored) == 1


def test_mlflow_shows_the_exported_trace(duckdb_engine, mlflow_tracking):  # noqa: F811
    import mlflow

    otlp = {"url": f"{mlflow_tracking}/v1/traces", "headers": {"x-mlflow-experiment-id": "0"}}
    with duckdb_engine.register(otlp=otlp, **TRACED):
        trace_id = duckdb_engine.value("SELECT ai_invoke('bot', 'hi').trace_id")
    mlflow.set_tracking_uri(mlflow_tracking)
    try:
        trace = mlflow.get_trace(f"tr-{trace_id}")
    finally:
        mlflow.set_tracking_uri(None)
    root, attempt = sorted(trace.data.spans, key=lambda span: span.start_time_ns)
    assert (root.parent_id, attempt.parent_id, root.span_type) == (None, root.span_id, "AGENT")
    assert (root.inputs, root.outputs) == ({"request": "hi"}, "echo: hi")
    assert trace.info.token_usage == {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}


def test_spans_go_to_a_workspaces_table(duckdb_engine, monkeypatch):
    class WithTables(Workspace):
        async def api(self, request):
            exported.append(
                (request.path, request.headers["X-Databricks-UC-Table-Name"], await request.read())
            )
            return status(200, "")

    exported = []
    with WithTables() as workspace:
        workspace.sign_in(monkeypatch)
        with duckdb_engine.register(otlp={"auth": "databricks"}, **TRACED):
            trace_id = duckdb_engine.value("SELECT ai_invoke('bot', 'hi').trace_id")
    ((path, table, body),) = exported
    assert (path, table) == ("/api/2.0/otel/v1/traces", SPANS)
    assert bytes.fromhex(trace_id) in body


@pytest.mark.slow
def test_a_failed_export_is_reported_and_costs_nothing(duckdb_engine, caplog):
    with CountingServer() as collector:
        pass
    duckdb_engine.register(otlp={"url": collector.url + "/v1/traces"}, **TRACED)
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "echo: hi"
    assert duckdb_engine.value("SELECT count(*) FROM ai_calls") == 1
    duckdb_engine.close()
    assert "export" in caplog.text.lower()


def test_what_format_1_stored_still_opens(engine, tmp_path):
    """The stored calls went to a port that nothing listens on, so every answer has to come from the journal."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    endpoints = {name: {"url": "http://127.0.0.1:9"} for name in ("model", "bot", "embed")}
    with engine.register(endpoints=endpoints, max_calls=0, **TRACED).run("stored"):
        rows = engine.rows(STORED_QUERY)
    assert [(q, typed, vector, state) for q, typed, _, vector, state in rows] == [
        (q, {"n": ord(q)}, [1, ord(q), 0.5], "completed") for q in "aab"
    ]
    assert sorted(row[2]["result"] for row in rows) == ["a sample", "a sample", "b sample"]
    assert engine.rows("SELECT run, count(*) FROM ai_calls GROUP BY 1") == [("stored", 9)]
    tables = ("otel_spans", "otel_logs", "otel_annotations", "trace_unified", "trace_metadata")
    counts = ", ".join(f"(SELECT count(*) FROM main.agents.support_{table})" for table in tables)
    assert engine.rows(f"SELECT {counts}") == [(18, 1, 27, 9, 9)]
    assert (
        engine.value(
            "SELECT sum(m.sum.value) FROM main.agents.support_otel_metrics m WHERE name = 'aiquery.calls'"
        )
        == 9
    )
