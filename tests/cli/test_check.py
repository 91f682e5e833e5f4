"""`aiquery check`."""

import json
import socket
import sys
from pathlib import Path

import pytest

from aiquery.cli import main
from tests.stand_ins.counting import responses_reply, status
from tests.stand_ins.durable import cautious
from tests.stand_ins.workspace import PERSONAL_TOKEN


@pytest.fixture
def check(monkeypatch, capsys):
    """Gives the report, and the error or None."""

    def run(name, *options, **endpoint):
        lines = [f"{key} = {json.dumps(value)}" for key, value in endpoint.items()]
        Path("aiquery.toml").write_text("\n".join([f'prefix = "my_"\n[endpoints."{name}"]', *lines]))
        monkeypatch.setattr(sys, "argv", ["aiquery", "check", name, *options])
        with pytest.raises(SystemExit) as ended:
            main()
        return dict(
            line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()
        ), ended.value.code or None

    return run


def test_an_agent_runs_only_when_asked(check, workspace, durable, monkeypatch):
    workspace.sign_in(monkeypatch, "oauth-m2m")
    workspace.deploy("agent-bricks-support", durable)
    report, error = check("apps/agent-bricks-support")
    assert (error, durable.requests) == (None, [("GET", "/api/invocations")])
    assert report["address"] == f"{durable.url}/api/invocations"
    assert (report["protocol"], report["sign-in"]) == (
        "invocations (stream)",
        "Databricks sign-in (oauth-m2m)",
    )
    assert "--ask" in report["answer"]

    report, error = check("apps/agent-bricks-support", "--ask", "it's me")
    assert (report["answer"], error, len(durable.runs)) == ("echo: it's me", None, 1)


@pytest.mark.parametrize(
    ("name", "protocol"), [("app", "responses"), ("chat-agent", "chat"), ("price", "dataframe")]
)
def test_mlflows_servers_are_reached_without_a_call(check, mlflow, name, protocol):
    report, error = check("it", **mlflow.endpoint(name, protocol))
    assert (error, mlflow.take_bodies()) == (None, [])
    assert report["server"].startswith("reached")


def test_a_served_agent_is_reached_without_a_call(check, workspace):
    workspace.serve("support", "agent/v1/responses", lambda body: responses_reply("a"))
    report, error = check("support")
    assert (report["kind"], error, workspace.bodies) == ("agent", None, [])
    assert PERSONAL_TOKEN not in str(report)


def test_a_model_gets_one_short_call(check, server):
    report, error = check("model", **server.endpoints["model"] | {"url": f"{server.url}?key=hidden"})
    assert (report["answer"], error, server.count) == ("echo: Reply with the word OK.", None, 1)
    assert "hidden" not in str(report)


def test_a_custom_model_is_asked_with_json(check, mlflow):
    endpoint = mlflow.endpoint("double", "dataframe")
    assert check("double", "--ask", '{"x": 2}', **endpoint)[0]["answer"] == "4.0"
    assert "as JSON" in check("double", "--ask", "two", **endpoint)[1]


@pytest.mark.slow
def test_a_pause_is_an_answer_and_a_failure_is_none(check, durable, server):
    durable.agent = cautious
    report, error = check("agent", "--ask", "refund", **durable.endpoint)
    assert ("paused" in report["answer"], error) == (True, None)
    server.answer = lambda call: status(400, "no such model")
    assert "no such model" in check("model", **server.endpoints["model"])[1]


def test_each_mistake_says_what_to_change(check, workspace, durable, mlflow):
    workspace.deploy("agent-bricks-support", durable)
    assert "sign in with OAuth" in check("apps/agent-bricks-support")[1]
    assert "Unknown endpoint" in check("nope")[1]
    assert "url and protocol" in check("agent", **mlflow.endpoint("app", "invocations"))[1]
    assert "$NO_SUCH_KEY" in check("agent", **durable.endpoint, api_key_env="NO_SUCH_KEY")[1]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "server is running" in check("agent", url=url, protocol="responses")[1]
