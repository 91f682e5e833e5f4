import random
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from tests.tracing_tables_package.samples import SUPPORT, call, span, start_python, write
from tracing_tables import Destination, Merged, TraceWriter, compact, expose_duckdb, read_traces

DIE_AT_STEP = """
steps = int(sys.argv[2])
def die(event, arguments):
    global steps
    if event in ("os.rename", "os.remove") and (steps := steps - 1) < 0:
        os._exit(9)
sys.addaudithook(die)
"""


def counts(con, warehouse):
    expose_duckdb(con, warehouse, SUPPORT)
    return con.sql("SELECT count(*), count(DISTINCT span_id) FROM main.agents.support_otel_spans").fetchall()[
        0
    ]


def survives(code, *arguments):
    with start_python(code, *arguments) as process:
        assert process.wait() in (0, 9)
    return process.returncode == 0


@pytest.mark.parametrize("text", ["a.b", "a.b.c.d", "a..c", "a.b./c", "a.b.c\n", "a.b.1", "a.b.é", "a.b.c'"])
def test_a_destination_is_three_identifiers(text):
    with pytest.raises(ValueError, match="trace destination"):
        Destination.parse(text)


def test_a_destination_ignores_case():
    assert str(Destination.parse("Main.AGENTS.support")) == "main.agents.support"


def test_importing_loads_no_engine(tmp_path):
    assert survives("assert not {'pyspark', 'duckdb', 'google.protobuf'} & set(sys.modules)", tmp_path)


def test_spans_read_back_equal_from_private_folders(tmp_path):
    root, attempt, *_ = call(error="boom")
    write(tmp_path / "a" / "b", [attempt, root])
    assert read_traces(tmp_path / "a" / "b", [root.trace_id, "nope"]) == {root.trace_id: [root, attempt]}
    assert read_traces(tmp_path / "a" / "b", [root.trace_id], Destination("x", "y", "z")) == {}
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_dir()} == {0o700}


@pytest.mark.slow
def test_writers_and_threads_share_a_warehouse(con, tmp_path):
    def work(writer):
        writer.append(records := call())
        writer.flush()
        assert len(read_traces(tmp_path, [records[0].trace_id])[records[0].trace_id]) == 2

    others = [start_python("for _ in range(5): write(warehouse, call())", tmp_path) for _ in range(2)]
    with TraceWriter(tmp_path, SUPPORT) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [writer] * 12))
    assert [other.wait() for other in others] == [0, 0]
    assert counts(con, tmp_path) == (44, 44)


@pytest.mark.slow
def test_a_killed_writer_is_recovered_once_even_if_the_recovery_is_killed(con, tmp_path):
    code = "w = TraceWriter(warehouse, SUPPORT); w.append(call()); print(flush=True); __import__('time').sleep(60)"
    with start_python(code, tmp_path) as writer:
        writer.stdout.readline()
        assert counts(con, tmp_path) == (0, 0)
        writer.kill()
    (segment,) = tmp_path.rglob("*.otel_spans.jsonl")
    segment.write_bytes(segment.read_bytes() + segment.read_bytes()[:200])
    assert not survives(DIE_AT_STEP + "read_traces(warehouse, [])", tmp_path, 1)
    assert not survives(DIE_AT_STEP + "read_traces(warehouse, [])", tmp_path, 1)
    assert counts(con, tmp_path) == (2, 2)
    assert con.sql("SELECT count(*) FROM main.agents.support_otel_annotations").fetchall()[0] == (3,)


def test_a_damaged_spool_costs_only_the_damaged_lines(con, tmp_path):
    """As a power cut leaves it: with lines that are cut short, or that run into zeros."""
    code = "w = TraceWriter(warehouse, SUPPORT); w.append([call()[0] for _ in range(300)]); os._exit(9)"
    assert not survives(code, tmp_path)
    (segment,) = tmp_path.rglob("*.otel_spans.jsonl")
    chance, lines = random.Random(1), segment.read_bytes().strip().splitlines()
    for number in range(0, len(lines), 2):
        ending = chance.choice([b"", b"\0" * 50, b"\xf0\x9f"])
        lines[number] = lines[number][: chance.randrange(len(lines[number]))] + ending
    segment.write_bytes(b"\n".join([*lines, b"\0" * 34 * 2**20]))
    assert counts(con, tmp_path) == (150, 150)


def test_a_full_disk_is_an_os_error_that_costs_no_span(con, tmp_path):
    for _ in range(2):
        write(tmp_path, [span()])
    code = """
import contextlib, resource
writer = TraceWriter(warehouse, SUPPORT)
writer.append([span()])
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
for step in (writer.flush, lambda: compact(warehouse)):
    with contextlib.suppress(OSError):
        step()
        sys.exit("there was room")
os._exit(0)
"""
    assert survives(code, tmp_path)
    assert not list(tmp_path.rglob("*.tmp"))
    assert counts(con, tmp_path) == (3, 3)


@pytest.mark.slow
def test_compaction_beside_writers_and_readers_loses_and_doubles_nothing(con, tmp_path):
    write(tmp_path, first := [span()])
    code = "with TraceWriter(warehouse, SUPPORT) as w:\n for _ in range(40): w.append([span()]); w.flush()"
    with start_python(code, tmp_path) as writer, ThreadPoolExecutor() as pool:
        while writer.poll() is None:
            merging = pool.submit(compact, tmp_path)
            while not merging.done():
                assert read_traces(tmp_path, [first[0].trace_id]) == {first[0].trace_id: first}
            merging.result()
    assert counts(con, tmp_path) == (41, 41)


@pytest.mark.slow
def test_compaction_killed_at_each_step_loses_and_doubles_nothing(con, tmp_path):
    for step in range(20):
        warehouse = tmp_path / str(step)
        for _ in range(2):
            write(warehouse, [span()])
        finished = survives(DIE_AT_STEP + "compact(warehouse)", warehouse, step)
        assert counts(con, warehouse) == (2, 2)
        if finished:
            break
    assert finished and step >= 5
    write(warehouse, [span()])
    assert compact(warehouse) == [Merged("main.agents.support_otel_spans", 2, 1)]
    assert counts(con, warehouse) == (3, 3)


@pytest.mark.filterwarnings("ignore:DuckDB cannot give")
@pytest.mark.parametrize(
    ("catalog", "read_only", "exposed"),
    [
        ("main", True, "main"),
        ("main", False, "main_traces"),
        ("obs", True, "obs"),
        ("obs", False, "obs"),
        ("shop", False, "shop_traces"),
        ("sales", False, "sales_traces"),
    ],
)
def test_a_database_file_is_left_alone(tmp_path, catalog, read_only, exposed):
    file, destination = tmp_path / "shop.db", Destination(catalog, "agents", "t")
    with duckdb.connect(file) as con:
        con.execute("CREATE TABLE q AS SELECT 1; CREATE SCHEMA sales; CREATE TABLE sales.r AS SELECT 2")
    before = file.read_bytes()
    write(tmp_path, [span(name="x")], destination)
    with duckdb.connect(file, read_only=read_only) as con:
        for _ in range(2):
            assert expose_duckdb(con, tmp_path, destination) == f"{exposed}.agents"
        query = f"SELECT q.*, r.*, name FROM q, sales.r, {exposed}.agents.t_otel_spans"
        assert con.sql(query).fetchall() == [(1, 2, "x")]
    assert file.read_bytes() == before


def test_a_users_view_is_not_replaced(con, tmp_path):
    con.execute("CREATE SCHEMA main.agents; CREATE VIEW main.agents.support_otel_spans AS SELECT 1")
    with pytest.raises(ValueError, match="already exists"):
        expose_duckdb(con, tmp_path, SUPPORT)
