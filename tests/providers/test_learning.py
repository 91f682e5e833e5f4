"""What a server takes is learnt from its first refusal, and an answer that misses its type is asked for again."""

import json

import pytest

from tests.providers.test_names import look_up, name_of
from tests.stand_ins.counting import chat_reply, echo, status, vector_of
from tests.stand_ins.providers import nodes

TYPED = "SELECT ai_query('model', q, returnType => 'STRUCT<n: INT>', failOnError => false) FROM t"
ONE = {"result": {"n": 1}, "errorMessage": None}


def refusal(message, code=400):
    return status(code, {"error": {"message": message}})


def if_shown_the_schema(call):
    return '{"n": 1}' if '"properties":{"n"' in call.body["messages"][0]["content"] else "It is one, I think."


@pytest.mark.parametrize(("takes", "refusals"), [(["json_object", None], 1), ([None], 2)])
def test_a_refused_schema_goes_in_the_prompt(engine, server, takes, refusals):
    def answer(call):
        kind = call.body.get("response_format", {}).get("type")
        return if_shown_the_schema(call) if kind in takes else refusal("response_format is not supported")

    server.answer = answer
    engine.register()
    engine.questions(100)
    assert engine.column(TYPED) == [ONE] * 100
    assert server.count == 100 + refusals


def test_an_ignored_schema_goes_in_the_prompt_after_one_miss(engine, server):
    server.answer, server.delay = if_shown_the_schema, 0.05
    engine.register()
    engine.questions(100)
    assert engine.column(TYPED) == [ONE] * 100
    assert server.count == 101


def test_one_bad_schema_does_not_cost_the_others_theirs(duck, server):
    def answer(call):
        sent = json.dumps(call.body.get("response_format"))
        return refusal("Invalid schema for response_format") if '"n"' in sent else '{"n": 1, "m": 2}'

    server.answer = answer
    duck.register()
    duck.questions(5)
    assert duck.column(TYPED) == [ONE] * 5
    assert duck.value("SELECT ai_query('model', 'Hi', returnType => 'STRUCT<m: INT>')") == {"m": 2}
    assert (server.count, server.received[-1].body["response_format"]["type"]) == (7, "json_schema")


def test_a_miss_is_asked_for_once_more_with_its_error_and_both_calls_count(duck, server):
    server.answer = lambda call: (
        '{"n": 1}' if "q0" in str(call.body) and "again" in call.text else '{"n": "x"}'
    )
    ai = duck.register(max_calls=5)
    duck.questions(2)
    query = "SELECT ai_invoke('model', q, returnType => 'STRUCT<n: INT>') FROM t"
    with ai.run("r"):
        good, bad = duck.column(query)
    assert (good["result"], good["input_tokens"], bad["status"], server.count) == ('{"n":1}', 20, "failed", 4)
    said, correction = server.received[-1].body["messages"][-2:]
    assert (
        said == {"role": "assistant", "content": '{"n": "x"}'}
        and "at n: expected INT" in correction["content"]
    )
    with ai.run("r"):  # only the correction is missing
        duck.rows(query)
    assert server.count == 5
    assert "max_calls" in str(duck.error("SELECT ai_query('model', 'Hi')"))


def test_an_agent_is_never_asked_again(duck, server):
    duck.register()
    assert "cannot be read" in str(duck.error("SELECT ai_query('bot', 'Hi', returnType => 'INT')"))
    assert server.count == 1


@pytest.mark.slow
def test_the_name_of_the_cap(duck, providers):
    duck.register()
    duck.questions(30)
    query = "SELECT ai_query('{}', q, modelParameters => {{'{}': 50}}) FROM t"
    duck.rows(query.format("openai/o3", "max_tokens"))
    assert (providers.count, providers.received[-1].body["max_completion_tokens"]) == (31, 50)
    for prefix in ("deepseek", "anthropic"):
        duck.rows(query.format(name_of(prefix), "max_completion_tokens"))
        assert providers.received[-1].body["max_tokens"] == 50
    assert len(providers.refusals) == 1


def test_mistral_takes_an_actor_and_a_seed(duck, providers):
    duck.register()
    duck.value(
        f"SELECT ai_query('{name_of('mistral')}', 'Hi', actor => 'u7', modelParameters => {{'seed': 3}})"
    )
    assert (providers.count, providers.received[0].body["random_seed"]) == (1, 3)


def test_what_we_added_is_dropped_and_what_the_user_wrote_is_not(duck, server):
    def answer(call):
        unknown = call.body.keys() & {"user", "top_k"}
        return refusal(f"Unknown parameter: {unknown}", 422) if unknown else echo(call)

    server.answer = answer
    duck.register()
    duck.questions(30)
    assert len(duck.rows("SELECT ai_query('model', q, actor => 'u7') FROM t")) == 30
    assert server.count == 31
    for own in ("top_k", "user"):
        assert own in str(duck.error(f"SELECT ai_query('model', 'Hi', modelParameters => {{'{own}': 1}})"))
    assert server.count == 33


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "ddl"),
    [
        ("anthropic", "STRUCT<mood: ENUM('good', 'bad')>"),
        ("anthropic", "STRUCT<a: STRUCT<b: INT>, " + ", ".join(f"c{n}: INT" for n in range(20)) + ">"),
        ("openai", "ENUM(" + ", ".join(f"'{n:060}'" for n in range(300)) + ")"),
    ],
    ids=["a nullable enum", "many unions", "long labels"],
)
def test_schemas_are_sent_in_a_form_that_is_accepted(duck, providers, prefix, ddl):
    duck.register()
    assert duck.value(f"SELECT ai_query('{name_of(prefix)}', 'Hi', returnType => {duck.text(ddl)})")
    assert providers.count == 1


def test_databricks_gets_an_optional_parameter_without_any_of(duck, workspace):
    workspace.serve("llama", "llm/v1/chat", lambda body: chat_reply("Yes"))
    duck.register(tools=[look_up])
    duck.rows("SELECT ai_query('supervisor/llama', 'Hi', tools => ['look_up'])")
    (tool,) = workspace.bodies[-1]["tools"]
    assert tool["function"]["parameters"]["properties"]["note"]["type"] == ["string", "null"]
    assert not any("anyOf" in node for node in nodes(tool))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "most_refusals"),
    [
        (lambda texts: len(texts) > 10 and refusal("batch size should not be larger than 10"), 1),
        (lambda texts: len(texts) > 10 and refusal("Bad request"), 4),
        (lambda texts: len("".join(texts)) > 60 and refusal("Too many tokens in one request"), 12),
        (lambda texts: len("".join(texts)) > 60 and refusal("input is too large to process", 500), 12),
    ],
    ids=["named", "unexplained", "tokens", "as a 500"],
)
def test_a_batchs_size(duck, server, limit, most_refusals):
    refused = []

    def answer(call):
        reply = limit(call.body["input"])
        refused.extend([] if reply is False else [call])
        return echo(call) if reply is False else reply

    server.answer = answer
    duck.register()
    duck.questions(2000)
    assert duck.column("SELECT ai_query('embed', q) FROM t") == [vector_of(f"q{i}") for i in range(2000)]
    assert len(refused) <= most_refusals and server.count < 300


def test_one_bad_row_does_not_shrink_the_batches(duck, server):
    duck.register()
    duck.table("t", {"q": ["", *(f"q{i}" for i in range(127))]})
    duck.rows("SELECT ai_query('embed', q, failOnError => false) FROM t")
    duck.rows("SELECT ai_query('embed', q || '?') FROM t")
    assert len(server.received[-1].body["input"]) == 128
