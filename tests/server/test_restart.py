"""Background responses outlive the server, and a crash runs no tool twice."""

import contextlib
import shutil
import sqlite3
import stat
import time
from pathlib import Path

import httpx
import openai
import pytest

import aiquery
from aiquery.server.lifecycle import serving
from aiquery.settings import load_settings
from tests.server.program import ServeProgram
from tests.stand_ins.counting import CountingServer, responses_reply
from tests.stand_ins.scripted import hosted, script
from tests.waiting import finished, hold, until

pytestmark = pytest.mark.slow

STORE = Path(".aiquery/state/server/responses.sqlite")
SHOP = [hosted("uc_connection", "shop")]


def start(client, question, tools=openai.omit):
    return client.responses.create(model="model", input=question, tools=tools, background=True)


def in_the_store(statement):
    with contextlib.closing(sqlite3.connect(STORE)) as duck, duck:
        return duck.execute(statement).fetchall()


def test_a_response_is_kept_for_30_days(serve):
    client = serve()
    response = finished(client, start(client, "hi"))
    assert stat.S_IMODE(STORE.stat().st_mode) == 0o600
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in STORE.parents[:3]] == [0o700] * 3
    [(expires, request)] = in_the_store("SELECT expires, request FROM responses")
    assert (expires - time.time(), request) == (pytest.approx(30 * 86400, abs=600), None)
    assert serve().responses.retrieve(response.id) == response

    in_the_store(f"UPDATE responses SET expires = {time.time() - 1}")
    with pytest.raises(openai.NotFoundError):
        serve().responses.retrieve(response.id)
    assert in_the_store("SELECT * FROM responses") == []


def test_a_store_of_format_1_opens(serve):
    STORE.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("responses-format-1.sqlite"), STORE)
    client = serve()
    assert client.responses.retrieve("resp_ended").output_text == "echo: stored"
    assert finished(client, client.responses.retrieve("resp_unfinished")).output_text == "echo: waiting"


@pytest.mark.parametrize("kind", ["newer", "damaged"])
def test_a_store_that_cannot_be_read_is_left_alone(serve, kind):
    STORE.parent.mkdir(parents=True)
    in_the_store("PRAGMA user_version = 2") if kind == "newer" else STORE.write_text("not SQLite" * 100)
    before = STORE.read_bytes()
    with pytest.raises(aiquery.JournalError, match="Upgrade aiquery" if kind == "newer" else "left as it is"):
        serve()
    assert STORE.read_bytes() == before


def test_two_servers_cannot_share_a_store(serve, server):
    serve()
    second = serving(load_settings(None, {"endpoints": server.endpoints}), "127.0.0.1", 0)
    with pytest.raises(aiquery.SetupError, match="Another server uses"), second:
        pass


def test_a_stop_keeps_the_turn_in_flight(serve, server, shop):
    settings = {"mcp_servers": {"shop": {"url": shop.url}}, "approve": ["refund"]}
    server.delay = 0.3
    response = start(serve(**settings), script([("refund", {"order": 7})]), SHOP)
    server.wait_for(1)
    ended = finished(serve(**settings), response)
    assert (ended.output_text, ended.usage.input_tokens) == ("refunded 7", 20)
    assert (shop.refunded, server.count) == ([7], 2)


def test_a_restart_shows_each_item_once(serve, server, shop):
    settings = {"mcp_servers": {"shop": {"url": shop.url}}, "approve": ["refund"]}
    server.delay = lambda call: 0.3 * (call.text == "refunded 7")
    response = start(serve(**settings), script([("refund", {"order": 7})], [("refund", {"order": 8})]), SHOP)
    server.wait_for(2)
    kinds = [item.type for item in finished(serve(**settings), response).output]
    assert (kinds, shop.refunded) == (["function_call", "function_call_output"] * 2 + ["message"], [7, 8])


@pytest.mark.parametrize(
    "pointer", ["does not offer the tool uc_connection:shop", "Cannot open the MCP server"]
)
def test_a_run_that_cannot_go_on_still_shows_the_tools_that_ran(serve, server, shop, pointer):
    with CountingServer() as gone:
        pass
    server.delay = lambda call: 0.5 * (call.text == "refunded 7")
    client = serve(mcp_servers={"shop": {"url": shop.url}}, approve=["refund"])
    response = start(client, script([("refund", {"order": 7})], [("refund", {"order": 8})]), SHOP)
    server.wait_for(2)
    ended = finished(serve(mcp_servers={"shop": {"url": gone.url}} if "MCP" in pointer else {}), response)
    assert pointer in ended.error.message
    assert (ended.output[1].output, shop.refunded) == ("refunded 7", [7])


def test_an_end_is_stored_as_soon_as_a_client_can_see_it(serve, server):
    released, client = hold(server), serve(background_timeout=0.3)
    try:
        assert finished(client, start(client, "hi")).error.code == "timeout"
        assert in_the_store("SELECT response ->> 'status', request FROM responses") == [("failed", None)]
    finally:
        released.set()


def test_a_stopping_server_answers_polls_and_cancels(serve, server, shop, tmp_path):
    config = f"""
        approve = ["refund", "slow_refund"]
        endpoints.model = {{ url = "{server.url}", protocol = "chat", model = "small" }}
        mcp_servers.shop.url = "{shop.url}"
    """

    def is_refused():
        return httpx.post(f"{program.url}/responses", json=hello, trust_env=False).status_code == 429

    hello, question = {"model": "model", "input": "hi"}, script([("refund", {"order": 2})])
    released = hold(server, lambda call: call.text == question)
    with ServeProgram(tmp_path, config) as program:
        client = openai.OpenAI(base_url=program.url, api_key="unused")
        slow = start(client, script([("slow_refund", {"order": 1})]), SHOP)
        until(lambda: shop.refunded)
        parked = start(client, question, SHOP)
        server.wait_for(2)
        program.process.terminate()
        until(is_refused)
        released.set()
        until(lambda: client.responses.retrieve(parked.id).output)
        assert client.responses.cancel(parked.id).status == "cancelled"
        shop.may_finish.set()
        assert program.process.wait(30) == 0
    client = serve(endpoints={})
    assert finished(client, slow).output_text == "refunded 1"
    assert (client.responses.retrieve(parked.id).status, shop.refunded) == ("cancelled", [1])


def test_a_second_interrupt_fails_a_waiting_client_and_keeps_a_background_run(serve, server, tmp_path):
    released = hold(server)
    config = f'endpoints.model = {{ url = "{server.url}", protocol = "chat", model = "small" }}'
    with ServeProgram(tmp_path, config) as program:
        client = openai.OpenAI(base_url=program.url, api_key="unused")
        kept = start(client, "hi")
        stream = client.responses.create(model="model", input="hi", stream=True)
        server.wait_for(2)
        program.process.terminate()
        until(lambda: "Stopping" in program.log)
        assert client.responses.retrieve(kept.id).status == "in_progress"
        program.stop()
        assert "The server was stopped" in list(stream)[-1].response.error.message
    released.set()
    assert finished(serve(), kept).output_text == "echo: hi"


def test_a_kill_runs_no_tool_twice(serve, server, shop, tmp_path):
    released = hold(server, lambda call: call.text == "refunded 1")
    with CountingServer() as agent:
        running = {"id": "job-1", "status": "in_progress"}
        agent.answer = lambda call: responses_reply("rejoined") if released.is_set() else running
        config = f"""
            approve = ["refund", "slow_refund"]
            endpoints.model = {{ url = "{server.url}", protocol = "chat", model = "small" }}
            endpoints.helper = {{ url = "{agent.url}", protocol = "responses", mode = "background" }}
            mcp_servers.shop.url = "{shop.url}"
            server.tools = ["app:helper"]
        """
        with ServeProgram(tmp_path, config) as program:
            client = openai.OpenAI(base_url=program.url, api_key="unused")
            after_its_tool = start(client, script([("refund", {"order": 1})]), SHOP)
            inside_its_tool = start(client, script([("slow_refund", {"order": 2})]), SHOP)
            inside_its_agent = start(
                client, script([("helper", {"request": "a"})]), [hosted("app", "helper")]
            )
            until(lambda: server.count == 4 and len(shop.refunded) == 2 and agent.count > 1)
        released.set()

        client = serve(endpoints={})  # the rest comes from the same aiquery.toml
        assert finished(client, after_its_tool).output_text == "refunded 1"
        assert "interrupted, and the result is lost" in finished(client, inside_its_tool).output_text
        assert finished(client, inside_its_agent).output_text == "rejoined"
    assert sorted(shop.refunded) == [1, 2]
    assert [call.request.method for call in agent.received].count("POST") == 1
