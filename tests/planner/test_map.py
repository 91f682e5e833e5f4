import itertools

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import aiquery
from tests.stand_ins.counting import echo, status

DATA = {"id": [1, 2, 3], "q": ["a", None, "a"]}


@pytest.fixture
def ai(duckdb_engine):
    return duckdb_engine.register(max_concurrency=8)


@pytest.mark.parametrize(
    "make",
    [
        pa.table,
        pa.record_batch,
        pd.DataFrame,
        pl.DataFrame,
        pl.LazyFrame,
        lambda data: ds.dataset(pa.table(data)),
        lambda data: duckdb.connect().from_arrow(pa.table(data)),
    ],
)
def test_any_arrow_source(ai, server, make):
    table = ai.map(make(DATA), "bot", request="q").read_all()
    assert table.to_pydict() == DATA | {"result": ["echo: a", None, "echo: a"]}
    assert server.count == 2


def test_order_holds_across_batches(ai, server):
    server.delay = lambda call: 0.05 if call.number % 50 == 0 else 0
    texts = [f"q{n}" for n in range(300)]
    source = pa.Table.from_batches(pa.table({"q": texts}).to_batches(7))
    assert ai.map(source, "model", request="q").read_all()["result"].to_pylist() == [
        f"echo: {t}" for t in texts
    ]


def test_an_endless_source_is_read_as_it_is_needed(ai):
    numbers = itertools.count()
    batches = (pa.record_batch({"q": [f"q{n}"]}) for n in numbers)
    source = pa.RecordBatchReader.from_batches(pa.schema([("q", pa.string())]), batches)
    assert next(iter(ai.map(source, "bot", request="q")))["result"][0].as_py() == "echo: q0"
    assert next(numbers) < 1000


def test_options_are_constants_columns_or_scalars(ai, server):
    server.answer = lambda call: status(400) if call.text == "b" else echo(call)
    data = pa.table({"q": ["a", "b"], "key": [1, 2]})
    options = {"failOnError": False, "rowKey": "key", "instructions": pa.scalar("Be brief.")}
    good, bad = ai.map(data, "bot", request="q", output="r", **options).read_all()["r"].to_pylist()
    assert good == {"result": "echo: a", "errorMessage": None}
    assert "400" in bad["errorMessage"]
    assert "Be brief." in str(server.received[0].body)
    with pytest.raises(aiquery.RowError, match="400"):
        ai.map(data, "bot", request="q").read_all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pa.table(DATA), {"request": "missing"}, "has to name one of the columns"),
        (pa.table(DATA), {"request": "q", "output": "id"}, "has a column 'id' already"),
        (pa.table(DATA), {"request": "q", "colour": 1}, "no argument 'colour'"),
        (["a"], {"request": "q"}, "not list"),
    ],
)
def test_bad_arguments(ai, data, options, message):
    with pytest.raises(aiquery.SetupError, match=message):
        ai.map(data, "bot", **options)


def test_it_stays_in_its_run(ai, server):
    for _ in range(2):
        with ai.run("mapped"):
            reader = ai.map(pa.table(DATA), "bot", request="q")
        reader.read_all()
    assert server.count == 2


def test_with_calls_on_sparks_executors(spark_engine):
    ai = spark_engine.register(placement="executors")
    assert ai.map(pa.table(DATA), "bot", request="q").read_all()["result"][0].as_py() == "echo: a"
