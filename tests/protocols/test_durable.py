"""Durable agents, against the stand-in."""

import json

import pytest
from aiohttp import web

import aiquery
from tests.stand_ins.durable import DurableServer, answered, cautious, paused

every_mode = pytest.mark.parametrize("mode", ["stream", "sync", "background"])


def register(engine, durable, mode=None, **settings):
    return engine.register({"agent": durable.endpoint | {"mode": mode}}, **settings)


def broken(run):
    raise RuntimeError("the index is gone")


@pytest.mark.slow
def test_cut_connections_never_run_the_agent_again(engine):
    with DurableServer(delay=0.02, cut_share=0.2, seed=1) as durable:
        register(engine, durable, max_concurrency=100)
        engine.questions(1000, distinct=500)
        rows = engine.rows("SELECT q, ai_query('agent', q) FROM t")
    assert [answer for _, answer in rows] == [f"echo: {q}" for q, _ in rows]
    assert len(rows) == len(durable.runs) == len({run.session_id for run in durable.runs}) == 1000
    assert durable.cuts > 300
    assert durable.peak <= 100


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "background"])
def test_the_other_modes_survive_cuts_too(duck, mode):
    with DurableServer(delay=0.02, cut_share=0.2, seed=2) as durable:
        register(duck, durable, mode, max_concurrency=200)
        duck.questions(200)
        assert duck.column("SELECT ai_query('agent', q) FROM t") == [f"echo: q{i}" for i in range(200)]
    assert len(durable.runs) == 200


@pytest.mark.slow
@every_mode
def test_a_run_outlasts_the_time_limit_of_a_request(duck, mode):
    with DurableServer(delay=0.8, time_limit=0.05) as durable:
        register(duck, durable, mode, max_attempts=3)
        assert duck.value("SELECT ai_query('agent', 'hi')") == "echo: hi"
    assert [method for method, _ in durable.requests].count("POST") == 1
    assert any(path.endswith("/events?after=2") for _, path in durable.requests) == (mode == "stream")


@pytest.mark.slow
def test_a_run_outlasts_our_own_timeout(duck, durable):
    durable.delay = 0.8
    register(duck, durable, timeout=0.3)
    assert duck.value("SELECT ai_query('agent', 'hi')") == "echo: hi"
    assert len(durable.runs) == 1


@pytest.mark.slow
def test_a_run_whose_events_time_out_at_the_proxy_is_polled(duck):
    def proxy(request):
        return web.Response(status=504) if request.path.endswith("/events") else None

    with DurableServer(delay=0.5, time_limit=0.05, check_token=proxy) as durable:
        register(duck, durable, max_attempts=2)
        assert duck.value("SELECT ai_query('agent', 'hi')") == "echo: hi"


def test_a_replayed_spark_task_does_not_run_the_agent_again(spark_engine, durable, tmp_path):
    marker = tmp_path / "failed once"

    def fail_once(answer):
        if not marker.exists():
            marker.touch()
            raise RuntimeError("the executor is lost")
        return answer

    register(spark_engine, durable)
    spark_engine.connection.udf.register("fail_once", fail_once)
    spark_engine.questions(20, distinct=5)
    assert len(spark_engine.rows("SELECT fail_once(ai_query('agent', q)) FROM t")) == 20
    assert marker.exists()
    assert len(durable.runs) == 20


def test_the_request_holds_only_what_was_given(duck, durable):
    register(duck, durable)
    duck.value("SELECT ai_query('agent', 'hi')")
    options = "sessionId => 'case 7/é%', actor => 'ann', "
    options += "modelParameters => {'model': 'large'}, extraBody => {'tier': 3}"
    call = duck.value(f"SELECT ai_invoke('agent', 'hi', {options})")
    duck.value("SELECT ai_query('agent', {'ticket': 7})")
    messages = [{"role": "user", "content": "hi"}]
    assert [run.input for run in durable.runs] == [
        messages,
        {"messages": messages, "actor": "ann", "model": "large", "tier": 3},
        {"ticket": 7},
    ]
    assert call["session_id"] == durable.runs[1].session_id == "case 7/é%"
    assert (call["input_tokens"], call["output_tokens"], call["agent_trace_id"]) == (10, 5, None)


@pytest.mark.parametrize(
    ("arguments", "pointer"),
    [
        ("'hi', modelParameters => {'temperature': 1}", "only 'model'"),
        ("'hi', customInputs => {'a': 1}", "no place for customInputs"),
        ("'a' || chr(0)", "NUL"),
        ("'hi', sessionId => ''", "sessionId is empty"),
        ("'hi', resume => 'approve'", "sessionId"),
    ],
)
def test_what_the_server_would_refuse_is_not_sent(duck, durable, arguments, pointer):
    register(duck, durable)
    assert pointer in str(duck.error(f"SELECT ai_query('agent', {arguments})"))
    assert not durable.requests


def test_text_that_spells_nul_is_sent(duck, durable):
    register(duck, durable)
    assert duck.value(r"SELECT ai_query('agent', '\u0000')") == r"echo: \u0000"


def template(*messages):
    return {"status": "completed", "output": list(messages)}


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("plain", "plain"),
        (0, "0"),
        ({"score": 1}, '{"score":1}'),
        (template({"role": "assistant", "content": [{"type": "text", "text": "parts"}]}), "parts"),
        (template({"type": "ai", "content": '[{"type": "reasoning"}, {"type": "text", "text": "t"}]'}), "t"),
        (template({"type": "ai", "content": '[{"name": "a"}]'}), '[{"name": "a"}]'),
        (template({"type": "ai", "content": "last"}, {"type": "ai", "content": ""}), "last"),
        (None, None),
        ("", None),
        (template(), None),
        (template({"type": "ai", "content": "old"}, {"type": "human", "content": "hi"}), None),
        (template({"type": "ai", "content": "Wait.", "tool_calls": [{"name": "a", "args": {}}]}), None),
        ({"status": "failed", "error": "no"}, None),
    ],
)
def test_the_answer_in_each_shape_of_output(duck, durable, output, answer):
    durable.agent = lambda run: output
    register(duck, durable)
    result = duck.value("SELECT ai_query('agent', 'hi', failOnError => false)")
    assert (result["result"], result["errorMessage"] is None) == (answer, answer is not None)


def test_tokens_are_those_of_this_turn(duck, durable):
    earlier = [*answered("old")["output"], {"type": "human", "content": "hi"}, *answered("Hm.")["output"]]
    durable.agent = lambda run: answered("new", *earlier)
    register(duck, durable)
    assert duck.value("SELECT ai_invoke('agent', 'hi').input_tokens") == 20


@every_mode
def test_a_failed_run_fails_its_row_with_the_cause(duck, durable, mode):
    durable.agent = broken
    register(duck, durable, mode)
    call = duck.value("SELECT ai_invoke('agent', 'hi')")
    assert (call["result"], call["status"]) == (None, "failed")
    assert call["errorMessage"] == "The agent failed: the index is gone"
    assert len(durable.runs) == 1


def test_a_server_that_has_forgotten_a_run_does_not_get_it_again(duck):
    def forget(run):
        durable.invocations.clear()
        return "lost"

    with DurableServer(forget, delay=0.3, time_limit=0.05) as durable:
        register(duck, durable)
        assert "no longer knows" in duck.value("SELECT ai_invoke('agent', 'hi').errorMessage")
    assert len(durable.runs) == 1


def test_a_proxys_page_in_place_of_the_result_is_asked_past(duck, durable):
    pages = [web.Response(text="<html>Waking up</html>"), web.json_response({"message": "busy"})]
    durable.check_token = lambda request: pages.pop() if request.method == "GET" and pages else None
    register(duck, durable)
    assert duck.value("SELECT ai_query('agent', 'hi')") == "echo: hi"
    assert (pages, len(durable.runs)) == ([], 1)


def test_rows_of_one_session_run_one_at_a_time_and_in_order(engine, durable):
    durable.delay = 0.05
    register(engine, durable)
    engine.questions(12, partitions=1)
    engine.rows("SELECT ai_query('agent', q, sessionId => id % 3) FROM t")
    assert durable.peak == 3
    assert [run.text for run in durable.runs if run.session_id == "1"] == ["q1", "q4", "q7", "q10"]


def test_a_conversation_sends_each_turn_once_in_its_own_session(engine, durable):
    durable.agent = lambda run: "+".join(turn.text for turn in [*run.history, run])
    register(engine, durable)
    engine.questions(2)
    replies = engine.column(
        f"SELECT ai_conversation('agent', {engine.array('q', repr('b'), repr('b'))}) FROM t"
    )
    assert sorted(replies) == [["q0", "q0+b", "q0+b+b"], ["q1", "q1+b", "q1+b+b"]]
    assert [len(run.input) for run in durable.runs] == [1] * 6


def test_a_paused_agent_is_interrupted_and_a_later_statement_continues_it(engine, durable):
    durable.agent = cautious
    register(engine, durable)
    call = engine.value("SELECT ai_invoke('agent', 'refund')")
    assert (call["result"], call["status"]) == (None, "interrupted")
    assert 'refund({"order":7})' in call["errorMessage"]
    assert call["tool_calls"] == [{"name": "refund", "arguments": '{"order":7}', "output": None}]

    again = f"SELECT ai_query('agent', 'refund', sessionId => '{call['session_id']}', resume => 'approve')"
    assert engine.value(again) == "refund done"
    assert durable.runs[1].input == {"resume": {"decisions": [{"type": "approve"}]}}


def test_a_paused_agent_is_no_answer_to_ai_query(duck, durable):
    durable.agent = cautious
    register(duck, durable)
    error = duck.error("SELECT ai_query('agent', 'refund')")
    assert isinstance(error, aiquery.RowError)
    assert "paused" in str(error)


@pytest.mark.parametrize(
    ("resume", "answer"),
    [
        ("{'decision': 'reject', 'raw': r.raw}", "refund skipped, delete skipped"),
        ("{'decisions': [{'type': 'approve'}, {'type': 'reject'}]}", "refund done, delete skipped"),
        ("""'{"decisions": [{"type": "reject"}, {"type": "approve"}]}'""", "refund skipped, delete done"),
    ],
)
def test_the_forms_of_resume(duck, durable, resume, answer):
    durable.agent = cautious
    register(duck, durable)
    duck.connection.execute("CREATE TABLE asked AS SELECT 'refund,delete' AS q, ai_invoke('agent', q) AS r")
    assert (
        duck.value(f"SELECT ai_query('agent', q, sessionId => r.session_id, resume => {resume}) FROM asked")
        == answer
    )


def test_approve_decides_each_request(duck, durable):
    durable.agent = cautious
    register(duck, durable, approve=lambda call: call.name == "refund")
    call = duck.value("SELECT ai_invoke('agent', 'refund,delete')")
    assert call["result"] == "refund done, delete skipped"
    assert [(tool["name"], tool["output"]) for tool in call["tool_calls"]] == [
        ("refund", "refund done"),
        ("delete", "delete skipped"),
    ]


def test_no_decision_is_sent_while_one_is_open(duck, durable):
    durable.agent = cautious
    register(duck, durable, approve=["refund"])
    assert duck.value("SELECT ai_invoke('agent', 'refund,delete').status") == "interrupted"
    assert len(durable.runs) == 1


def test_a_pause_that_asks_a_question_takes_any_reply(duck, durable):
    question = {
        "status": "interrupted",
        "output": [{"type": "interrupt", "id": "i", "value": "Which order?"}],
    }
    durable.agent = lambda run: json.dumps(run.input["resume"]) if run.history else question
    register(duck, durable, approve=lambda call: True)
    call = duck.value("SELECT ai_invoke('agent', 'hi', sessionId => 's')")
    assert (call["status"], "Which order?" in call["errorMessage"]) == ("interrupted", True)
    assert (
        duck.value("SELECT ai_query('agent', 'hi', sessionId => 's', resume => {'order': 7})")
        == '{"order": 7}'
    )


def test_an_agent_that_pauses_for_ever_is_stopped(duck, durable):
    durable.agent = lambda run: paused("refund")
    register(duck, durable, approve=["refund"], max_turns=3)
    assert "max_turns=3" in duck.value("SELECT ai_invoke('agent', 'hi').errorMessage")
    assert len(durable.runs) == 3
