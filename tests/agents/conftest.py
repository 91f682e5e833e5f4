import contextlib

import openai
import pytest

from aiquery.server.lifecycle import serving
from aiquery.settings import load_settings
from tests.agents.managed import ManagedWorkspace
from tests.agents.scripted import scripted
from tests.agents.shop import Shop


@pytest.fixture(autouse=True)
def _scripted_model(server, monkeypatch):
    server.answer = scripted
    monkeypatch.delenv("AIQUERY_API_KEY", raising=False)


@pytest.fixture
def db(duckdb_engine):
    return duckdb_engine


@pytest.fixture
def ran():
    return []


@pytest.fixture
def pay(ran):
    def pay(to: str) -> str:
        ran.append(to)
        return f"paid {to}"

    return pay


@pytest.fixture
def shop():
    with Shop().over_http() as running:
        yield running


@pytest.fixture
def workspace(monkeypatch):
    with ManagedWorkspace() as running:
        running.sign_in(monkeypatch, "oauth-m2m")
        yield running


@pytest.fixture
def serve(server):
    """Starts the server with these settings, in place of the last one, and gives an OpenAI client for it."""
    with contextlib.ExitStack() as stack:

        def start(api_key="unused", **settings):
            stack.close()
            defaults = {"endpoints": {"model": server.endpoints["model"]}, "retry_delay": 0.02}
            url = stack.enter_context(serving(load_settings(None, defaults | settings), "127.0.0.1", 0))
            return stack.enter_context(openai.OpenAI(base_url=url, api_key=api_key, max_retries=0))

        yield start
