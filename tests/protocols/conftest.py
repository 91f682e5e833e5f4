import pytest

from tests.servers.durable import DurableServer
from tests.servers.long_running import LongRunningServer
from tests.servers.mlflow_process import MlflowServers
from tests.servers.workspace import Workspace


@pytest.fixture(scope="session")
def _mlflow_servers(tmp_path_factory):
    with MlflowServers(tmp_path_factory.mktemp("mlflow")) as servers:
        yield servers


@pytest.fixture
def mlflow(_mlflow_servers):
    _mlflow_servers.take_bodies()
    return _mlflow_servers


@pytest.fixture
def durable():
    with DurableServer() as server:
        yield server


@pytest.fixture
def long_running():
    with LongRunningServer() as server:
        yield server


@pytest.fixture
def workspace(monkeypatch):
    """Signed in with a personal token."""
    with Workspace() as server:
        server.sign_in(monkeypatch)
        yield server


@pytest.fixture
def duck(duckdb_engine):
    """Wire formats do not depend on the engine, so most are tested on the quick one."""
    return duckdb_engine
