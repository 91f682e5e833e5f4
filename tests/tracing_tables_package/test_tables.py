from datetime import date
from decimal import Decimal

import pytest

from tests.tracing_tables_package.samples import MS, START, SUPPORT, call, span, write
from tracing_tables import Annotation, Destination, Log, Metric, TraceWriter, expose_spark

T = "main.agents.support"
RECORD = "record_id time date service_name"
ORIGIN = "resource resource_schema_url instrumentation_scope"
COLUMNS = {
    "otel_spans": f"""{RECORD} trace_id span_id trace_state parent_span_id flags name kind
        start_time_unix_nano end_time_unix_nano attributes dropped_attributes_count events
        dropped_events_count links dropped_links_count status {ORIGIN} span_schema_url""",
    "otel_logs": f"""{RECORD} event_name trace_id span_id time_unix_nano observed_time_unix_nano
        severity_number severity_text body attributes dropped_attributes_count flags {ORIGIN}
        log_schema_url""",
    "otel_metrics": f"""{RECORD} start_time_unix_nano time_unix_nano name description unit metric_type gauge
        sum histogram exponential_histogram summary metadata {ORIGIN} metric_schema_url""",
    "otel_annotations": """annotation_id target_type target_id annotation_type name value comment metadata
        created_at created_by updated_at updated_by deleted_at deleted_by""",
    "trace_unified": """trace_id client_request_id request_time state execution_duration_ms request response
        trace_metadata tags spans assessments""",
    "trace_metadata": "trace_id client_request_id tags trace_metadata assessments",
}
VARIANTS = {
    "otel_spans": 5,
    "otel_logs": 4,
    "otel_metrics": 12,
    "otel_annotations": 2,
    "trace_unified": 6,
    "trace_metadata": 1,
}


def test_new_tables_are_empty_and_have_the_documented_columns(engine, tmp_path):
    assert engine.expose(tmp_path) == "main.agents"
    for table, columns in COLUMNS.items():
        described = [list(row.values())[:2] for row in engine.rows(f"DESCRIBE {T}_{table}")]
        assert [name for name, _ in described] == columns.split()
        assert sum(type_.upper().count("VARIANT") for _, type_ in described) == VARIANTS[table]
        assert engine.rows(f"SELECT count(*) AS n FROM {T}_{table}") == [{"n": 0}]


def test_flushed_spans_are_seen_without_a_refresh(engine, tmp_path):
    engine.expose(tmp_path)
    query = f"""SELECT attributes:['mlflow.spanType']::string AS type, count(*) AS n
        FROM {T}_otel_spans GROUP BY 1 ORDER BY 1 NULLS LAST"""
    with TraceWriter(tmp_path, SUPPORT) as writer:
        for n in (1, 2):
            writer.append(call())
            writer.flush()
            assert engine.rows(query) == [{"type": "AGENT", "n": n}, {"type": None, "n": n}]
            assert engine.rows("SELECT count(*) AS n FROM ai_calls") == [{"n": n}]


def test_a_failed_span_has_its_status_and_event(engine, tmp_path):
    root, *_ = call(error="no answer in 5 s")
    write(tmp_path, [root])
    engine.expose(tmp_path)
    assert engine.rows(
        f"""SELECT parent_span_id, kind, date, status, time::string AS time, e.name,
            e.attributes:['exception.type']::string AS type, resource.attributes:['service.name']::string AS s
        FROM (SELECT *, {engine.unnest}(events) AS e FROM {T}_otel_spans)"""
    ) == [
        {
            "parent_span_id": None,
            "kind": "SPAN_KIND_INTERNAL",
            "date": date(2027, 1, 15),
            "status": {"message": "no answer in 5 s", "code": "STATUS_CODE_ERROR"},
            "time": "2027-01-15 08:00:00.123456" + engine.utc_suffix,
            "name": "exception",
            "type": "Timeout",
            "s": "aiquery",
        }
    ]


def test_logs_and_metrics(engine, tmp_path):
    counts = [Metric("calls", "{call}", n, START, START + MS, {"endpoint": "bot"}) for n in (2, 3)]
    write(tmp_path, [Log("a" * 32, "b" * 16, START, "retry", "WARN", "HTTP 503", {"attempt": 2}), *counts])
    engine.expose(tmp_path)
    assert engine.rows(
        f"""SELECT event_name, severity_text, body::string AS body, attributes:['attempt']::int AS attempt
        FROM {T}_otel_logs"""
    ) == [{"event_name": "retry", "severity_text": "WARN", "body": "HTTP 503", "attempt": 2}]
    assert engine.rows(
        f"""SELECT m.sum.attributes:['endpoint']::string AS endpoint, sum(m.sum.value) AS total,
            count(gauge) AS gauges, count(DISTINCT record_id) AS ids
        FROM {T}_otel_metrics AS m WHERE m.sum.is_monotonic GROUP BY 1"""
    ) == [{"endpoint": "bot", "total": 5.0, "gauges": 0, "ids": 2}]


def test_calls_are_flat_rows(engine, tmp_path):
    records = call(error="too slow")
    write(tmp_path, [*records, span({"mlflow.spanInputs": {"aiquery.run": "only quoted"}})])
    engine.expose(tmp_path, calls_view="my calls")
    (row,) = engine.rows(f"SELECT * FROM {engine.quote}my calls{engine.quote}")
    assert row.pop("time").timestamp() == pytest.approx(START / 1e9, abs=1e-3)
    assert row == {
        "run": "nightly",
        "row_key": "17",
        "endpoint": "bot",
        "status": "failed",
        "attempts": 1,
        "latency_ms": 20.0,
        "input_tokens": 7,
        "output_tokens": 3,
        "cost": 0.25,
        "error": "too slow",
        "trace_id": records[0].trace_id,
        "cached_tokens": None,
    }


def test_unified_has_one_row_a_trace(engine, tmp_path):
    alone, bare, caller = call(), span(start=START + 2 * MS), span()
    alone[1].error = "an attempt may fail in a call that succeeds"
    joined = call(under=caller, start=START + 30 * MS, error="boom", question="second")
    joined += call(under=caller, start=START + MS, question="first")
    write(tmp_path, [*joined, *reversed(alone), bare])
    engine.expose(tmp_path)
    rows = engine.rows(
        f"""SELECT client_request_id, state, execution_duration_ms, request, response, tags, assessments,
            trace_metadata:['client_request_id']::string AS noted, {engine.span_names}
        FROM {T}_trace_unified ORDER BY request_time"""
    )
    tags, answer = {"run": "nightly", "endpoint": "bot"}, "On its way."
    assert [list(row.values()) for row in rows] == [
        [
            "17",
            "OK",
            Decimal(20),
            '{"question":"Where is my order?"}',
            answer,
            tags,
            [],
            "17",
            ["bot", "POST"],
        ],
        ["17", "ERROR", Decimal(49), '{"question":"first"}', answer, tags, [], "17", ["bot", "POST"] * 2],
        [None, "OK", Decimal(1), None, None, {}, [], None, ["step"]],
    ]


def test_a_newer_score_supersedes(engine, tmp_path):
    trace = "a" * 32
    write(
        tmp_path,
        [
            Annotation(trace, "FEEDBACK", "correct", True, "fine", {"n": 2}, "c", time_ns=START + 1),
            Annotation(trace, "FEEDBACK", "correct", False, annotation_id="c", time_ns=START),
            Annotation(
                trace, "FEEDBACK", "tone", None, error="judge down", error_code="E", time_ns=START + 2
            ),
            Annotation(trace, "EXPECTATION", "answer", "Paris", span_id="b" * 16, time_ns=START + 3),
            Annotation(trace, "TAG", "run", "old", annotation_id="x", time_ns=START),
            Annotation(trace, "TAG", "run", "new", time_ns=START + 1),
        ],
    )
    engine.expose(tmp_path)
    (row,) = engine.rows(f"SELECT tags, assessments FROM {T}_trace_metadata")
    correct, tone, answer = row["assessments"]
    assert row["tags"] == {"run": "new"}
    assert (correct["feedback"], correct["rationale"]) == ({"value": "true", "error": None}, "fine")
    assert (correct["metadata"]["n"], correct["source"]["source_type"]) == ("2", "CODE")
    assert tone["feedback"]["error"] == {
        "error_code": "E",
        "error_message": "judge down",
        "stack_trace": None,
    }
    assert (answer["expectation"]["value"], answer["feedback"], answer["span_id"]) == (
        "Paris",
        None,
        "b" * 16,
    )


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.slow
def test_awkward_values_stay_queryable(engine, tmp_path):
    loop = {}
    loop["a"] = loop["b"] = loop
    values = {
        "nan": (float("nan"), None),
        "surrogate": ("a\ud800b", "a?b"),
        "control": ("a\x00\n'\"b", "a\x00\n'\"b"),
        "unsigned": (2**64 - 1, "18446744073709551615"),
        "huge int": (10**30, "1" + "0" * 30),
        "endless int": (10**5000, "<int>"),
        "bytes": (b"\xff\x00", "/wA="),
        "decimal": (Decimal("1.50"), "1.50"),
        "huge string": ("x" * 21_000_000, "x" * 1_000_000 + "[truncated]"),
    }
    shapes = [nested(250), nested(5000), loop, {"k" * 60_000: 1}, {1: 2, "1": 3}, ["y" * 900_000] * 30]
    spans = [span({"v": value, "after": 1}, name=name) for name, (value, _) in values.items()]
    spans += [span({"shape": shape, "after": 1}, name="\udc80", error="\udc80") for shape in shapes]
    write(tmp_path, spans)
    engine.expose(tmp_path)
    rows = engine.rows(
        f"SELECT name, attributes:['v']::string AS v FROM {T}_otel_spans WHERE attributes:['after']::int = 1"
    )
    assert len(rows) == len(spans)
    assert {row["name"]: row["v"] for row in rows} == {"?": None} | {k: v for k, (_, v) in values.items()}


@pytest.mark.slow
def test_several_destinations_in_an_awkward_folder(engine, tmp_path):
    warehouse = tmp_path / 'it\'s [a] `w*`? {x,y} ${z} %20 é "q" #1' / "name=x"
    write(tmp_path / 'it\'s a `wz`z {x,y} ${z} %20 é "q" #1' / "name=x", [span(name="matches the pattern")])
    names = ["main.agents.support", "main.agents._other", "select.from.t", "select.main.t"]
    for name in names:
        write(warehouse, [span(name=name)], Destination.parse(name))
        engine.expose(warehouse, Destination.parse(name))
    for name in names:
        quoted = ".".join(engine.quote + part + engine.quote for part in f"{name}_otel_spans".split("."))
        assert engine.rows(f"SELECT name FROM {quoted}") == [{"name": name}]


def test_exposing_again_points_at_the_new_warehouse(engine, tmp_path):
    for name in ("first", "second"):
        write(tmp_path / name, [span({"aiquery.run": name}, name=name)])
        engine.expose(tmp_path / name)
        assert engine.rows(f"SELECT name, run FROM {T}_otel_spans, ai_calls") == [{"name": name, "run": name}]


def test_a_users_spark_catalog_is_not_replaced(spark, tmp_path):
    destination = Destination("theirs", "kept", "t")
    write(tmp_path, [span(name="x")], destination)
    spark.conf.set("spark.sql.catalog.theirs", "their.Catalog")
    for _ in range(2):
        with pytest.warns(UserWarning, match="'theirs' is in use"):
            assert expose_spark(spark, tmp_path, destination) == "spark_catalog.kept"
    assert spark.conf.get("spark.sql.catalog.theirs") == "their.Catalog"
    spark.conf.unset("spark.sql.catalog.theirs")
    assert spark.sql("SELECT name FROM spark_catalog.kept.t_otel_spans").first().name == "x"
