"""`ai_query`: what is sent, what comes back, and how it is written."""

import asyncio
import json
import random
import threading

import pyarrow as pa
import pytest

import aiquery
from tests.stand_ins.counting import chat_reply, status

AWKWARD = [
    'it\'s "quoted"',
    "two\nlines\r\n",
    "emoji \U0001f600",
    "nul \x00 inside",
    "'; DROP TABLE t; --",
    "<script>",
]


def test_sends_only_what_the_user_wrote(engine, server):
    engine.register()
    assert engine.rows("SELECT ai_query('model', 'hi'), ai_query('bot', 'ho')") == [("echo: hi", "echo: ho")]
    assert {call.path: call.body for call in server.received} == {
        "/chat/completions": {"model": "small", "messages": [{"role": "user", "content": "hi"}]},
        "/responses": {"input": [{"role": "user", "content": "ho"}]},
    }


def test_a_server_may_refuse_any_temperature(engine, server):
    server.answer = lambda call: status(400) if "temperature" in call.body else "mixed"
    engine.register(default_endpoint="model")
    assert engine.rows("SELECT ai_query('model', 'hi'), ai_analyze_sentiment('hi')") == [("mixed", "mixed")]


def test_every_argument_may_be_named_in_any_case(engine, server):
    engine.register()
    parameters = engine.struct(max_tokens=100, temperature=0.0, stop=engine.array("'x'"))
    result = engine.value(
        f"SELECT AI_QUERY(REQUEST => 'hi', failonerror => false, Endpoint => 'model', "
        f"instructions => 'Be brief.', modelParameters => {parameters})"
    )
    assert result == {"result": "echo: hi", "errorMessage": None}
    assert server.received[0].body == {
        "model": "small",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "max_tokens": 100,
        "temperature": 0,
        "stop": ["x"],
    }


def test_a_map_of_parameters_keeps_whole_numbers_whole(engine, server):
    engine.register()
    pairs = {
        "spark": "map('max_tokens', 100, 'top_p', 0.7)",
        "duckdb": "MAP {'max_tokens': 100, 'top_p': 0.7}",
    }
    engine.value(f"SELECT ai_query('model', 'hi', modelParameters => {pairs[engine.name]})")
    assert '"max_tokens": 100, "top_p": 0.7' in json.dumps(server.received[0].body)


@pytest.mark.slow
def test_every_answer_lands_on_its_own_row(engine, server):
    delays = random.Random(1)
    server.delay = lambda call: delays.random() / 50
    engine.register()
    engine.questions(3000)
    rows = engine.rows("SELECT q, ai_query('bot', q) FROM t")
    assert len(rows) == 3000
    assert all(answer == f"echo: {question}" for question, answer in rows)


def test_text_stays_text(engine):
    engine.register()
    engine.table("t", {"q": AWKWARD})
    rows = engine.rows(
        "SELECT q, ai_query('bot', q), ai_query('model', q, failOnError => false).result FROM t"
    )
    assert sorted(rows) == sorted((text, f"echo: {text}", f"echo: {text}") for text in AWKWARD)


def test_labels_stay_text(engine, server):
    server.answer = lambda call: json.dumps({"value": AWKWARD[int(call.text[-1])]})
    engine.register(default_endpoint="model")
    engine.table("t", {"q": [str(i) for i in range(len(AWKWARD))], "labels": [AWKWARD] * len(AWKWARD)})
    assert engine.column("SELECT ai_classify(q, labels) FROM t ORDER BY q") == AWKWARD


def test_run_names_and_row_keys_stay_text_in_the_traces(engine):
    ai = engine.register(trace_destination="main.agents.support")
    engine.table("t", {"q": AWKWARD})
    name = " ".join(filter(str.isprintable, AWKWARD))
    with ai.run(name):
        engine.rows("SELECT ai_query('bot', 'hi', rowKey => q) FROM t")
    assert sorted(engine.rows("SELECT run, row_key FROM ai_calls")) == sorted(
        (name, text) for text in AWKWARD
    )


@pytest.mark.parametrize("text", [*AWKWARD, "c/../../d"])
def test_a_trace_destination_that_is_no_plain_name_is_refused(engine, text):
    with pytest.raises(aiquery.SetupError, match="trace_destination"):
        engine.register(trace_destination=f"a.b.{text}")
    assert not (engine.folder / "warehouse").exists()


def test_a_null_request_gives_null_and_no_call(engine, server):
    engine.register()
    engine.questions(100)
    guarded = "CASE WHEN id < 10 THEN q END"
    rows = engine.rows(
        f"SELECT ai_query('bot', {guarded}, failOnError => false), ai_query('model', NULL) FROM t"
    )
    assert rows.count((None, None)) == 90
    assert server.count == 10


@pytest.mark.parametrize("where", ["id < 5", "id >= 5", "id < 0"], ids=["clean", "all failed", "empty"])
def test_the_type_follows_the_arguments_and_not_the_rows(engine, server, where):
    server.answer = lambda call: "7" if call.text < "q5" else status(400)
    engine.register()
    engine.questions(10)
    table = engine.arrow(f"SELECT ai_query('model', q, 'INT', false) FROM t WHERE {where}")
    assert table.schema.types == [pa.struct([("result", pa.int32()), ("errorMessage", pa.string())])]


def test_calls_nest(engine, server):
    engine.register()
    engine.questions(20)
    query = "SELECT CASE WHEN id >= 0 THEN ai_query('bot', ai_query('model', ai_query('bot', q))) END FROM t"
    assert sorted(engine.column(query)) == sorted(f"echo: echo: echo: q{i}" for i in range(20))
    assert server.count == 60


def test_reasoning_parts_are_left_out(engine, server):
    parts = [
        {"type": "reasoning", "summary": []},
        {"type": "text", "text": "a"},
        {"type": "text", "text": "b"},
    ]
    server.answer = lambda call: chat_reply(parts)
    engine.register()
    assert engine.value("SELECT ai_query('model', 'hi')") == "ab"


def test_a_prefix_renames_the_functions(engine):
    engine.register(prefix="my_")
    assert engine.value("SELECT my_ai_query('model', 'hi')") == "echo: hi"
    assert "ai_query" in str(engine.error("SELECT ai_query('model', 'hi')"))


@pytest.mark.slow
def test_registering_again_replaces_the_endpoints(engine, server):
    """Spark's workers outlive a registration, and serve the next."""
    models = [f"version {number}" for number in range(10)]
    for model in models:
        engine.register(endpoints={"model": {"model": model}})
        engine.value("SELECT ai_query('model', 'hi')")
    assert [call.body["model"] for call in server.received] == models


def test_works_inside_a_running_event_loop_and_for_the_tenth_time(engine):
    async def ten_queries():
        return [engine.value(f"SELECT ai_query('bot', 'q{i}')") for i in range(10)]

    engine.register()
    assert asyncio.run(ten_queries()) == [f"echo: q{i}" for i in range(10)]


def test_close_removes_the_functions_and_the_threads(engine):
    before = set(threading.enumerate())
    with engine.register():
        engine.value("SELECT ai_query('bot', 'hi')")
    assert "ai_query" in str(engine.error("SELECT ai_query('bot', 'hi')"))
    assert not [
        thread.name for thread in set(threading.enumerate()) - before if thread.name.startswith("aiquery")
    ]


@pytest.mark.parametrize(
    ("call", "pointer"),
    [
        ("ai_query('model', q, colour => 1)", "colour|does not support the supplied arguments"),
        ("ai_query('model', q, 'STRUCT<a:NOPE>')", "NOPE"),
        ("ai_query('model', q, q)", "'returnType' of ai_query must be a constant"),
        ("ai_query(q, q)", "'endpoint' of ai_query must be a constant"),
        ("ai_query('model', q, failOnError => 'no')", "failOnError"),
        ("ai_query('model', q, modelParameters => 'hot')", "modelParameters"),
        ("ai_query('model', q, tools => '[]')", "supervisor/model"),
        ("ai_query('embed', q, instructions => 'x')", "no place for instructions"),
        ("ai_query('http://127.0.0.1:9', q)", "name, not its URL"),
        ("ai_query(NULL, q)", "no endpoint"),
    ],
)
def test_a_bad_argument_fails_before_any_request(engine, server, call, pointer):
    engine.register()
    engine.questions(3)
    with pytest.raises(Exception, match=pointer):
        engine.rows(f"SELECT {call} FROM t")
    assert server.count == 0


def test_an_unknown_endpoint_lists_the_known_ones(engine, monkeypatch):
    monkeypatch.delenv("DATABRICKS_HOST")
    engine.register()
    error = engine.error("SELECT ai_query('bott', 'hi', failOnError => false)")
    assert isinstance(error, aiquery.SetupError)
    assert "'bott'. The known names are: bot, embed, local, model, and <provider>/<model>" in str(error)
    assert len(str(error)) < 300
