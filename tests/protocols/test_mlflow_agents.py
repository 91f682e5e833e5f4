"""Agents on MLflow's real AgentServer and real scoring server."""

import json
import re

import pytest

import aiquery

RESPONSES_AGENTS = [("app", "sync"), ("app", "stream"), ("app", "background"), ("responses-agent", "sync")]


@pytest.fixture(params=RESPONSES_AGENTS, ids="-".join)
def agent(request, mlflow):
    name, mode = request.param
    return {"agent": mlflow.endpoint(name, "responses", mode=mode)}


def test_the_statement_of_databricks_docs_runs_unchanged_on_spark(spark_engine, workspace, mlflow):
    workspace.serve("<endpoint>", "agent/v1/responses", f"{mlflow.url}/responses-agent/invocations")
    spark_engine.register()
    statement = (
        """SELECT ai_query("<endpoint>", question) FROM (VALUES ('what is MLflow?'), ('how does MLflow work?'))"""
        " AS t(question)"
    )
    assert spark_engine.column(statement) == ["echo: what is MLflow?", "echo: how does MLflow work?"]
    assert len(mlflow.take_bodies()) == 2


def test_every_row_gets_its_answer_from_one_run(duck, mlflow, agent):
    duck.register(agent)
    duck.table("t", {"q": ["a", "a", "two\nlines \u2028 \U0001f600", "data: [DONE]"]})
    assert all(answer == f"echo: {q}" for q, answer in duck.rows("SELECT q, ai_query('agent', q) FROM t"))
    assert len(mlflow.take_bodies()) == 4


def test_ai_invoke_tells_what_the_agent_did(engine, mlflow):
    engine.register({"agent": mlflow.endpoint("app", "responses", mode="stream")})
    options = f"customInputs => {engine.struct(tier=3)}, sessionId => 's', actor => 'ann'"
    call = engine.value(f"SELECT ai_invoke('agent', 'weather', {options})")
    assert (call["result"], call["status"], call["session_id"]) == ("echo: weather", "completed", "s")
    assert call["tool_calls"] == [{"name": "weather", "arguments": '{"city": "Oslo"}', "output": "sunny"}]
    assert json.loads(call["custom_outputs"]) == {
        "inputs": {"tier": 3},
        "context": {"conversation_id": "s", "user_id": "ann"},
    }
    assert re.fullmatch("tr-[0-9a-f]{32}", call["agent_trace_id"])


def test_custom_outputs_and_tool_calls_come_back_in_every_mode(duck, agent):
    duck.register(agent)
    call = duck.value("""SELECT ai_invoke('agent', 'weather', customInputs => '{"tier": 3}')""")
    assert (call["result"], call["tool_calls"][0]["output"]) == ("echo: weather", "sunny")
    assert json.loads(call["custom_outputs"])["inputs"] == {"tier": 3}
    assert (call["agent_trace_id"] or "").startswith("tr-") == agent["agent"]["url"].endswith("/app")


def test_a_failing_agent_runs_once_and_fails_its_row(duck, mlflow, agent):
    duck.register(agent)
    call = duck.value("SELECT ai_invoke('agent', 'fail')")
    assert (call["result"], call["status"]) == (None, "failed")
    assert re.search("the index is gone|RuntimeError", call["errorMessage"])
    assert len(mlflow.take_bodies()) == 1


def test_a_failure_under_http_200_is_never_an_answer(engine, mlflow):
    engine.register({"agent": mlflow.endpoint("app", "responses", mode="stream")})
    error = engine.error("SELECT ai_query('agent', 'fail')")
    assert isinstance(error, aiquery.RowError)
    assert "the index is gone" in str(error)


def test_an_empty_answer_fails_its_row(duck, agent):
    duck.register(agent)
    assert "empty" in duck.value("SELECT ai_query('agent', 'say:', failOnError => false).errorMessage")


def test_a_type_that_the_agent_ignores_is_checked_here(duck, agent):
    duck.register(agent)
    good, bad = duck.column(
        "SELECT ai_query('agent', q, 'INT', false) FROM (VALUES ('say:7'), ('say:x')) t(q)"
    )
    assert (good["result"], bad["result"]) == (7, None)


@pytest.mark.parametrize(
    ("approve", "answer"), [(["refund"], "refunded"), (lambda call: False, "not refunded")]
)
def test_approve_answers_a_request_for_approval(duck, agent, approve, answer):
    duck.register(agent, approve=approve)
    call = duck.value("SELECT ai_invoke('agent', 'refund')")
    assert call["result"] == answer
    assert call["tool_calls"] == [{"name": "refund", "arguments": '{"order": 7}', "output": answer}]


def test_a_later_statement_continues_a_paused_row(engine, mlflow):
    engine.register({"agent": mlflow.endpoint("app", "responses", mode="stream")})
    call = engine.value("SELECT ai_invoke('agent', 'refund')")
    assert (call["result"], call["status"], call["tool_calls"][0]["name"]) == (None, "interrupted", "refund")
    assert len(mlflow.take_bodies()) == 1

    engine.table("paused", {"q": ["refund"], "raw": [call["raw"]]})
    resume = engine.struct(decision="'approve'", raw="raw")
    assert engine.value(f"SELECT ai_query('agent', q, resume => {resume}) FROM paused") == "refunded"


def test_an_agent_without_state_cannot_resume_from_a_word(duck, mlflow):
    duck.register({"agent": mlflow.endpoint("app", "responses")})
    assert "`raw`" in str(duck.error("SELECT ai_query('agent', 'refund', resume => 'approve')"))
    assert not mlflow.take_bodies()


def test_a_conversation_sends_its_history(engine, mlflow):
    engine.register({"agent": mlflow.endpoint("app", "responses")})
    turns = engine.array("'hi'", "'history'")
    replies = engine.value(f"SELECT ai_conversation('agent', {turns}, instructions => 'Be kind.')")
    assert replies == ["echo: hi", "system:Be kind.|user:hi|assistant:echo: hi|user:history"]
    assert len({body["context"]["conversation_id"] for body in mlflow.take_bodies()}) == 1


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("responses-agent", "agent/v2/responses"),
        ("chat-agent", "agent/v2/chat"),
        ("chat-model", "agent/v1/chat"),
    ],
)
def test_each_kind_of_served_agent_answers(duck, workspace, mlflow, name, task):
    workspace.serve("support", task, f"{mlflow.url}/{name}/invocations")
    duck.register()
    options = "customInputs => {'tier': 3}, sessionId => 's', "
    options += "instructions => 'Be kind.', modelParameters => {'top_p': 0.5}"
    call = duck.value(f"SELECT ai_invoke('support', 'hi', {options})")
    assert (call["result"], call["errorMessage"]) == ("echo: hi", None)
    assert json.loads(call["custom_outputs"])["inputs"] == {"tier": 3}
    assert duck.value("SELECT ai_conversation('support', ['a', 'b'])") == ["echo: a", "echo: b"]
    assert "echo: hi" in str(duck.error("SELECT ai_query('support', 'hi', 'INT')"))


def test_a_chat_agents_answer_is_its_last_message(duck, mlflow):
    duck.register({"agent": mlflow.endpoint("chat-agent", "chat")})
    call = duck.value("SELECT ai_invoke('agent', 'hi')")
    assert call["result"] == "echo: hi"
    assert call["tool_calls"] == [{"name": "weather", "arguments": "{}", "output": "sunny"}]


@pytest.mark.parametrize(("name", "protocol"), [("app", "responses"), ("chat-agent", "chat")])
def test_a_struct_with_messages_is_the_request(engine, mlflow, name, protocol):
    engine.register({"agent": mlflow.endpoint(name, protocol)})
    messages = engine.array(
        engine.struct(role="'system'", content="'x'"), engine.struct(role="'user'", content="'hi'")
    )
    request = engine.struct(messages=messages, custom_inputs=engine.struct(tier=3))
    assert engine.value(f"SELECT ai_query('agent', {request})") == "echo: hi"
    (body,) = mlflow.take_bodies()
    assert body.pop("custom_inputs") == {"tier": 3}
    assert list(body.values()) == [[{"role": "system", "content": "x"}, {"role": "user", "content": "hi"}]]


def test_a_return_type_can_describe_the_agents_own_reply(engine, mlflow):
    engine.register(
        {"chat": mlflow.endpoint("chat-agent", "chat"), "app": mlflow.endpoint("app", "responses")}
    )
    messages = "STRUCT<messages: ARRAY<STRUCT<role: STRING, content: STRING, name: STRING>>>"
    output = "STRUCT<output: ARRAY<STRUCT<type: STRING, content: ARRAY<STRUCT<text: STRING>>>>>"
    ((chat, app),) = engine.rows(
        f"SELECT ai_query('chat', 'hi', '{messages}'), ai_query('app', 'weather', '{output}')"
    )
    assert chat["messages"][-1] == {"role": "assistant", "content": "echo: hi", "name": None}
    assert app["output"][2:] == [
        {"type": "function_call_output", "content": None},
        {"type": "message", "content": [{"text": "echo: weather"}]},
    ]


def test_the_agents_own_trace_hangs_under_the_request(engine, workspace, mlflow):
    workspace.serve("support", "agent/v1/responses", f"{mlflow.url}/responses-agent/invocations")
    engine.register(trace_destination="main.agents.support")
    extra = engine.struct(databricks_options=engine.struct(return_trace="true"))
    call = engine.value(f"SELECT ai_invoke('support', 'weather', extraBody => {extra})")
    assert call["agent_trace_id"] == json.loads(call["raw"])["databricks_output"]["trace"]["info"]["trace_id"]

    spans = engine.rows("SELECT span_id, parent_span_id, name, trace_id FROM main.agents.support_otel_spans")
    names = {span_id: name for span_id, _, name, _ in spans}
    assert sorted((name, names.get(parent)) for _, parent, name, _ in spans) == [
        ("POST", "ai_invoke"),
        ("ai_invoke", None),
        ("predict", "POST"),
        ("weather", "predict"),
    ]
    assert len({trace_id for *_, trace_id in spans}) == 1
