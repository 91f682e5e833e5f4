"""Nothing that is paid for is lost: named runs, crashes, interrupts and a journal in trouble."""

import collections
import re
import sqlite3
import threading
import time

import pyarrow.parquet as pq
import pytest

import aiquery
from tests.child import CONNECT, Child, ChildFailed
from tests.stand_ins.counting import echo, status

QUERY = "SELECT q, ai_query('bot', q) FROM t"
REGISTER = "ai = aiquery.register(con, endpoints=endpoints, state_dir='state', max_concurrency=32)"
BIG_QUERY = "SELECT id, ai_query('bot', 'q' || id) FROM range(5000) t(id)"


def registered_child(folder, server, engine="duckdb"):
    child = Child(folder)
    child.run(f"{CONNECT[engine]}\n{REGISTER}", endpoints=server.endpoints)
    return child


@pytest.mark.slow
@pytest.mark.parametrize("endpoint", ["model", "bot"])
def test_a_named_run_pays_once_across_statements_and_registrations(engine, server, endpoint):
    engine.questions(50)
    query = f"SELECT q, ai_query('{endpoint}', q) AS r FROM t"
    with engine.register().run('it\'s a "run"; -- \U0001f600') as run:
        first = engine.rows(query)
        assert run.reused == 0
        engine.connection.sql(query).show()
        assert engine.rows(engine.ai.sql(query)) == first
        frame, file = engine.connection.sql(query), str(engine.folder / "written")
        frame.write.parquet(file) if engine.name == "spark" else frame.write_parquet(file)
        assert sorted(tuple(row.values()) for row in pq.read_table(file).to_pylist()) == sorted(first)
    with engine.register().run(run.name) as run:
        assert engine.rows(query) == first
    assert (server.count, run.reused) == (50, 50)
    with engine.ai.run("another"):
        engine.rows(query)
    engine.rows(query)
    assert server.count == 150


def test_a_run_resumes_under_another_partitioning(engine, server):
    server.answer = lambda call: f"{call.text} #{call.repeat}"
    with engine.register().run("samples"):
        engine.questions(60, distinct=7, partitions=2)
        first = engine.rows(QUERY)
        engine.questions(60, distinct=7, partitions=5)
        assert sorted(engine.rows(QUERY)) == sorted(first)
    shuffled = "/*+ REPARTITION(3) */ * FROM t" if engine.name == "spark" else "* FROM t ORDER BY hash(id)"
    with engine.ai.run("samples"):
        assert sorted(engine.rows(f"SELECT q, ai_query('bot', q) FROM (SELECT {shuffled})")) == sorted(first)
    assert server.count == len(set(first)) == 60


@pytest.mark.slow
def test_another_option_or_address_is_another_call(duckdb_engine, server):
    calls = [
        "'hi'",
        "'hi', instructions => 'x'",
        "'hi', modelParameters => {max_tokens: 5}",
        "'hi', rowKey => 1",
    ]
    for endpoints in [{}, {"model": {"model": "large"}}, {"model": {"url": server.url + "/v2"}}, {}]:
        with duckdb_engine.register(endpoints=endpoints).run("one"):
            for arguments in calls:
                duckdb_engine.value(f"SELECT ai_query('model', {arguments})")
    assert server.count == 12


@pytest.mark.slow
def test_a_failed_statement_resumes_by_the_name_in_its_error(engine, server):
    server.answer = lambda call: status(400) if call.text == "q900" and not call.repeat else echo(call)
    engine.register()
    engine.questions(1000)
    name = re.search(r"ai\.run\('(.+?)'\)", str(engine.error(QUERY)))[1]
    with engine.ai.run(name):
        results = engine.column("SELECT ai_query('bot', q, failOnError => false).result FROM t")
    assert sorted(results) == sorted(f"echo: q{i}" for i in range(1000))
    assert server.count == 1001


@pytest.mark.slow
@pytest.mark.parametrize("engine_name", ["duckdb", "spark"])
def test_a_crash_leaves_only_the_calls_in_flight_unknown(tmp_path, server, engine_name):
    server.delay = 0.005
    in_a_run = "with ai.run('big', retry_unknown=again): result = fetch(con.sql(query))"
    with registered_child(tmp_path, server, engine_name) as child:
        child.start(in_a_run, query=BIG_QUERY, again=False)
        server.wait_for(2500)
    assert server.count < 5000
    with registered_child(tmp_path, server) as child:
        with pytest.raises(ChildFailed, match=r"outcome is unknown.*ai\.run\('big'\).*retry_unknown=True"):
            child.run(in_a_run, query=BIG_QUERY, again=False)
        rows = child.run(
            in_a_run, query=BIG_QUERY.replace("id) FROM", "id, failOnError => false) FROM"), again=False
        )
        unknown = [i for i, r in rows if r["result"] != f"echo: q{i}"]
        assert 0 < len(unknown) <= 32
        assert all("outcome is unknown" in rows[i][1]["errorMessage"] for i in unknown)
        assert len(set(server.texts)) == server.count
        sent = server.count
        assert child.run(in_a_run, query=BIG_QUERY, again=True) == [[i, f"echo: q{i}"] for i in range(5000)]
    assert server.count == sent + len(unknown)


@pytest.mark.slow
@pytest.mark.parametrize("engine_name", ["duckdb", "spark"])
def test_ctrl_c_stops_new_requests_and_keeps_the_answers(tmp_path, server, engine_name):
    server.delay = 0.1
    with registered_child(tmp_path, server, engine_name) as child:
        child.start("with ai.run('big'): fetch(con.sql(query))", query=BIG_QUERY.replace("5000", "1000000"))
        server.wait_for(200)
        child.interrupt()
        interrupted = time.monotonic()
        with pytest.raises(ChildFailed):
            child.finish()
        time.sleep(1.5)
        assert server.received[-1].time < interrupted + 1
        server.delay = 0
        sent = list(server.texts)
        again = "with ai.run('big'): result = fetch(con.sql(query))"
        listed = ", ".join(f"('{text}')" for text in sent)
        assert len(child.run(again, query=f"SELECT ai_query('bot', q) FROM (VALUES {listed}) t(q)")) == len(
            sent
        )
        assert server.count == len(sent)
        assert child.run(again, query="SELECT ai_query('bot', 'next')") == [["echo: next"]]


@pytest.mark.slow
def test_cancel_from_another_thread_keeps_what_was_in_flight(engine, server):
    server.delay = 1
    ai = engine.register(max_concurrency=8)
    engine.questions(100)
    threading.Thread(target=lambda: (server.wait_for(8), ai.cancel())).start()
    with ai.run("stopped"):
        assert isinstance(engine.error(QUERY), aiquery.CancelledError)
        assert server.count == 8
        server.delay = 0
        assert len(engine.rows(QUERY)) == 100
    assert server.count == 100


def test_cancel_stops_a_statement_that_has_not_reached_its_call(engine, server, tmp_path):
    begun, cancelled = tmp_path / "begun", tmp_path / "cancelled"

    def slowly(text: str) -> str:
        begun.touch()
        while not cancelled.exists():
            time.sleep(0.01)
        return text

    def cancel():
        while not begun.exists():
            time.sleep(0.01)
        ai.cancel()
        cancelled.touch()

    ai = engine.register()
    engine.questions(2, partitions=1)
    add = engine.connection.create_function if engine.name == "duckdb" else engine.connection.udf.register
    add("slowly", slowly)
    threading.Thread(target=cancel).start()
    assert isinstance(engine.error("SELECT ai_query('bot', slowly(q)) FROM t"), aiquery.CancelledError)
    assert server.count == 0
    assert len(engine.rows(QUERY)) == 2


@pytest.mark.slow
def test_close_waits_for_the_answers_in_flight(duckdb_engine, server):
    server.delay = lambda call: 0.1 if call.text == "q0" else 2.5
    server.answer = lambda call: status(400) if call.text == "q0" and not call.repeat else echo(call)
    duckdb_engine.questions(5)
    with duckdb_engine.register() as ai, ai.run("slow"):
        duckdb_engine.error(QUERY)
    with duckdb_engine.register() as ai, ai.run("slow"):
        duckdb_engine.rows(QUERY)
    assert collections.Counter(server.texts) == {"q0": 2, "q1": 1, "q2": 1, "q3": 1, "q4": 1}


@pytest.mark.slow
def test_two_processes_share_the_journal_but_not_a_run(tmp_path, server):
    server.delay = 0.02
    in_a_run = "with ai.run(name): result = len(fetch(con.sql(query)))"
    query = BIG_QUERY.replace("5000", "1500")
    with registered_child(tmp_path, server) as first, registered_child(tmp_path, server) as second:
        first.start(in_a_run, name="a", query=query)
        server.wait_for(1)
        with pytest.raises(ChildFailed, match="The run 'a' is in use"):
            second.run(in_a_run, name="a", query=query)
        assert second.run(in_a_run, name="b", query=query) == first.finish() == 1500
        assert second.run(in_a_run, name="a", query=query) == 1500
    assert server.count == 3000


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_that_costs_no_answer(tmp_path, server):
    server.answer = lambda call: call.text * 200
    with registered_child(tmp_path, server) as child:
        child.run("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, -1))")
        in_a_run = "with ai.run('big'): result = len(fetch(con.sql(query)))"
        with pytest.raises(ChildFailed, match=r"Cannot use the journal .* Free space"):
            child.run(in_a_run, query=BIG_QUERY)
        assert server.count < 5000
        child.run("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
        assert child.run(in_a_run, query=BIG_QUERY) == 5000
    assert server.count == 5000


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"not a database" + data[14:], lambda data: data.replace(b"echo: q7", b"echo: q8")],
    ids=["header", "one answer"],
)
def test_a_damaged_journal_is_a_clear_error_and_is_left_alone(duckdb_engine, server, tmp_path, damage):
    duckdb_engine.questions(10)
    with duckdb_engine.register() as ai, ai.run("kept"):
        duckdb_engine.rows(QUERY)
    file = tmp_path / "state" / "journal.sqlite"
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    with (
        pytest.raises(Exception, match=r"journal\.sqlite is damaged"),
        duckdb_engine.register() as ai,
        ai.run("kept"),
    ):
        duckdb_engine.rows(QUERY)
    assert b"echo: q3" in file.read_bytes()
    assert server.count == 10


def test_a_journal_from_a_newer_release_is_refused(duckdb_engine, tmp_path):
    (tmp_path / "state").mkdir()
    sqlite3.connect(tmp_path / "state" / "journal.sqlite").execute(
        "PRAGMA user_version = 99"
    ).connection.close()
    duckdb_engine.register()
    assert "has format 99" in str(duckdb_engine.error("SELECT ai_query('bot', 'hi')"))


def test_only_generated_runs_expire(duckdb_engine, server, tmp_path):
    with duckdb_engine.register() as ai:
        duckdb_engine.value("SELECT ai_query('bot', 'generated')")
        with ai.run("named"):
            duckdb_engine.value("SELECT ai_query('bot', 'named')")
    journal = sqlite3.connect(tmp_path / "state" / "journal.sqlite", isolation_level=None)
    journal.execute("UPDATE runs SET updated = updated - 8 * 24 * 3600")
    duckdb_engine.register()
    duckdb_engine.value("SELECT ai_query('bot', 'new')")
    answers = journal.execute("SELECT value FROM entries WHERE name = ''")
    assert answers.fetchall() == [(b"echo: named",), (b"echo: new",)]
    journal.close()


@pytest.mark.parametrize("name", ["", " ", "two\nlines", "nul\x00", "x" * 201, None])
def test_a_run_needs_a_name_that_can_be_shown(engine, name):
    with pytest.raises(aiquery.SetupError, match="run's name"), engine.register().run(name):
        pass


def test_an_explicit_transaction_is_one_statement(duckdb_engine, server, con):
    duckdb_engine.register()
    con.begin()
    for _ in range(2):
        duckdb_engine.rows("SELECT ai_query('model', 'shared'), ai_query('bot', 'own')")
    con.commit()
    assert sorted(server.texts) == ["own", "own", "shared"]


def test_a_run_and_a_cancel_divide_a_transaction(duckdb_engine, server, con):
    ai, query = duckdb_engine.register(), "SELECT ai_query('model', 'hi')"
    con.begin()
    duckdb_engine.value(query)
    ai.cancel()
    for name in ("a", "b", "a"):
        with ai.run(name):
            duckdb_engine.value(query)
    con.commit()
    assert server.count == 3


def test_blocks_of_one_run_may_end_in_any_order(duckdb_engine, server):
    ai, query = duckdb_engine.register(), "SELECT ai_query('model', 'hi')"
    first, second = ai.run("shared"), ai.run("shared")
    first.__enter__(), second.__enter__()
    duckdb_engine.value(query)
    first.__exit__(None, None, None)
    duckdb_engine.value(query)
    assert server.count == 1
    second.__exit__(None, None, None)
    duckdb_engine.value(query)
    assert server.count == 2


def test_a_cancelled_retry_gives_up_its_slot(duckdb_engine, server):
    server.answer = lambda call: status(503, Retry_After=1000) if call.text == "busy" else echo(call)
    ai = duckdb_engine.register(max_concurrency=1)
    threading.Thread(target=lambda: (server.wait_for(1), time.sleep(0.2), ai.cancel())).start()
    duckdb_engine.error("SELECT ai_query('bot', 'busy')")
    assert duckdb_engine.value("SELECT ai_query('bot', 'next')") == "echo: next"


def test_a_prepared_statement_calls_each_time(duckdb_engine, server, con):
    duckdb_engine.register()
    con.execute("CREATE TABLE answers (r VARCHAR)")
    con.executemany("INSERT INTO answers SELECT ai_query('model', ?)", [["same"], ["same"]])
    con.execute("PREPARE ask AS SELECT ai_query('model', 'prepared'), ai_query('bot', 'prepared')")
    for _ in range(2):
        con.execute("EXECUTE ask").fetchall()
    assert collections.Counter(server.texts) == {"same": 2, "prepared": 4}


def test_a_read_only_database_is_left_unchanged(server, tmp_path):
    import duckdb

    file = tmp_path / "data.duckdb"
    with duckdb.connect(file) as writer:
        writer.execute("CREATE TABLE t AS SELECT 'hi' AS q")
    before = file.read_bytes()
    with duckdb.connect(file, read_only=True) as reader, aiquery.register(reader, endpoints=server.endpoints):
        assert reader.sql(QUERY).fetchall() == [("hi", "echo: hi")]
    assert file.read_bytes() == before
