"""The client on its own: no row, no journal and no engine."""

import asyncio

import pytest

from aiquery.client.client import Client
from aiquery.errors import BudgetError, OutcomeUnknown
from aiquery.protocols.embeddings import floats_of
from aiquery.protocols.messages import Request
from aiquery.protocols.writing import user_message
from aiquery.settings import Settings
from tests.stand_ins.counting import echo, status, vector_of


@pytest.fixture
def send(server, tmp_path):
    """Sends the requests side by side, and gives each one's reply or error."""

    async def sending(name, requests, **settings):
        client = Client(Settings(**{"endpoints": server.endpoints, "retry_delay": 0.01} | settings))
        try:
            target = await client.catalog.resolve(name)
            return await asyncio.gather(*(client.send(target, r) for r in requests), return_exceptions=True)
        finally:
            await client.close()

    yield lambda *arguments, **settings: asyncio.run(sending(*arguments, **settings))
    assert not list(tmp_path.iterdir())


def questions(count):
    return [Request([user_message(f"q{number}")]) for number in range(count)]


def test_requests_keep_to_the_concurrency_limit(send, server):
    server.delay = 0.02
    replies = send("model", questions(20), max_concurrency=3)
    assert [reply.text for reply in replies] == [f"echo: q{number}" for number in range(20)]
    assert server.peak == 3


def test_a_model_is_asked_again_and_an_agent_that_may_have_run_is_not(send, server):
    server.answer = lambda call: status(500) if call.repeat % 2 == 0 else echo(call)
    assert send("model", questions(1))[0].text == "echo: q0"
    assert isinstance(send("bot", questions(1))[0], OutcomeUnknown)
    assert server.count == 3


def test_texts_go_in_one_batch(send, server):
    texts = ["a", "bb", "ccc"]
    replies = send("embed", [Request(records=[text]) for text in texts])
    assert [floats_of(reply.predictions[0]) for reply in replies] == list(map(vector_of, texts))
    assert server.count == 1


def test_an_agent_gets_no_batch_that_could_be_sent_again_in_halves(send, server):
    server.answer = lambda call: status(500) if "bad" in call.body["input"] else echo(call)
    agent = {"embed": server.endpoints["embed"] | {"kind": "agent"}}
    replies = send("embed", [Request(records=[text]) for text in ("a", "bad", "c")], endpoints=agent)
    assert [isinstance(reply, OutcomeUnknown) for reply in replies] == [False, True, False]
    assert sorted(call.body["input"] for call in server.received) == [["a"], ["bad"], ["c"]]


def test_the_budget_holds(send, server):
    replies = send("model", questions(5), max_calls=2)
    assert sum(isinstance(reply, BudgetError) for reply in replies) == 3
    assert server.count == 2
