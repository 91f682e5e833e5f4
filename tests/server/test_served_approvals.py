"""`aiquery serve` runs an approved call once, however often the approval is posted."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.program import ServeProgram
from tests.stand_ins.scripted import script, scripted
from tests.waiting import finished, hold, until

pytestmark = pytest.mark.slow

MODES = ["sync", "stream", "background"]


@pytest.fixture
def start(serve, shop):
    return lambda: serve(mcp_servers={"shop": {"url": shop.url}})


def pause(client, *calls):
    """The input so far, which ends in the requests for approval."""
    history = [{"role": "user", "content": script(calls or [("refund", {"order": 7})])}]
    return history + [item.model_dump() for item in respond(client, history).output]


def decided(history, approve=True):
    answer = {"type": "mcp_approval_response", "approve": approve}
    return history + [answer | {"approval_request_id": item["id"]} for item in history if "id" in item]


def respond(client, history, mode="sync", **options):
    request = {
        "model": "model",
        "input": history,
        "tools": [{"type": "mcp", "server_label": "shop"}],
        **options,
    }
    if mode == "stream":
        return list(client.responses.create(**request, stream=True))[-1].response
    response = client.responses.create(**request, background=mode == "background")
    return finished(client, response) if mode == "background" else response


def test_the_clients_retries_after_a_timeout_refund_once(start, server, shop):
    client, posts = start(), []
    approving = decided(pause(client))

    async def slow(call):
        while len(posts) < 3:
            await asyncio.sleep(0.01)
        return scripted(call)

    server.answer = slow
    counting = openai.DefaultHttpxClient(event_hooks={"request": [posts.append]}, trust_env=False)
    with openai.OpenAI(
        base_url=client.base_url, api_key="unused", timeout=1, http_client=counting
    ) as retrying:
        assert respond(retrying, approving).output_text == "refunded 7"
    assert (len(posts), shop.refunded, server.count) == (3, [7], 2)


def test_the_same_post_at_once_and_after_a_restart_in_every_mode(start, server, shop):
    client = start()
    approving = decided(pause(client))
    server.delay = 0.3
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda mode: respond(client, approving, mode), MODES * 2))
    client = start()
    responses += [respond(client, approving, mode) for mode in MODES]
    assert (responses[0].output_text, shop.refunded, server.count) == ("refunded 7", [7], 2)
    assert all((one.output, one.usage.input_tokens) == (responses[0].output, 10) for one in responses)


@pytest.mark.parametrize("mode", MODES)
def test_a_kill_does_not_free_an_approval(serve, server, shop, tmp_path, mode):
    config = f"""
        endpoints.model = {{ url = "{server.url}", protocol = "chat", model = "small" }}
        mcp_servers.shop.url = "{shop.url}"
    """
    released = hold(server, lambda call: call.text == "refunded 7")
    with ThreadPoolExecutor() as pool, ServeProgram(tmp_path, config) as program:
        client = openai.OpenAI(base_url=program.url, api_key="unused", max_retries=0)
        approving = decided(pause(client))
        pool.submit(respond, client, approving, mode)
        until(lambda: server.count == 2)
    released.set()
    assert respond(serve(endpoints={}), approving, mode).output_text == "refunded 7"
    assert (shop.refunded, server.count) == ([7], 3)


def test_two_conversations_with_equal_calls_have_an_approval_each(start, shop):
    client = start()
    for history in (pause(client), pause(client)):
        assert respond(client, decided(history)).output_text == "refunded 7"
    assert shop.refunded == [7, 7]


def test_another_request_with_the_approval_gets_the_calls_stored_output(start, server, shop):
    client = start()
    question, first, second = pause(client, ("refund", {"order": 1}), ("refund", {"order": 2}))
    assert respond(client, decided([question, first])).output_text == "refunded 1"
    both = decided([question, first, second])
    assert respond(client, both).output_text == "refunded 1|refunded 2"
    respond(client, [*both, {"role": "user", "content": "Thanks."}])
    assert (server.texts[-1], shop.refunded) == ("Thanks.", [1, 2])


def test_a_used_approval_cannot_be_rejected_changed_or_mixed_with_another(start, shop):
    client = start()
    question, asked = pause(client)
    respond(client, decided([question, asked]))
    for history, pointer in [
        (decided([question, asked], approve=False), "approved before, and has run"),
        (decided([question, asked | {"arguments": '{"order": 8}'}]), "approved before, and has run"),
        (decided([*pause(client), asked]), "several responses"),
    ]:
        with pytest.raises(openai.APIStatusError, match=pointer):
            respond(client, history)
    assert shop.refunded == [7]
