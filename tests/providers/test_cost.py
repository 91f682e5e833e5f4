"""The bill: prices, the prompt cache, `max_cost` and the closing line."""

import logging
import random

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from aiquery import BudgetError, Endpoint, SetupError
from aiquery.endpoints.prices import Price
from aiquery.protocols.messages import Reply
from tests.providers.test_names import name_of
from tests.stand_ins.counting import chat_reply, echo, status
from tests.stand_ins.providers import HOSTS, THINKING_TOKENS, text_of
from tests.waiting import until

RULES = "Follow this rule, which is a long one, to the letter.\n" * 100


@pytest.mark.slow
def test_ai_calls_adds_up_to_the_providers_own_bill(duck, providers):
    models = [*map(name_of, HOSTS.keys() - {"vllm"}), "openai/gpt-5.6"]
    duck.register(trace_destination="a.b.c")
    draw = random.Random(1)
    rows = [(draw.choice(sorted(models)), f"{i} " * draw.choice([1, 50, 900]), i % 3) for i in range(8000)]
    duck.table("t", dict(zip(("model", "q", "kind"), zip(*rows, strict=True), strict=True)))
    duck.rows(f"SELECT ai_invoke(model, q, instructions => CASE WHEN kind > 0 THEN '{RULES}' END) FROM t")
    duck.questions(1000)
    duck.rows("SELECT ai_query('openai/gpt-5.6', q, modelParameters => {'service_tier': 'flex'}) FROM t")
    duck.rows("SELECT ai_query('openai/text-embedding-3-small', repeat(q, 500)) FROM t")
    calls, cost, cached = duck.rows("SELECT count(cost), sum(cost), sum(cached_tokens) FROM ai_calls")[0]
    assert (calls, providers.refusals) == (10_000, []) and providers.bill > 10 and cached > 5_000_000
    assert cost == pytest.approx(float(providers.bill), abs=0.001)


@pytest.mark.slow
def test_our_arithmetic_is_that_of_genai_prices_for_every_listed_model():
    draw, compared = random.Random(2), 0
    lists = {host.price_list for host in HOSTS.values()} | {"databricks"}
    for provider in (provider for provider in get_snapshot().providers if provider.id in lists):
        for model in provider.models:
            tokens, tier = draw.choice([1000, 200_000, 200_001, 900_000]), draw.choice(["default", "flex"])
            read, written = draw.randrange(500), draw.randrange(500)
            reply = Reply({"service_tier": tier}, input_tokens=tokens, output_tokens=70)
            reply.cached_tokens, reply.written_tokens = read, written
            if (ours := Price(Endpoint(), provider.id, model.id).of(reply)) is not None:
                usage = genai_prices.Usage(
                    input_tokens=tokens, output_tokens=70, cache_read_tokens=read, cache_write_tokens=written
                )
                theirs = genai_prices.calc_price(
                    usage, model.id, provider_id=provider.id, price_context={"service_tier": tier}
                )
                assert ours == pytest.approx(float(theirs.total_price)), (provider.id, model.id)
                compared += 1
    assert compared > 500


def test_declared_prices_win_and_an_unknown_one_is_null(duck, providers, server):
    cached = {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 900}}
    server.answer = providers.answer = lambda call: chat_reply("Yes") | {"usage": cached}
    prices = {"input_price": 2, "output_price": 10}
    half_known = server.endpoints["model"] | {"input_price": 2}
    duck.register(
        {"openai/gpt-4o-mini": prices, "model": prices | {"cached_input_price": 0.2}, "half": half_known}
    )
    costs = {
        "openai/gpt-4o-mini": 0.0012,
        "model": 0.00048,
        "openai/unheard-of": None,
        "vllm/m": None,
        "half": None,
    }
    assert {name: duck.value(f"SELECT ai_invoke('{name}', 'Hi').cost") for name in costs} == pytest.approx(
        costs
    )


def test_a_deployment_is_priced_by_its_model_and_openrouter_by_its_own_word(duck, providers):
    usage = {"prompt_tokens": 1000, "completion_tokens": 0, "cost": 0.5}
    providers.answer = lambda call: chat_reply("Yes") | {"model": "gpt-4o-mini-2024-07-18", "usage": usage}
    duck.register()
    costs = [
        duck.value(f"SELECT ai_invoke('{name}', 'Hi').cost") for name in ("azure/mine", "openrouter/auto")
    ]
    assert costs == pytest.approx([0.00015, 0.5])


def test_thinking_that_shows_only_in_the_total_is_counted(duck, providers):
    duck.register(max_tokens=5 * THINKING_TOKENS, max_concurrency=1)
    duck.questions(200)
    assert isinstance(duck.error(f"SELECT ai_query('{name_of('gemini')}', q) FROM t"), BudgetError)
    assert providers.count == 5


def test_max_cost_holds_with_many_calls_in_flight(engine, providers):
    providers.delay = 0.05
    engine.register(max_cost=0.1)
    engine.questions(500)
    error = engine.error(f"SELECT ai_query('{name_of('gemini')}', q) FROM t")
    assert isinstance(error, BudgetError) and "max_cost=0.1" in str(error)
    engine.close()
    assert 0.08 < providers.bill <= 0.1


def test_max_cost_gives_back_what_it_held_for_a_refused_call(duck, server):
    server.answer = lambda call: status(413) if call.text.startswith("q") else echo(call)
    duck.register({"model": {"input_price": 1000, "output_price": 0}}, max_cost=0.05, max_concurrency=1)
    duck.questions(50)
    duck.rows("SELECT ai_query('model', q, failOnError => false) FROM t")
    assert duck.value("SELECT ai_query('model', 'Hi')") == "echo: Hi"


@pytest.mark.parametrize("name", ["openai/unheard-of", "model", "supervisor/model"])
def test_max_cost_is_refused_without_a_price(duck, providers, server, name):
    duck.register(max_cost=1)
    error = duck.error(f"SELECT ai_query('{name}', 'Hi', failOnError => false)")
    assert isinstance(error, SetupError) and "input_price" in str(error)
    assert providers.count + server.count == 0


def test_an_estimate_is_in_dollars_and_needs_no_key(duck, providers, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    ai = duck.register()
    estimate = ai.estimate(
        "SELECT ai_query('openai/gpt-4o-mini', lpad(i::STRING, 4000, 'x')) FROM range(1000) t(i)"
    )
    assert str(estimate) == "1,000 calls, about 1,000,000 input tokens, about $0.150 for the input."


@pytest.mark.slow
@pytest.mark.parametrize("name", [name_of("anthropic"), "openai/gpt-5.6"])
@pytest.mark.parametrize(
    "arguments", [f"q, instructions => '{RULES}'", f"'{RULES}Text: ' || q"], ids=["apart", "pasted"]
)
def test_the_shared_part_is_written_to_the_cache_once(engine, providers, name, arguments):
    providers.delay = 0.05
    engine.register()
    engine.questions(150)
    calls = engine.column(f"SELECT ai_invoke('{name}', {arguments}) FROM t")
    assert (providers.cache_writes, providers.count) == (1, 150) and providers.peak > 20
    assert sum(call["cost"] for call in calls) == pytest.approx(float(providers.bill))
    body = providers.received[-1].body
    prompt = text_of(body.get("system")) + "".join(
        text_of(message["content"]) for message in body["messages"]
    )
    assert (
        prompt.startswith(RULES)
        and prompt[len(RULES) :].removeprefix("Text: q").removeprefix("q").isdecimal()
    )


@pytest.mark.parametrize("name", [name_of("anthropic"), "openai/gpt-5.6"])
def test_long_rows_that_share_nothing_write_nothing(duck, providers, name):
    duck.register()
    duck.questions(30)
    duck.rows(f"SELECT ai_query('{name}', q || '{RULES}') FROM t")
    assert (providers.cache_writes, providers.count) == (0, 30)


@pytest.fixture
def closing_lines(caplog):
    caplog.set_level(logging.INFO, "aiquery")
    return lambda: [message for message in caplog.messages if " rows: " in message]


def test_each_statement_has_one_closing_line(engine, server, closing_lines):
    server.answer = lambda call: status(413) if call.text == "q3" else echo(call)
    ai = engine.register({"model": {"input_price": 1000, "output_price": 2000}})
    engine.questions(30, distinct=10)
    query = "SELECT ai_query('model', q, failOnError => false) FROM t"
    for _ in range(2):
        result = ai.sql(query, run="r")
        assert engine.rows(result) == engine.rows(result)
    hint = " Equal requests share a call, unless temperature is above 0."
    assert closing_lines() == [
        "30 rows: 9 calls, 20 shared, 0 reused, 1 failed, 135 tokens, $0.180." + hint,
        "30 rows: 0 calls, 20 shared, 9 reused, 1 failed, 0 tokens, $0.00." + hint,
    ]


@pytest.mark.slow
def test_plain_sql_gets_its_closing_line_after_a_pause(duck, closing_lines):
    duck.register()
    duck.questions(3000)
    duck.rows("SELECT ai_query('bot', q) FROM t")
    until(closing_lines)
    assert closing_lines() == [
        "3,000 rows: 3,000 calls, 0 shared, 0 reused, 0 failed, 45,000 tokens, cost unknown."
    ]
