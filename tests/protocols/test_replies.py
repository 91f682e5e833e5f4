"""Only a finished answer is a value, without its reasoning, in every protocol and mode."""

import json

import pytest

from tests.protocols.test_streams import (
    CALL,
    DONE,
    RESULT,
    agent_chunk,
    chunk,
    completed,
    delta,
    done,
    message,
    stream,
)
from tests.stand_ins.counting import chat_reply, responses_reply
from tests.stand_ins.durable import DurableServer, answered
from tests.stand_ins.scripted import ask, script, scripted

THOUGHT = "<think>I must hide ann@example.com</think>"
WITH_REASONS = ["chat", "chat stream", "chat agent", "chat agent stream", "completions", "durable", "loop"]
WITHOUT_REASONS = ["responses", "responses stream", "supervisor", "supervisor stream"]


@pytest.fixture
def invoke(duckdb_engine, server):
    """The `ai_invoke` row for a text that arrives in one of the forms above."""

    def call(form, text, reason=None):
        pieces = [text[:3], text[3:]]
        agent_message = {"role": "assistant", "content": text}
        protocol, reply = {
            "chat": ("chat", chat_reply(text, reason)),
            "chat stream": ("chat", [*map(chunk, pieces), chunk(None, reason)]),
            "chat agent": ("chat", {"messages": [agent_message], "finish_reason": reason}),
            "chat agent stream": ("chat", [agent_chunk("1", p) | {"finish_reason": reason} for p in pieces]),
            "completions": ("completions", {"choices": [{"text": text, "finish_reason": reason}]}),
            "responses": ("responses", responses_reply(text)),
            "responses stream": ("responses", list(map(delta, pieces))),
            "supervisor": ("supervisor", responses_reply(text)),
            "supervisor stream": ("supervisor", [completed(message(text))]),
            "custom": ("dataframe", {"predictions": [text]}),
        }.get(form, ("chat", chat_reply(text, reason)))
        server.answer = stream(*reply, DONE) if isinstance(reply, list) else lambda call: reply
        endpoint = {"url": server.url, "protocol": protocol, "mode": "stream" if "stream" in form else "sync"}
        output = answered(text)
        output["output"][0]["response_metadata"] = {"stop_reason": reason}
        with DurableServer() as durable:
            durable.agent = lambda run: output
            model = {} if "agent" in form else {"model": "m"}
            duckdb_engine.register({"e": durable.endpoint if form == "durable" else endpoint | model})
            return duckdb_engine.value(
                f"SELECT ai_invoke('{'supervisor/e' if form == 'loop' else 'e'}', 'hi')"
            )

    return call


@pytest.mark.parametrize("form", WITH_REASONS)
@pytest.mark.parametrize(("reason", "result"), [(None, "Half a"), ("END_TURN", "Half a"), ("abort", None)])
def test_every_protocol_reads_the_finish_reason(invoke, form, reason, result):
    row = invoke(form, "Half a", reason)
    assert row["result"] == result and (result or "abort" in row["errorMessage"])


def test_only_known_reasons_mean_finished(engine, server):
    finished = ["stop", "STOP", "eos", "eos_token", "end_turn", "stop_sequence", "COMPLETE", "tool_calls", ""]
    others = ["MAX_TOKENS", "abort", "repetition", "content_filter: RECITATION", "pause_turn", "unheard of"]
    server.answer = lambda call: chat_reply("12", call.text[1:])
    ai = engine.register()
    engine.table("t", {"q": [f"_{reason}" for reason in finished + others]})
    query = "SELECT q, ai_query('model', q, 'INT', failOnError => false) FROM t"
    with ai.run("r"):
        rows = {q[1:]: r for q, r in engine.rows(query)}
    assert {q: r["result"] for q, r in rows.items()} == dict.fromkeys(finished, 12) | dict.fromkeys(others)
    assert "Raise max_tokens" in rows["MAX_TOKENS"]["errorMessage"]

    server.answer = lambda call: "123"
    with ai.run("r"):
        assert {q[1:] for q, r in engine.rows(query) if r["result"] == 123} == set(others)
    assert server.count == len(finished) + 2 * len(others)


def commentary(text):
    return message(text) | {"phase": "commentary"}


def ended_as(status):
    return {"type": "response.completed", "response": {"status": status, "output": [message("Half a")]}}


@pytest.mark.parametrize(
    ("endpoint", "frames", "result", "error"),
    [
        ("model", [chunk("Half a", "length"), chunk(None, "stop"), DONE], None, "cut off"),
        ("model", [chunk("Half a", "null")], None, "ended before"),
        ("model", [chunk("a", "null"), chunk("b", "stop")], "ab", ""),
        ("bot", [done(commentary("Let me look.")), DONE], None, "only commentary"),
        ("bot", [done(CALL), done(RESULT), done(commentary("Let me see.")), DONE], None, "empty"),
        ("bot", [{"type": "response.output_item.added", "item": commentary("")}, delta("Hm"), DONE], None, "only"),
        ("bot", [completed(commentary("Hm"), message("ab") | {"phase": "final_answer"})], "ab", ""),
        ("bot", [completed(message("ab"), commentary("Done."))], "ab", ""),
        ("bot", [completed(message("Half a") | {"status": "in_progress"})], None, "in_progress"),
        ("bot", [completed(CALL | {"status": "incomplete"})], None, "cut off"),
        ("bot", [ended_as("incomplete")], None, "cut off"),
        ("bot", [ended_as("cancelled")], None, "cancelled"),
        ("model", [agent_chunk("1", "Let me look.", phase="commentary"), DONE], None, "empty"),
    ],
)  # fmt: skip
def test_what_a_stream_says_on_the_way_is_no_answer(duckdb_engine, server, endpoint, frames, result, error):
    server.answer = stream(*frames)
    duckdb_engine.register({endpoint: {"mode": "stream"}}, max_attempts=1)
    row = duckdb_engine.value(f"SELECT ai_invoke('{endpoint}', 'hi')")
    assert row["result"] == result and error in (row["errorMessage"] or "")


def test_commentary_alone_is_a_row_error(engine, server):
    server.answer = lambda call: {"status": "completed", "output": [commentary("Let me look.")]}
    engine.register()
    assert "only commentary" in str(engine.error("SELECT ai_query('bot', 'hi')"))
    assert server.count == 1


@pytest.mark.parametrize("form", [*WITH_REASONS, *WITHOUT_REASONS, "custom"])
def test_every_protocol_leaves_reasoning_out_of_the_result(invoke, form):
    row = invoke(form, f"{THOUGHT}\n\nMail [MASKED]")
    assert row["result"] == "Mail [MASKED]"
    assert THOUGHT in row["raw"] or form == "custom"


def test_the_task_functions_and_the_judge_read_past_reasoning(engine, server):
    answers = {
        "Copy": f"{THOUGHT}Mail [MASKED]",
        "Whic": "<reasoning>Not spam.</reasoning>ham",
        "Judg": '<thinking>{"verdict": true}?</thinking>{"rationale": "No.", "verdict": false}',
    }
    server.answer = lambda call: answers[call.text[:4]]
    engine.register(default_endpoint="model")
    labels = engine.array("'spam'", "'ham'")
    assert engine.rows(
        f"SELECT ai_mask('Mail ann@example.com', {labels}), ai_classify('hi', {labels}), "
        "ai_judge('model', 'a', 'b', 'c')"
    ) == [("Mail [MASKED]", "ham", {"rationale": "No.", "verdict": False})]
    assert server.count == 3


def results(engine, server, function, cases):
    """For each (what is sent, what comes back), the result."""
    server.answer = lambda call: cases[int(call.text.rpartition("#")[2])][1]
    engine.register(default_endpoint="model")
    engine.table("t", {"q": [f"{case[0]} #{i}" for i, case in enumerate(cases)]})
    return engine.column(f"SELECT {function}q, failOnError => false).result FROM t")


def test_what_counts_as_reasoning(duckdb_engine, server):
    stripped = [
        ("", " \n<THINK>\nhm\n</THINK>\n\n  a\n", "  a\n"),
        ("", "<think></think> <thought>hm</thought>a", "a"),
        ("", "[THINK]hm[/THINK]a", "a"),
        ("", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>a", "a"),
        ("", "<think>hm</think>End it with </think>.", "End it with </think>."),
        ("", "hm\n</think>\n\na", "a"),
        ("", "hm.</think>a", "a"),
        ("", "</mm:think>a", "a"),
        ("", 'I say "a"</think>a', "a"),
        ("", "hm. </think>\na", "a"),
        ("What is </think>?", "So </think> is a tag.\n</think>\na", "a"),
        ("Think in <think></think> tags.", "<think></think>a", "a"),
        ("<think>theirs</think> Is it right?", "<think>hm</think>a", "a"),
        ("", "<think>hm, and", None),
        ("", "<think>hm</reasoning>a", None),
        ("", "<think>hm</think>\n", None),
        ("", "hm\n</think>", None),
    ]
    untouched = [
        ("", "Write <think>hm</think> first."),
        ("", "Like this:\n<think>\nhm\n</think>\na"),
        ("", "It ends at </think>, `</think>` or '</think>'."),
        ("", "It ends at </think>\nand no later."),
        ("", "```\n</think>\n```"),
        ("", '{"a": "b</think>c"}'),
        ("", "<thinker>Kant</thinker>"),
        ("", "<th\u0131nk>a</th\u0131nk>"),
        ("Repeat: <think>a</think>b", "<think>a</think>b"),
        ("Translate: one\n</think>\ntwo", "un\n</think>\ndeux"),
    ]
    cases = stripped + [(sent, text, text) for sent, text in untouched]
    found = results(duckdb_engine, server, "ai_query('model', ", cases)
    assert [(*case[:2], result) for case, result in zip(cases, found, strict=True)] == cases


def test_a_texts_own_tags_survive_its_correction(duckdb_engine, server):
    wrong, right = "<think>I is</think> here", "<think>I am</think> here"
    cases = [
        (wrong, right, right),
        (wrong, THOUGHT + right, right),
        (wrong, f"<think>It says {wrong}, so</think>\n{right}", right),
        (wrong, f"hm\n</think>\n{right}", right),
        (wrong, f"<reasoning>hm</reasoning>{right}", right),
        ("<think> are a tag", "<think> is a tag", "<think> is a tag"),
        ("<think> are a tag", f"{THOUGHT}<think> is a tag", "<think> is a tag"),
        ("a</think>b is", "<think>a</think>b has ann@example.com</think>a</think>b", "a</think>b"),
        ("We uses <think>a</think>", "<think>hm</think>We use tags", "We use tags"),
    ]
    found = results(duckdb_engine, server, "ai_fix_grammar(", cases)
    assert [(*case[:2], result) for case, result in zip(cases, found, strict=True)] == cases


def test_the_agent_loop_shows_no_reasoning_as_a_message(duckdb_engine, server):
    def thinking(call):
        reply = scripted(call)
        if isinstance(reply, str):
            return THOUGHT + reply
        reply["choices"][0]["message"]["content"] = THOUGHT + "Let me add."
        return reply

    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    server.answer = thinking
    duckdb_engine.register(tools=[add])
    row = ask(duckdb_engine, script([("add", {"a": 1, "b": 2})]), ["add"], "ai_invoke")
    said = [item["content"][0]["text"] for item in json.loads(row["raw"])["output"] if "role" in item]
    assert (row["result"], said) == ("3", ["Let me add.", "3"])
