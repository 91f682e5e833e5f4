"""Typed results, through SQL."""

import datetime
import json
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.datatypes.strategies import typed_values

PNG, JPEG = b"\x89PNG\r\n\x1a\nfirst", b"\xff\xd8\xffsecond"


def answering(server, text):
    server.answer = lambda call: text


@pytest.mark.slow
def test_random_types_and_values_come_back_equal(engine, server):
    @settings(max_examples=40 if engine.name == "duckdb" else 8, suppress_health_check=list(HealthCheck))
    @given(st.lists(typed_values(), min_size=4, max_size=4))
    def check(cases):
        calls = [
            f"ai_query('model', '{i}', {engine.text(f'ARRAY<{case[0]}>')})" for i, case in enumerate(cases)
        ]
        server.answer = lambda call: json.dumps([cases[int(call.text)][1], None])
        assert engine.rows(f"SELECT {', '.join(calls)}") == [
            tuple([expected, None] for _, _, expected in cases)
        ]

    engine.register()
    check()


def test_scalars_keep_their_value(engine, server):
    cases = {
        "BOOLEAN": ("false", False),
        "BIGINT": ('{"value": 9007199254740993}', 9007199254740993),
        "FLOAT": ("0.5", 0.5),
        "DECIMAL(38,18)": (
            "12345678901234567890.000000000000000001",
            Decimal("12345678901234567890.000000000000000001"),
        ),
        "DATE": ("2027-01-02", datetime.date(2027, 1, 2)),
        "TIMESTAMP": (
            '"2027-01-02T03:04:05+01:00"',
            datetime.datetime(2027, 1, 2, 2, 4, 5, tzinfo=datetime.UTC),
        ),
        "TIMESTAMP_NTZ": ('"2027-01-02T03:04:05"', datetime.datetime(2027, 1, 2, 3, 4, 5)),
        "ENUM('yes', 'no')": ("no", "no"),
        "BINARY": ('"AP9cIg=="', b'\x00\xff\\"'),
        "FLOAT[]": ("[0.5, null]", [0.5, None]),
        "MAP(INT, VARCHAR)": ('{"1": "a"}', {1: "a"}),
    }
    server.answer = lambda call: cases[call.text][0]
    engine.register()
    calls = ", ".join(f"ai_query('model', {engine.text(ddl)}, {engine.text(ddl)})" for ddl in cases)
    assert engine.rows(f"SELECT {calls}") == [tuple(expected for _, expected in cases.values())]


def test_a_model_is_asked_for_the_schema(engine, server):
    answering(server, '{"topic": "billing"}')
    engine.register(
        endpoints={"newer": server.endpoints["model"] | {"protocol": "responses", "kind": "model"}}
    )
    for endpoint in ("model", "newer"):
        assert (
            engine.value(f"SELECT ai_query('{endpoint}', 'hi', 'STRUCT<topic: STRING>').topic") == "billing"
        )
    chat, responses = (call.body for call in server.received)
    envelope = chat["response_format"]["json_schema"]
    assert (list(envelope["schema"]["properties"]), envelope["strict"]) == (["topic"], True)
    assert responses["text"]["format"] == {"type": "json_schema", **envelope}


def test_json_in_a_fence_or_after_thinking_is_parsed_and_a_wrong_field_is_named(engine, server):
    answers = ['```json\n{"n": 1}\n```', '<think>{"n": 0}?</think>\n{"n": 1}', '{"n": "many"}', "{}"]
    server.answer = lambda call: answers[
        int(next(m["content"] for m in call.body["messages"] if m["role"] == "user"))
    ]
    engine.register()
    results = engine.column(
        "SELECT ai_query('model', id, 'STRUCT<n: INT>', false) FROM range(4) t(id) ORDER BY id"
    )
    assert [r["result"] for r in results] == [{"n": 1}, {"n": 1}, None, None]
    assert all(" n" in r["errorMessage"].replace("'", "").replace("`", "") for r in results[2:])


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FORMATS = {
    "STRUCT<w:STRUCT<a:INT>>": ('{"w": {"a": 1}}', "json_schema"),
    '{"type": "json_object"}': ('{"a": 1}', "json_object"),
    json.dumps({"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}): (
        '{"a": 1}',
        "json_schema",
    ),
}


@pytest.mark.parametrize("form", FORMATS, ids=["ddl", "object", "schema"])
def test_response_format_gives_json_text(engine, server, form):
    server.answer = lambda call: FORMATS[form][0] if call.text == "good" else "[]"
    engine.register()
    call = f"ai_query('model', '{{}}', responseFormat => {engine.text(form)}, failOnError => false)"
    ((good, bad),) = engine.rows(f"SELECT {call.replace('{}', 'good', 1)}, {call.replace('{}', 'bad', 1)}")
    assert json.loads(good["result"]) == {"a": 1}
    assert bad["result"] is None
    assert server.received[0].body["response_format"]["type"] == FORMATS[form][1]


def test_a_struct_request_is_the_body(engine, server):
    engine.register()
    messages = engine.array(
        engine.struct(role="'system'", content="'Rhyme.'"), engine.struct(role="'user'", content="'hi'")
    )
    assert (
        engine.value(f"SELECT ai_query('model', {engine.struct(messages=messages, max_tokens=5)})")
        == "echo: hi"
    )
    assert server.received[0].body == {
        "model": "small",
        "messages": [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "hi"}],
        "max_tokens": 5,
    }
    assert "needs a `messages` field" in str(engine.error(f"SELECT ai_query('model', {engine.struct(a=1)})"))


def test_images_go_with_the_request(engine, server):
    answering(server, "seen")
    engine.register()
    engine.table("t", {"one": [PNG, b"plain text"], "several": [[PNG, JPEG], None]}, partitions=1)
    good, bad = engine.column("SELECT ai_query('model', 'What?', files => one, failOnError => false) FROM t")
    assert (good["result"], bad["errorMessage"]) == (
        "seen",
        "A file is not a PDF, nor a JPEG, PNG, GIF or WebP image.",
    )
    engine.rows("SELECT ai_query('bot', 'What?', files => several) FROM t WHERE several IS NOT NULL")
    png, jpeg = "data:image/png;base64,iVBORw0KGgpmaXJzdA==", "data:image/jpeg;base64,/9j/c2Vjb25k"
    assert [call.text for call in server.received] == [
        [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": png}}],
        [
            {"type": "input_text", "text": "What?"},
            *({"type": "input_image", "image_url": url} for url in (png, jpeg)),
        ],
    ]


@pytest.mark.slow
def test_duckdb_takes_calls_in_views_macros_parameters_and_tables(duckdb_engine, con):
    duckdb_engine.register()
    duckdb_engine.questions(2)
    con.execute("CREATE VIEW asked AS SELECT ai_query('bot', q) FROM t")
    con.execute("CREATE TABLE stored AS SELECT ai_query('bot', q) FROM t")
    con.execute("CREATE TEMP MACRO ask(x) AS ai_query('bot', x)")
    duckdb_engine.register()
    for relation in [
        con.sql("FROM asked"),
        con.sql("FROM stored"),
        con.sql("SELECT ask(q) FROM t"),
        con.table("t").select("ai_query('bot', q)"),
        con.sql("SELECT ai_query($name, q, $type) FROM t", params={"name": "bot", "type": "STRING"}),
    ]:
        assert duckdb_engine.column(relation) == ["echo: q0", "echo: q1"]
    assert con.execute("SELECT ai_query(?, ?, ?, ?)", ["bot", "hi", "STRING", True]).fetchall() == [
        ("echo: hi",)
    ]
