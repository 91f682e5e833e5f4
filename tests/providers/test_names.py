"""A provider's model by its name, with nothing but the usual variables."""

import asyncio
import base64
import subprocess
import sys
from pathlib import Path

import pytest

import aiquery
from aiquery import SetupError
from aiquery.client.client import Client
from aiquery.endpoints.providers import PROVIDERS
from tests.engines import everything_in
from tests.stand_ins.counting import status, vector_of
from tests.stand_ins.providers import HOSTS, key_of

PDF, PNG = b"%PDF-1.7 tiny", b"\x89PNG\r\n\x1a\n tiny"


def name_of(prefix):
    return f"{prefix}/{HOSTS[prefix].model}"


def resolved(name, **endpoints):
    """It makes no request."""
    return asyncio.run(Client(aiquery.Settings(endpoints=endpoints)).catalog.resolve(name))


def look_up(order: int, note: str | None = None) -> str:
    """The state of an order."""
    return f"order {order} shipped"


@pytest.mark.slow
def test_every_provider_gives_text_and_types_with_its_own_key(engine, providers):
    engine.register()
    for prefix in HOSTS:
        typed = "returnType => 'STRUCT<n: INT, tags: ARRAY<STRING>>'"
        query = f"SELECT ai_query('{name_of(prefix)}', 'Hi'), ai_query('{name_of(prefix)}', 'Hi', {typed})"
        assert engine.rows(query) == [("echo: Hi", {"n": 1, "tags": []})]
    for call in providers.received:
        assert call.headers["Authorization"] == f"Bearer {key_of(call.path.split('/')[1])}"
    assert providers.refusals == [
        "This response_format type is unavailable now"
    ]  # from Groq, where it varies


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "stream"])
def test_a_tool_loop_sends_the_reasoning_back(duck, providers, mode):
    duck.register({name_of(prefix): {"mode": mode} for prefix in HOSTS}, tools=[look_up])
    for prefix in HOSTS:
        answer = duck.value(
            f"SELECT ai_query('supervisor/{name_of(prefix)}', 'Where is it?', tools => ['look_up'])"
        )
        assert answer == "echo: order 7 shipped"
    assert (providers.count, providers.refusals) == (2 * len(HOSTS), [])


@pytest.mark.parametrize(
    ("name", "requests"),
    [("openai/text-embedding-3-small", 2), ("gemini/gemini-embedding-001", 3), ("vllm/mine", 2)],
)
def test_embeddings(duck, providers, name, requests):
    duck.register({"vllm/mine": {"protocol": "embeddings"}}, max_concurrency=1)
    duck.questions(250)
    assert duck.column(f"SELECT ai_query('{name}', q) FROM t") == [vector_of(f"q{i}") for i in range(250)]
    assert (providers.count, providers.refusals) == (requests, [])


@pytest.mark.parametrize("prefix", [prefix for prefix in HOSTS if prefix != "vllm"])
def test_a_missing_key_names_its_variable(duck, providers, monkeypatch, prefix):
    monkeypatch.delenv(HOSTS[prefix].key_variable)
    duck.register()
    error = duck.error(f"SELECT ai_query('{name_of(prefix)}', 'Hi', failOnError => false)")
    assert isinstance(error, SetupError) and HOSTS[prefix].key_variable in str(error)
    assert providers.count == 0


def test_the_default_addresses(monkeypatch):
    for provider in PROVIDERS.values():
        monkeypatch.delenv(provider.address_variable)
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert {prefix: resolved(f"{prefix}/m").url for prefix in PROVIDERS if prefix != "azure"} == {
        "openai": "https://api.openai.com/v1/chat/completions",
        "anthropic": "https://api.anthropic.com/v1/messages",
        "gemini": "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
        "bedrock": "https://bedrock-mantle.eu-west-1.api.aws/openai/v1/chat/completions",
        "openrouter": "https://openrouter.ai/api/v1/chat/completions",
        "groq": "https://api.groq.com/openai/v1/chat/completions",
        "mistral": "https://api.mistral.ai/v1/chat/completions",
        "deepseek": "https://api.deepseek.com/chat/completions",
        "ollama": "http://127.0.0.1:11434/api/chat",
        "vllm": "http://127.0.0.1:8000/v1/chat/completions",
    }
    monkeypatch.setenv("AWS_REGION", "elsewhere.example/")
    for name, variable in ("azure/m", "AZURE_OPENAI_ENDPOINT"), ("bedrock/m", "AWS_REGION"):
        with pytest.raises(SetupError, match=variable):
            resolved(name)


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":99", "http://127.0.0.1:99"),
        ("box", "http://box:11434"),
        ("box:99/", "http://box:99"),
        ("https://box/ollama/", "https://box/ollama"),
    ],
)
def test_ollamas_host_in_each_form(monkeypatch, given, address):
    monkeypatch.setenv("OLLAMA_HOST", given)
    assert resolved("ollama/m").url == f"{address}/api/chat"


def test_sql_cannot_choose_an_address_and_a_declared_one_gets_no_providers_key(duck, providers, server):
    duck.register({"openai/mine": server.endpoints["model"]})
    assert duck.value("SELECT ai_query('vllm/../../x?y#@127.0.0.1:9', 'Hi')") == "echo: Hi"
    assert [call.request.path_qs for call in providers.received] == ["/vllm/v1/chat/completions"]
    assert "not its URL" in str(duck.error(f"SELECT ai_query('openai/{server.url}', 'Hi')"))
    assert "name is missing" in str(duck.error("SELECT ai_query('openai/', 'Hi')"))
    assert duck.value("SELECT ai_query('openai/mine', 'Hi')") == "echo: Hi"
    assert "Authorization" not in server.received[0].headers


def test_a_key_is_neither_shown_nor_stored(duck, providers, server, monkeypatch):
    monkeypatch.setenv("GATE", "gate-secret-0123456789")
    duck.register({"model": {"api_key_env": "GATE", "api_key_header": "X-Gate"}}, trace_destination="a.b.c")
    providers.answer = lambda call: " ".join(call.headers.values())
    server.answer = lambda call: call.headers["X-Gate"] + str("Authorization" in call.headers)
    assert duck.value("SELECT ai_query('model', 'Hi')") == "***False"
    assert server.received[0].headers["X-Gate"] == "gate-secret-0123456789"
    assert "Bearer ***" in duck.value("SELECT ai_query('openai/gpt-4o-mini', 'Hi')")
    duck.close()
    assert "0123456789" not in everything_in(duck.folder)


def test_an_address_shows_a_model_or_else_the_error_names_kind(duck, server):
    assert (
        resolved("r", r={"url": "https://api.openai.com/v1", "protocol": "responses", "model": "o3"}).kind
        == "model"
    )
    deployment = {"url": f"{server.url}/openai/deployments/mine?api-version=1", "protocol": "chat"}
    duck.register({"azure": deployment, "bot": {"model": "m"}})
    server.answer = lambda call: "Yes" if call.repeat else status(500)
    assert duck.column("SELECT ai_query('azure', 'Hi' || i * 0) FROM range(3) t(i)") == ["Yes"] * 3
    assert server.count == 2
    assert 'kind = "model"' in str(duck.error("SELECT ai_query('bot', 'Other')"))


@pytest.mark.parametrize(
    "settings", [{"base_url": "x"}, {"api_key": "secret"}, {"endpoints": {"m": {"api_key": "secret"}}}]
)
def test_an_sdks_arguments_get_the_right_form(con, settings):
    with pytest.raises(SetupError, match=r"openai/<model>.*api_key_env") as caught:
        aiquery.register(con, **settings)
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_an_endpoints_parameters_are_defaults_and_part_of_the_key(duck, server):
    query = (
        "SELECT ai_query('model', i * 0, modelParameters => {'max_completion_tokens': 9}) FROM range(2) t(i)"
    )
    for defaults, calls in (
        ({"seed": 1, "max_tokens": 5}, 1),
        ({"seed": 2}, 2),
        ({"temperature": 1}, 4),
        ({"seed": 2}, 4),
    ):
        with duck.register({"model": {"model_parameters": defaults}}).run("r"):
            duck.rows(query)
        assert server.count == calls
    assert server.received[0].body.keys() == {"model", "messages", "seed", "max_completion_tokens"}


@pytest.mark.parametrize(
    ("prefix", "kinds"),
    [
        ("openai", ["text", "file", "image_url"]),
        ("gemini", ["text", "image_url", "image_url"]),
        ("mistral", ["text", "document_url", "image_url"]),
        ("anthropic", ["document", "image", "text"]),
    ],
)
def test_pdfs_and_images(duck, providers, prefix, kinds):
    duck.register()
    duck.table("t", {"files": [[PDF, PNG]]})
    assert (
        duck.value(f"SELECT ai_query('{name_of(prefix)}', 'What?', files => files) FROM t") == "echo: What?"
    )
    parts = providers.received[0].body["messages"][0]["content"]
    assert [part["type"] for part in parts] == kinds
    assert base64.b64encode(PDF).decode() in str(parts) and "application/pdf" in str(parts)


@pytest.mark.slow
def test_message_parts_from_a_table_have_no_null_keys(engine, providers):
    engine.register()
    parts = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}},
    ]
    engine.table(
        "t", {"messages": [[{"role": "system", "content": parts[:1]}, {"role": "user", "content": parts}]]}
    )
    for prefix in ("openai", "anthropic"):
        assert engine.value(f"SELECT ai_query('{name_of(prefix)}', messages) FROM t") == "echo: What?"
    assert providers.received[0].body["messages"][1]["content"] == parts


@pytest.mark.slow
def test_the_commands_need_no_settings(providers):
    def run(*arguments):
        ended = subprocess.run([sys.executable, "-m", "aiquery", *arguments], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended

    Path("x.csv").write_text("question,answer\na,echo: a\nb,no\na,echo: a\n")
    ended = run("sql", "SELECT ai_query('openai/gpt-4o-mini', question) AS r FROM 'x.csv'", "--format", "csv")
    assert ended.stdout.split("\n") == ["r", "echo: a", "echo: b", "echo: a", ""]
    assert ended.stderr.startswith("3 rows: 2 calls, 1 shared, 0 reused, 0 failed, 26 tokens, $0.00000840.")
    assert "$3.00 for a million input tokens" in run("check", name_of("anthropic")).stdout
    assert "66.7%" in run("eval", "x.csv", "-e", name_of("mistral")).stdout


def test_a_default_endpoint_and_a_served_model(duck, providers, serve):
    duck.register(default_endpoint=name_of("anthropic"))
    assert duck.value("SELECT ai_classify('Hi', ['a', 'b'])") == "a"
    client = serve(server={"models": [name_of("anthropic")]})
    assert client.responses.create(model=name_of("anthropic"), input="Hi").output_text == "echo: Hi"
