"""Databricks' task functions."""

import math

import pytest

from tests.stand_ins.counting import vector_of


@pytest.fixture
def ready(engine):
    engine.register(default_endpoint="model", default_embedding_endpoint="embed")
    return engine


def test_text_tasks_send_the_text_and_what_to_do_with_it(ready, server):
    labels = ready.array("'email'", "'person'")
    expected = {
        "ai_summarize('The text')": "at most 50 words",
        "ai_summarize('The text', 7)": "at most 7 words",
        "ai_summarize('The text', 0)": "Summarize the text.",
        "ai_translate('The text', 'es')": "language: es",
        "ai_fix_grammar('The text')": "grammar",
        f"ai_mask('The text', {labels})": '[MASKED]: ["email","person"]',
    }
    ((generated, *answers),) = ready.rows(f"SELECT ai_gen('As it is'), {', '.join(expected)}")
    assert generated == "echo: As it is"
    for answer, instruction in zip(answers, expected.values(), strict=True):
        assert instruction in answer
        assert answer.endswith("\nThe text")


def test_labels_are_enforced(ready, server):
    awkward = "it's <b>; DROP TABLE"
    server.answer = lambda call: call.text.rpartition("\n")[2]
    ready.table(
        "t", {"q": [awkward, "other", None], "labels": [[awkward, "b"], ["a", "b"], ["a"]]}, partitions=1
    )
    good, outside, missing = ready.column("SELECT ai_classify(q, labels, failOnError => false) FROM t")
    assert (good["result"], outside["result"], missing) == (awkward, None, None)
    assert "other" in outside["errorMessage"]
    assert ready.value("SELECT ai_analyze_sentiment('mixed')") == "mixed"
    assert "ecstatic" in str(ready.error("SELECT ai_analyze_sentiment('ecstatic')"))


def test_extract_gives_a_field_for_each_label(ready, server):
    server.answer = lambda call: '{"first name": "Ada", "it\'s \\"x\\"": null}'
    labels = ready.array("'first name'", ready.text('it\'s "x"'))
    assert ready.value(f"SELECT ai_extract('Ada', {labels})") == {"first name": "Ada", 'it\'s "x"': None}


def test_similarity_is_the_cosine(ready, server):
    a, b = vector_of("a"), vector_of("long text " * 9)
    cosine = sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)
    query = "SELECT ai_similarity('a', repeat('long text ', 9)), ai_similarity('a', 'a'), ai_similarity('a', NULL)"
    assert ready.rows(query) == [(pytest.approx(cosine), 1.0, None)]
    assert server.count == 1


def test_equal_texts_share_a_call(ready, server):
    ready.questions(100, distinct=3)
    ready.rows("SELECT ai_fix_grammar(q) FROM t")
    assert server.count == 3


def test_the_endpoint_is_an_argument_or_a_setting(engine):
    engine.register()
    assert engine.value("SELECT ai_gen('hi', endpoint => 'bot')") == "echo: hi"
    assert "or set default_endpoint" in str(engine.error("SELECT ai_gen('hi')"))
    assert "needs an embedding endpoint" in str(
        engine.error("SELECT ai_similarity('a', 'b', endpoint => 'model')")
    )
