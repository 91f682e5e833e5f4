"""Many rows through every kind of fault at once."""

import asyncio
import collections
import os
import random
import threading
import time

import psutil
import pytest
from aiohttp import web

from tests.child import CONNECT, Child, kill_python_workers
from tests.stand_ins.counting import echo, status
from tests.stand_ins.workspace import Workspace

pytestmark = pytest.mark.slow

ROWS = 50_000
TIMEOUT = 5
NOT_TAKEN = ("429", "503")
FAULTS = (*NOT_TAKEN, "500", "reset", "half", "stall")


class Faulty:
    """Counts the runs of each question, and fails a seeded 3% of the requests."""

    def __init__(self, workspace):
        self.workspace = workspace
        self.runs = collections.Counter()
        self.faults = collections.Counter()
        self.spoiled = set()

    async def __call__(self, call):
        if refusal := self.workspace.check_token(call.request):
            self.faults["expired"] += 1
            return refusal
        chance = random.Random(f"{call.text} {call.repeat}")
        fault = chance.choices(FAULTS, [1, 1, 1, 1, 1, 0.05])[0] if chance.random() < 0.03 else None
        self.faults[fault] += 1
        if fault in NOT_TAKEN:
            return status(int(fault))
        self.runs[call.text] += 1
        if fault is None:
            return echo(call)
        self.spoiled.add(call.text)
        if fault == "stall":
            await asyncio.sleep(TIMEOUT + 1)
        elif fault == "half":
            response = web.StreamResponse(headers={"Content-Length": "1000"})
            await response.prepare(call.request)
            await response.write(b'{"output": [')
        return status(500) if fault == "500" else call.drop()


def held(spark):
    """This process's threads, and its listening or connected sockets. PySpark keeps its own lines to the JVM."""
    jvm = spark and spark.sparkContext._gateway.proc.pid
    its_ports = {c.laddr.port for c in psutil.Process(jvm).net_connections()} if jvm else set()
    sockets = [c for c in psutil.Process().net_connections() if not (c.raddr and c.raddr.port in its_ports)]
    threads = [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    return {*threads, *((c.laddr, c.raddr) for c in sockets)}


@pytest.mark.timeout(600)
def test_no_wrong_row_no_lost_answer_no_second_run_and_no_leak(engine, server, monkeypatch):
    spark = engine.connection if engine.name == "spark" else None
    engine.register().close()  # PySpark's callback server starts now, and lasts as long as the session
    before = held(spark)
    with Workspace() as workspace:
        workspace.sign_in(monkeypatch, "oauth-m2m")
        workspace.token_seconds = 4
        server.answer = faulty = Faulty(workspace)
        engine.questions(ROWS, partitions=4)
        signed = {"auth": "databricks"}
        endpoints = {"bot": signed, "model": signed}
        ai = engine.register(endpoints, max_concurrency=128, timeout=TIMEOUT)
        killed = []

        def kill_on_the_way():
            server.wait_for(ROWS // 3, 500)
            killed.append(kill_python_workers(os.getpid()))

        if engine.name == "spark":
            threading.Thread(target=kill_on_the_way).start()
        query = "SELECT id, ai_invoke(CASE WHEN id % 2 = 0 THEN 'bot' ELSE 'model' END, q) AS r FROM t"
        with ai.run("soak"):
            rows = engine.rows(f"SELECT id, r.result, r.errorMessage FROM ({query})")

        # Without a budget, each answer has to come from the journal.
        answered = [number for number, answer, _ in rows if answer]
        engine.table("t", {"id": answered, "q": [f"q{number}" for number in answered]})
        with engine.register(endpoints, max_calls=0) as ai, ai.run("soak"):
            kept = engine.rows(f"SELECT id, r.result, r.errorMessage FROM ({query})")

    assert {*FAULTS, "expired"} <= faulty.faults.keys()
    assert engine.name == "duckdb" or killed[0] > 0
    assert sorted(row[0] for row in rows) == list(range(ROWS))
    for number, answer, error in rows:
        question, is_agent = f"q{number}", number % 2 == 0
        if is_agent and question in faulty.spoiled:
            assert answer is None
            assert "may have run" in error
        else:
            assert answer == f"echo: {question}", error
        if is_agent or question not in faulty.spoiled:
            assert faulty.runs[question] == 1
    assert sorted(kept) == sorted(row for row in rows if row[1])
    # The Databricks SDK keeps one connection to the workspace, in a client that lasts as long as the process.
    port = int(workspace.url.rpartition(":")[2])
    before.update(
        [(c.laddr, c.raddr) for c in psutil.Process().net_connections() if c.raddr[1:] == (port,)][:1]
    )
    deadline = time.monotonic() + 10  # the server needs a moment to close its ends
    while leaked := held(spark) - before:
        assert time.monotonic() < deadline, leaked
        time.sleep(0.1)


class Troubled:
    """An agent behind a firewall, with an outage after 2,000 runs. It counts the runs of each question."""

    def __init__(self, outage_seconds):
        self.outage_seconds = outage_seconds
        self.runs = collections.Counter()
        self.down_since = None
        self.turned_away = 0

    def __call__(self, call):
        if call.text == "q700":
            return status(403, "<html>Blocked</html>")
        if self.runs.total() >= 2000:
            self.down_since = self.down_since or time.monotonic()
            if time.monotonic() < self.down_since + self.outage_seconds:
                self.turned_away += 1
                return status(503)
        self.runs[call.text] += 1
        return echo(call)


@pytest.mark.parametrize("engine_name", ["duckdb", "spark"])
def test_an_outage_a_poisoned_row_and_three_crashes(server, tmp_path, engine_name):
    """Set AIQUERY_OUTAGE_SECONDS=180 for a real outage, with the default waits."""
    seconds = float(os.environ.get("AIQUERY_OUTAGE_SECONDS", 3.6))
    server.answer, server.delay = Troubled(seconds), 0.005
    agent = server.answer
    script = f"""{CONNECT[engine_name]}
ai = aiquery.register(con, endpoints=endpoints, max_concurrency=32, retry_delay={0.5 * seconds / 180})
query = "SELECT id, ai_query('bot', 'q' || id, failOnError => false) FROM range(6000) t(id)"
rows = fetch(ai.sql(query, run="night"))
result = [[number, r["result"], r["errorMessage"]] for number, r in rows]
"""
    for has_come in (
        lambda: agent.runs.total() > 1000,
        lambda: agent.turned_away > 36,
        lambda: agent.runs.total() > 4000,
    ):
        with Child(tmp_path) as child:
            child.start(script, endpoints=server.endpoints)
            while not has_come():
                assert child.process.poll() is None
                time.sleep(0.002)
    assert agent.runs.total() < 5999
    with Child(tmp_path) as child:
        rows = child.run(script, endpoints=server.endpoints)

    assert max(agent.runs.values()) == 1
    assert [row[0] for row in rows] == list(range(6000))
    failed = {number: error for number, answer, error in rows if answer != f"echo: q{number}"}
    assert "HTTP 403" in failed.pop(700)
    assert all("outcome is unknown" in error for error in failed.values())
    assert 0 < len(failed) <= 3 * 32
    assert agent.turned_away < 200
