"""A server that drops part of a prompt shows it only in its usage."""

import random

import pytest

from tests.protocols.test_streams import DONE, chunk, stream
from tests.stand_ins.counting import chat_reply, echo, responses_reply

PROSE = "The parcel came late, and the box was wet. " * 220  # about 2,400 tokens
CHINESE = "".join(map(chr, random.Random(1).choices(range(0x4E00, 0x5200), k=4000)))


def reading(tokens, **more):
    usage = {"prompt_tokens": tokens, "completion_tokens": 1, **more}

    def answer(call):
        if call.body.get("stream"):
            return stream(chunk("yes", "stop"), {"choices": [], "usage": usage}, DONE)(call)
        reply = responses_reply("yes") if "input" in call.body else chat_reply("yes")
        return ({"choices": [{"text": "yes"}]} if "prompt" in call.body else reply) | {"usage": usage}

    return answer


def test_a_cut_prompt_is_a_row_error_that_names_the_size(engine, server):
    server.answer = reading(512)
    engine.register()
    engine.table("t", {"q": [PROSE, PROSE[:2000]]})
    rows = dict(engine.rows("SELECT q, ai_query('model', q, 'BOOLEAN', failOnError => false) FROM t"))
    assert "context size: it read only 512 tokens" in rows[PROSE]["errorMessage"]
    assert rows[PROSE[:2000]]["result"] is True
    assert server.count == 2


@pytest.mark.parametrize(
    ("settings", "arguments", "text", "tokens"),
    [
        ({"mode": "stream"}, "'model', q", PROSE, 511),
        ({"protocol": "completions"}, "'model', q", PROSE, 512),
        ({"protocol": "responses", "kind": "model"}, "'model', q", PROSE, 512),
        ({}, "'supervisor/model', q", PROSE, 512),
        ({}, "'model', 'hi', instructions => q", PROSE, 512),
        ({}, "'model', [{'role': 'user', 'content': [{'type': 'text', 'text': q}]}]", PROSE, 512),
        ({}, "'model', q", PROSE, 2050),
        ({}, "'model', q", PROSE * 2, 3000),
        ({}, "'model', q", CHINESE * 2, 1100),
        ({}, "'model', q", CHINESE, 512),
    ],
    ids=lambda value: str(value)[:24],
)
def test_any_models_cut_is_noticed(duckdb_engine, server, settings, arguments, text, tokens):
    server.answer = reading(tokens)
    duckdb_engine.register({"model": settings})
    duckdb_engine.table("t", {"q": [text]})
    assert f"only {tokens} tokens" in str(duckdb_engine.error(f"SELECT ai_query({arguments}) FROM t"))


@pytest.mark.parametrize(
    ("arguments", "text", "answer"),
    [
        ("'model', q", PROSE, reading(2420)),
        ("'model', q", PROSE[:8000], reading(2048)),
        ("'model', q", "a, " * 1500, reading(1500)),  # a server that counts words
        ("'model', q", "a " * 3000, reading(1500)),  # and one that counts characters
        ("'model', q", PROSE, reading(512, prompt_tokens_details={"cached_tokens": 1900})),
        ("'model', q", PROSE, reading(512, cache_read_input_tokens=900, cache_creation_input_tokens=900)),
        ("'model', q", PROSE, reading(0)),
        ("'model', q", PROSE, reading(340)),  # a cached prefix that the server does not mention
        ("'model', q", "=" * 30_000, reading(512)),
        ("'model', q", "ab" * 8000, reading(512)),
        ("'model', q", ("cell" + " " * 80 + "\n") * 200, reading(512)),
        ("'model', q", "\u00a0 \u3000\n" * 4000, reading(512)),
        ("'model', q", "ありがとうございました" * 500, reading(512)),
        ("'model', q", CHINESE, reading(2048)),
        ("'model', 'hi', files => '\\xFF\\xD8\\xFF'::BLOB || encode(q)", PROSE, reading(512)),
        ("'model', [{'role': 'assistant', 'content': '<think>' || q || '</think>a'}]", PROSE, reading(512)),
        ("'model', q, modelParameters => {'truncate_prompt_tokens': 512}", PROSE, reading(512)),
        ("'bot', q", PROSE, reading(512)),
    ],
    ids=lambda value: ascii(value)[:24] if isinstance(value, str) else "",
)
def test_no_false_alarm(duckdb_engine, server, arguments, text, answer):
    server.answer = answer
    duckdb_engine.register()
    duckdb_engine.table("t", {"q": [text]})
    assert duckdb_engine.value(f"SELECT ai_query({arguments}) FROM t") == "yes"


def embedding_up_to(context):
    def answer(call):
        read = sum(min(context, len(text.split())) for text in call.body["input"])
        return echo(call) | {"usage": {"prompt_tokens": read}}

    return answer


def test_only_the_cut_texts_of_a_batch_fail_and_none_is_sent_again(engine, server):
    server.answer = embedding_up_to(512)
    engine.register(default_embedding_endpoint="embed")
    texts = [PROSE, "A short one.", PROSE[:1000], PROSE + "More."]
    engine.table("t", {"q": texts}, partitions=1)
    rows = dict(engine.rows("SELECT q, ai_query('embed', q, failOnError => false) FROM t"))
    assert [rows[text]["result"] is None for text in texts] == [True, False, False, True]
    assert "context size" in rows[PROSE]["errorMessage"]
    assert sorted(text for call in server.received for text in call.body["input"]) == sorted(texts)
    assert "context size" in str(engine.error("SELECT ai_similarity(q, 'late') FROM t"))


@pytest.mark.parametrize("context", [2, 8192])
def test_embeddings_with_a_whole_or_a_made_up_usage_are_kept(duckdb_engine, server, context):
    server.answer = embedding_up_to(context)
    duckdb_engine.register()
    duckdb_engine.table("t", {"q": [f"{i} {PROSE}" for i in range(100)]})
    assert all(duckdb_engine.column("SELECT ai_query('embed', q) FROM t"))
