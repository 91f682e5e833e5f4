import contextlib
import gc
import os
import sys

import duckdb
import pytest
from hypothesis import settings

from aiquery.endpoints.providers import PROVIDERS
from tests import engines
from tests.child import start_spark
from tests.stand_ins.counting import CountingServer
from tests.stand_ins.durable import DurableServer
from tests.stand_ins.long_running import LongRunningServer
from tests.stand_ins.managed import ManagedWorkspace
from tests.stand_ins.mlflow_process import MlflowServers
from tests.stand_ins.scripted import scripted
from tests.stand_ins.workspace import Workspace

# Our dependencies like to call out. Child processes inherit these too.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_ETAG_TIMEOUT="280",  # the hub's client overflows on an inherited timeout of many days
    SPARK_LOCAL_IP="127.0.0.1",
    PYSPARK_PYTHON=sys.executable,
    DATABRICKS_HOST="http://127.0.0.1:9",
    DATABRICKS_AUTH_TYPE="pat",
    DATABRICKS_CONFIG_FILE=os.devnull,
)
# No test can reach a provider, or use the developer's key.
for provider in PROVIDERS.values():
    os.environ[provider.address_variable] = "http://127.0.0.1:9"
    os.environ.update(dict.fromkeys(provider.key_variables, "a-key-for-tests"))
# For a user, a bug in a rule only leaves the query unplanned.
os.environ["AIQUERY_RAISE_PLANNER_BUGS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

HEAVY_FIXTURES = {"spark", "mlflow", "mlflow_tracking", "browser", "small_model"}


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only the fast tests on DuckDB; see docs/testing.md"
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        # A test that starts a JVM of its own then fails, and does not just make the run longer.
        os.environ["JAVA_HOME"] = "/no-java-with---quick/so-mark-this-test-slow"


def is_heavy(test):
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return (
        test.get_closest_marker("slow")
        or HEAVY_FIXTURES.intersection(test.fixturenames)
        or any(isinstance(value, str) and value == "spark" for value in parameters)
    )


def pytest_collection_modifyitems(config, items):
    """With --quick, a test that opens DuckDB runs only its first light case: most of its time is `register`."""
    if config.getoption("--quick"):
        quick = {}
        for test in items:
            if not is_heavy(test):
                quick.setdefault(
                    test.function if "con" in test.fixturenames or "engine" in test.fixturenames else test,
                    test,
                )
        kept = set(quick.values())
        config.hook.pytest_deselected(items=[test for test in items if test not in kept])
        items[:] = quick.values()


def pytest_collection_finish():
    """What the test modules have imported stays for good, so no full collection needs to walk it."""
    gc.freeze()


@pytest.fixture
def con():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        yield connection


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    warehouse = str(tmp_path_factory.mktemp("spark-warehouse"))
    session = start_spark("local[4,2]", conf={"spark.sql.warehouse.dir": warehouse})
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """So that no test reads an aiquery.toml or leaves a .aiquery folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    with CountingServer() as running:
        yield running


@pytest.fixture
def duckdb_engine(con, server, tmp_path):
    with contextlib.closing(engines.DuckDB(con, server, tmp_path)) as engine:
        yield engine


@pytest.fixture
def spark_engine(spark, server, tmp_path):
    with contextlib.closing(engines.Spark(spark, server, tmp_path)) as engine:
        yield engine


@pytest.fixture(params=["duckdb", "spark"])
def engine(request):
    """Runs the test on both engines. Call `engine.register(...)` first."""
    return request.getfixturevalue(f"{request.param}_engine")


@pytest.fixture
def duck(duckdb_engine):
    """A short name, for the many tests in which the engine plays no part."""
    return duckdb_engine


@pytest.fixture
def durable():
    with DurableServer() as running:
        yield running


@pytest.fixture
def long_running():
    with LongRunningServer() as running:
        yield running


@pytest.fixture
def workspace(monkeypatch):
    """A Databricks workspace, signed in with a personal token."""
    with Workspace() as running:
        running.sign_in(monkeypatch)
        yield running


@pytest.fixture
def managed(monkeypatch):
    """A workspace that also has managed MCP servers and knowledge assistants, signed in with OAuth."""
    with ManagedWorkspace() as running:
        running.sign_in(monkeypatch, "oauth-m2m")
        yield running


@pytest.fixture(scope="session")
def _mlflow_servers(tmp_path_factory):
    with MlflowServers(tmp_path_factory.mktemp("mlflow")) as servers:
        yield servers


@pytest.fixture
def mlflow(_mlflow_servers):
    _mlflow_servers.take_bodies()
    return _mlflow_servers


@pytest.fixture
def scripted_model(server, monkeypatch):
    """The counting server makes the tool calls that each question lists."""
    server.answer = scripted
    monkeypatch.delenv("AIQUERY_API_KEY", raising=False)


@pytest.fixture
def shop():
    from tests.stand_ins.shop import Shop  # slow to import, as is `openai` below

    with Shop().over_http() as running:
        yield running


@pytest.fixture
def serve(server):
    """Starts `aiquery serve` with these settings, in place of the last one, and gives an OpenAI client for it."""
    import openai

    from aiquery.server.lifecycle import serving
    from aiquery.settings import load_settings

    with contextlib.ExitStack() as stack:

        def start(api_key="unused", **settings):
            stack.close()
            defaults = {"endpoints": {"model": server.endpoints["model"]}, "retry_delay": 0.02}
            url = stack.enter_context(serving(load_settings(None, defaults | settings), "127.0.0.1", 0))
            return stack.enter_context(openai.OpenAI(base_url=url, api_key=api_key, max_retries=0))

        yield start
