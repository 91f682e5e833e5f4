"""Forks, deleted folders, forgotten registrations, and what an earlier release stored."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest
from filelock import FileLock

import aiquery
from tests import old_run
from tests.child import CONNECT, Child

pytestmark = pytest.mark.slow

QUERY = "SELECT ai_query('bot', q) FROM t"
TRACED = {"trace_destination": "main.agents.support"}
OFFLINE = {"autoinstall_known_extensions": False}
TOOLKIT = """
import gc, glob, multiprocessing, os, signal, sys, threading, time, weakref
import duckdb, psutil, pyarrow

fork = multiprocessing.get_context("fork")

def connect():
    return duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})

def ask(con, name, rows):
    return len(fetch(con.sql(f"SELECT ai_query('bot', '{name}' || id) FROM range({rows}) t(id)")))

def held():
    threads = sorted(thread.name for thread in threading.enumerate())
    return [psutil.Process().num_fds(), threads, glob.glob("*/owner-*") + glob.glob("*/*/*/.*/*.lock")]

def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
"""


@pytest.fixture
def settings(server):
    return {"endpoints": server.endpoints, "state_dir": "state", "warehouse": "warehouse", **TRACED}


@pytest.fixture
def child(tmp_path, settings):
    with Child(tmp_path) as process:
        process.run(TOOLKIT, settings=settings)
        yield process
    assert "Traceback" not in (tmp_path / "child.log").read_text()


def stored_answers(folder, run):
    with contextlib.closing(sqlite3.connect(folder / "state" / "journal.sqlite")) as db:
        query = (
            "SELECT count(*) FROM entries JOIN runs ON run = id WHERE runs.name = ? AND status = 'completed'"
        )
        return db.execute(query, [run]).fetchone()[0]


def numbered(call):
    return f"{call.text} {call.repeat}"


def test_a_forked_worker_keeps_its_answers_after_its_parent_closes(child, server, tmp_path):
    code = """
        ai = aiquery.register(con := connect(), **settings)
        ask(con, "parent", 5)
        begun, closed = fork.Event(), fork.Event()

        def work():
            with aiquery.register(own := connect(), **settings).run("worker"):
                ask(own, "first", 50)
                begun.set()
                closed.wait()
                ask(own, "second", 200)

        (worker := fork.Process(target=work)).start()
        begun.wait()
        ai.close()
        closed.set()
        worker.join()
        result = worker.exitcode, held()[2]
    """
    assert child.run(code) == [0, []]
    assert stored_answers(tmp_path, "worker") == 250
    assert server.count == 255


def test_forks_in_the_middle_of_a_statement_take_nothing_from_it(settings, server, tmp_path):
    """Each child leaves by Python's whole exit, with atexit and destructors."""
    server.delay = 0.02
    code = """
        usual = gc.get_threshold(), signal.getsignal(signal.SIGINT)
        ai = aiquery.register(con := connect(), max_concurrency=8, **settings)
        with ai.run("parent"):
            ask(con, "before", 8)
            locks, codes = held()[2], []
            (statement := threading.Thread(target=ask, args=(con, "during", 600))).start()
            soon(lambda: gc.get_threshold() != usual[0])
            for number in range(3):
                if not (pid := os.fork()):
                    is_as_usual = usual == (gc.get_threshold(), signal.getsignal(signal.SIGINT))
                    own = aiquery.register(connect(), **settings)
                    ask(own.connection, f"child {number}", 5)
                    try:
                        own.run("parent").__enter__()
                    except aiquery.SetupError as error:
                        sys.exit(7 if is_as_usual and "in use" in str(error) else 1)
                    sys.exit(2)
                codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            statement.join()
            ask(con, "after", 8)
        result = codes, held()[2] == locks, fetch(con.sql("SELECT count(*) FROM ai_calls"))
    """
    script = f"{TOOLKIT}\nimport aiquery, json\nfrom tests.child import fetch\n{textwrap.dedent(code)}"
    script = f"settings = {settings!r}\n{script}\nprint(json.dumps(result))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stderr == ""
    # DuckDB may draw its progress bar first.
    assert json.loads(done.stdout.splitlines()[-1]) == [[7, 7, 7], True, [[631]]]
    assert stored_answers(tmp_path, "parent") == 616
    assert server.count == 631


@pytest.mark.parametrize("engine_name", ["duckdb", "spark"])
def test_a_forked_worker_is_told_at_once_not_to_use_its_parents_registration(child, server, engine_name):
    child.run(CONNECT[engine_name])
    code = """
        ai = aiquery.register(con, **settings)
        ask(con, "before", 2)
        uses = [
            lambda: fetch(ai.sql("SELECT ai_query('bot', 'hi')")),
            lambda: ai.map(pyarrow.table({"q": ["hi"]}), "bot", request="q").read_all(),
            lambda: ai.run("named").__enter__(),
            lambda: ask(con, "plain", 2),
            ai.cancel,
            ai.close,
        ]

        def attempt(use):
            try:
                use()
            except Exception as error:
                return repr(aiquery.own_error(error) or error)

        replies = fork.Queue()
        (worker := fork.Process(target=lambda: replies.put(list(map(attempt, uses))))).start()
        errors = replies.get(timeout=60)
        worker.join()
        result = errors, ask(con, "after", 2)
    """
    errors, after = child.run(code)
    assert all(error.startswith("SetupError") and "forked" in error for error in errors[:4]), errors
    assert (errors[4:], after, server.count) == ([None, None], 2, 4)


DELETIONS = {
    "folder": shutil.rmtree,
    "journal": lambda state: (state / "journal.sqlite").unlink(),
    "journal and log": lambda state: [file.unlink() for file in state.glob("journal.*")],
}


@pytest.mark.parametrize("deleted", DELETIONS)
def test_runs_are_kept_after_the_state_is_deleted(engine, server, tmp_path, deleted):
    server.answer = numbered
    engine.questions(5)
    with engine.register() as ai:
        result = ai.sql(QUERY)
        answers = engine.column(result)
        for name in ("later", "last"):
            DELETIONS[deleted](tmp_path / "state")
            with ai.run(name):
                engine.rows(QUERY)
            assert stored_answers(tmp_path, name) == 5
        assert engine.column(result) == answers
    with engine.register().run("later"):
        assert sorted(engine.column(QUERY)) == [f"q{i} 1" for i in range(5)]
    assert server.count == 15
    assert (tmp_path / "state" / ".gitignore").exists()


@pytest.mark.parametrize("deleted", DELETIONS)
def test_an_open_run_is_not_mixed_up_with_those_of_a_new_journal(
    duckdb_engine, server, tmp_path, child, deleted
):
    server.answer, engine = numbered, duckdb_engine
    engine.questions(5)
    with engine.register().run("open"):
        result = engine.ai.sql(QUERY)
        answers = engine.column(result)
        DELETIONS[deleted](tmp_path / "state")
        child.run(
            "ai = aiquery.register(con := connect(), **settings)\nwith ai.run('other'): ask(con, 'q', 5)"
        )
        assert engine.column(result) == answers
        engine.value("SELECT ai_query('bot', 'more')")
        assert "in use" in child.run(
            "try: ai.run('open').__enter__()\nexcept aiquery.SetupError as error: result = str(error)"
        )
    assert (stored_answers(tmp_path, "open"), stored_answers(tmp_path, "other"), server.count) == (6, 5, 11)


def test_a_statement_goes_on_when_all_is_deleted_under_it(engine, server, tmp_path):
    def answer(call):
        if call.number == 100:
            for name in ("state", "warehouse"):
                shutil.rmtree((tmp_path / name).rename(tmp_path / "bin"))
        return call.text

    server.answer = answer
    engine.questions(200)
    with engine.register(max_concurrency=4, **TRACED).run("long"):
        assert sorted(engine.column(QUERY)) == sorted(f"q{i}" for i in range(200))
    assert (stored_answers(tmp_path, "long"), server.count) == (200, 200)
    assert engine.value("SELECT count(*) FROM ai_calls") >= 100


@pytest.mark.parametrize("folder", ["warehouse", "warehouse/main/agents/support_otel_spans"])
def test_later_spans_are_kept_after_the_warehouse_is_deleted(engine, tmp_path, folder):
    engine.register(**TRACED)
    engine.value("SELECT ai_query('bot', 'before')")
    shutil.rmtree(tmp_path / folder)
    engine.value("SELECT ai_query('bot', 'after')")
    assert engine.value("SELECT count(*) FROM ai_calls") == 1
    assert (tmp_path / "warehouse" / ".gitignore").exists()


def test_a_state_folder_that_cannot_be_made_again_stops_the_statement(duckdb_engine, server, tmp_path):
    result = duckdb_engine.register().sql("SELECT ai_query('bot', 'kept')")
    result.fetchall()
    shutil.rmtree(tmp_path / "state")
    (tmp_path / "state").touch()
    assert isinstance(duckdb_engine.error("SELECT ai_query('bot', 'new')"), aiquery.JournalError)
    (tmp_path / "state").unlink()
    assert (result.fetchall(), server.count) == ([("echo: kept",)], 1)


def test_closing_does_not_bring_deleted_folders_back(duckdb_engine, tmp_path):
    with duckdb_engine.register(**TRACED) as ai, ai.run("gone"):
        duckdb_engine.value("SELECT ai_query('bot', 'hi')")
        for name in ("state", "warehouse"):
            shutil.rmtree(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_left_of_a_registration_whose_connection_was_closed(child, server):
    code = """
        def use():
            con = connect()
            ai = aiquery.register(con, **settings)
            aiquery.register(cursor := con.cursor())
            result = ai.sql("SELECT ai_query('bot', 'hi')")
            result.fetchall()
            ask(cursor, "cursor", 1)
            con.close()
            return weakref.ref(ai.runtime)

        def is_freed(runtime):
            gc.collect()
            return runtime() is None

        runtime = use()
        assert soon(lambda: is_freed(runtime))  # libraries open some things once
        before = held()
        runtimes = [use() for _ in range(5)]
        assert soon(lambda: all(map(is_freed, runtimes)) and held() == before), (before, held())
        result = before[1:], signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    assert child.run(code) == [[["MainThread"], []], True]
    assert server.count == 12


def test_a_registration_may_be_freed_on_its_own_event_loop(child):
    code = """
        kept = [aiquery.register(con := connect(), **settings)]
        ask(con, "q", 1)
        con.close()
        kept[0].runtime.loop.post(kept.clear)
        result = soon(lambda: held()[1:] == [["MainThread"], []])
    """
    assert child.run(code)


def test_a_registration_lasts_while_its_connection_or_its_object_is_in_use(child):
    code = """
        def reader():
            aiquery.register(con := connect(), **settings)
            return con.sql("SELECT ai_query('bot', 'q' || id) FROM range(3) t(id)").to_arrow_reader(1)

        rows = reader()
        aiquery.register(con := connect(), **settings)
        aiquery.register(cursor := con.cursor())
        aiquery.register(closed := con.cursor())
        closed.close()
        ai = aiquery.register(connect(), **settings)
        ai.connection.close()
        gc.collect()
        aiquery.register(connect(), **settings).close()
        mapped = ai.map(pyarrow.table({"q": ["hi"]}), "bot", request="q")
        result = len(rows.read_all()), ask(con, "a", 2), ask(cursor, "b", 2), len(mapped.read_all())
    """
    assert child.run(code) == [3, 2, 2, 1]


def test_a_closed_connection_still_stores_the_answers_in_flight(server, settings):
    server.delay = 0.5
    query = "SELECT ai_query('bot', 'q' || id) FROM range(4) t(id)"
    ai = aiquery.register(con := duckdb.connect(config=OFFLINE), **settings)
    threading.Thread(target=lambda cancel: (server.wait_for(4), cancel()), args=[ai.runtime.cancel]).start()
    with ai.run("resumed"), pytest.raises(duckdb.Error, match="cancelled"):
        con.execute(query).fetchall()
    con.close()
    del ai
    with aiquery.register(con := duckdb.connect(config=OFFLINE), **settings) as ai, ai.run("resumed"):
        assert len(con.sql(query).fetchall()) == 4
    assert server.count == 4


def test_nothing_is_left_of_a_registration_on_a_stopped_spark_session(child):
    child.run(CONNECT["spark"])
    code = """
        def ours():
            return [name for name in held()[1] if name.startswith("aiquery")] + held()[2]

        def listeners():
            return sum(each.status == "LISTEN" for each in psutil.Process().net_connections())

        aiquery.register(con, **settings)
        gc.collect()
        time.sleep(1.5)
        answers, before = ask(con, "q", 2), listeners()
        con.stop()
        result = answers, soon(lambda: not ours()), before - listeners()
    """
    answers, is_released, closed_ports = child.run(code)
    assert (answers, is_released) == (2, True)
    assert closed_ports == 2  # the relay's, and that of Spark's accumulators


@pytest.mark.parametrize("action", ["commit", "close"])
def test_nothing_writes_or_checkpoints_while_another_process_does(duckdb_engine, server, tmp_path, action):
    ai = duckdb_engine.register()
    with ThreadPoolExecutor(1) as pool:
        with ai.run("first"):
            duckdb_engine.value("SELECT ai_query('bot', 'hi')")
        ai.runtime.loop.call(lambda: None)
        log = tmp_path / "state" / "journal.sqlite-wal"
        with FileLock(tmp_path / "state" / "setup.lock"):
            before = log.read_bytes()
            work = (
                ai.close if action == "close" else lambda: duckdb_engine.value("SELECT ai_query('bot', 'q')")
            )
            done = pool.submit(work)
            time.sleep(0.5)
            assert not done.done() and log.read_bytes() == before
        done.result()


@pytest.mark.parametrize("planned", [False, True], ids=["plain", "ai.sql"])
def test_a_run_of_release_0_2_0_resumes(engine, server, tmp_path, monkeypatch, planned):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "release-0.2.0", tmp_path / "state")
    for name, value in old_run.proxy_variables(server).items():
        monkeypatch.setenv(name, value)
    ai = engine.register(endpoints=old_run.ENDPOINTS, tools=[old_run.look_up])

    def resume(**options):
        with ai.run("old", **options):
            sql = ai.sql if planned else str
            return {name: engine.column(sql(query)) for name, query in old_run.QUERIES.items()}

    found = resume()
    assert sorted(found["equal"]) == ["other 0", "same 0", "same 1", "same 2"]
    assert sorted(found["keyed"]) == ["keyed 0", "keyed 1"]
    assert found["model"] == ["a 0", "a 0", "b 0"]
    assert sorted(found["session"]) == ["refund 0", "yes 0", "yes 1"]
    assert (found["loop"], found["paused"]) == (["order 7 is late"], ["interrupted"])
    assert (found["failed"], found["unknown"]) == (["echo: refused"], [None])
    assert (server.texts, old_run.looked_up) == (["refused"], [])

    assert resume(retry_unknown=True)["unknown"] == ["echo: gateway"]
    assert server.texts == ["refused", "gateway"]
