"""What only Spark has: its ways to write a call, task retries, streaming and the relay."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.flight as flight
import pydantic
import pytest
from aiquery.udfs.spark.calls import Source
from aiquery.udfs.spark.relay import RelayAddress, RelayError, RelayStream
from chispa import assert_df_equality
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F

import aiquery
from aiquery import columns
from aiquery.udfs import Usage, pump
from tests.stand_ins.counting import echo


@pytest.fixture
def engine(spark_engine):
    spark_engine.register(default_endpoint="model", default_embedding_endpoint="embed")
    spark_engine.questions(4)
    return spark_engine


def numbered(call):
    return f"{call.text} #{call.repeat}"


def test_every_way_to_write_a_call(engine, spark):
    spark.sql("CREATE OR REPLACE TEMPORARY FUNCTION ask(x STRING) RETURNS STRING RETURN ai_query('model', x)")
    spark.sql("CREATE OR REPLACE TEMPORARY VIEW asked AS SELECT ai_query('bot', q) AS r FROM t")
    spark.sql("DROP TABLE IF EXISTS stored")
    spark.sql("CREATE TABLE stored USING parquet AS SELECT ai_query('bot', q) AS r FROM t")
    expected = spark.createDataFrame([(f"echo: q{i}",) for i in range(4)], "r STRING")
    for frame in [
        spark.sql('SELECT AI_QUERY("bot", q) AS r FROM t'),
        spark.sql("SELECT ai_query(:name, q, :type) AS r FROM t", args={"name": "bot", "type": "STRING"}),
        spark.sql("SELECT ai_query(?, q) AS r FROM t", args=["bot"]),
        spark.sql("SELECT ai_query(endpoint => 'bot', request => q, returnType => 'STRING') AS r FROM t"),
        spark.sql("SELECT CASE WHEN id >= 0 THEN ai_query('bot', q) END AS r FROM t"),
        spark.sql("SELECT ai_query(nvl(NULL, 'b' || 'ot'), q) AS r FROM t"),
        spark.sql("SELECT ask(q) AS r FROM t"),
        spark.table("asked"),
        spark.table("stored"),
        spark.table("t").select(F.expr("ai_query('bot', q)").alias("r")),
        spark.table("t").select(columns.ai_query("bot", "q").alias("r")),
    ]:
        assert_df_equality(frame, expected, ignore_row_order=True)


def test_a_pydantic_model_stands_for_the_return_type(engine, spark, server):
    class Ticket(pydantic.BaseModel):
        topic: str
        urgency: int

    server.answer = lambda call: '{"topic": "billing", "urgency": 2}'
    call = columns.ai_query("model", "q", Ticket, modelParameters={"max_tokens": 9}, instructions="Sort it.")
    expected = spark.createDataFrame([("billing", 2)] * 4, "topic STRING, urgency BIGINT")
    assert_df_equality(spark.table("t").select(call.alias("r")).select("r.*"), expected)
    assert server.received[0].body["max_tokens"] == 9
    assert server.received[0].body["messages"][0] == {"role": "system", "content": "Sort it."}


def test_task_functions_are_columns_too(engine, spark, server):
    server.answer = lambda call: echo(call) if "input" in call.body else '{"value": "b"}'
    frame = spark.table("t").select(
        columns.ai_classify("q", ["a", "b"]), columns.ai_similarity("q", F.lit("q0"))
    )
    assert tuple(frame.first()) == ("b", 1.0)


def test_a_column_function_refuses_a_bad_argument_at_once(engine, spark):
    with pytest.raises(aiquery.SetupError, match="no argument 'colour'"):
        columns.ai_query("bot", "q", colour=1)
    with pytest.raises(AnalysisException, match="'returnType' of ai_query must be a constant"):
        spark.table("t").select(columns.ai_query("bot", "q", F.col("q")))


def test_a_retried_task_calls_nothing_again(engine, spark, server):
    def fails_once(batches):
        from pyspark import TaskContext

        batches = list(batches)
        if TaskContext.get().attemptNumber() == 0:
            raise RuntimeError("the first attempt fails")
        yield from batches

    server.answer = numbered
    engine.questions(200, distinct=3)
    frame = spark.sql("SELECT ai_query('bot', q) AS r FROM t").mapInArrow(fails_once, "r STRING")
    assert len(set(engine.column(frame))) == server.count == 200


def test_coalesced_partitions_get_their_own_samples(engine, spark, server):
    server.answer = numbered
    engine.questions(40, distinct=2, partitions=4)
    assert len(set(engine.column(spark.sql("SELECT ai_query('bot', q) FROM t").coalesce(1)))) == 40


def test_equal_calls_in_separate_branches_get_their_own_samples(engine, spark, server):
    def asked(frame, name="r"):
        return frame.select("id", columns.ai_query("bot", "q").alias(name))

    server.answer = numbered
    table = spark.table("t")
    other = spark.range(4, 8, 1, 2).selectExpr("id", "'q' || (id - 4) AS q")
    assert asked(table).join(asked(table, "again"), "id").where("r <> again").count() == 4
    for frame in [
        asked(table).distinct().union(asked(table).distinct()),
        asked(table).union(asked(other)).coalesce(1),
        asked(table).union(asked(table)).coalesce(1),
    ]:
        assert len({row.r for row in frame.collect()}) == 8


def test_a_string_for_the_row_key_names_a_column(engine, spark, server):
    engine.questions(4, distinct=1)
    spark.table("t").select(columns.ai_query("bot", "q", rowKey="id")).collect()
    assert server.count == 4


@pytest.mark.parametrize("planned", [False, True])
def test_sorting_skewed_partitions_calls_each_row_once(engine, spark, server, planned):
    """Spark samples a large partition again, under another number."""
    query = """SELECT ai_query('bot', if(id % 2000 = 0, 'hello', 'q' || id)) a FROM range(0, 64000, 1, 32)
        WHERE id >= 62000 OR id % 2000 = 0 ORDER BY a"""
    server.answer = numbered
    run = engine.ai.sql if planned else spark.sql
    assert len(set(engine.column(run(query)))) == server.count == 2031


def test_partitions_that_are_read_one_by_one_get_their_own_samples(engine, spark, server):
    server.answer = numbered
    frame = spark.range(0, 8, 1, 4).selectExpr("ai_query('bot', 'same')")
    assert set(frame.take(8)) == set(frame.toLocalIterator())
    assert len(set(frame.take(8))) == server.count == 8


def test_a_cancelled_job_stops_new_requests(engine, spark, server):
    cancelled = []

    def cancel():
        server.wait_for(50)
        spark.sparkContext.cancelAllJobs()
        cancelled.append(time.monotonic())

    server.delay = 0.05
    engine.register(max_concurrency=8)
    engine.questions(100_000)
    threading.Thread(target=cancel).start()
    assert "cancel" in str(engine.error("SELECT ai_query('bot', q) FROM t")).lower()
    time.sleep(2)
    assert server.received[-1].time < cancelled[0] + 1


def test_each_micro_batch_is_a_statement(engine, spark, server, tmp_path):
    server.answer = numbered
    for _ in range(2):
        spark.createDataFrame([("a",), ("a",)], "q STRING").coalesce(1).write.mode("append").parquet(
            f"{tmp_path}/in"
        )
    query = (
        spark.readStream.schema("q STRING")
        .option("maxFilesPerTrigger", 1)
        .parquet(f"{tmp_path}/in")
        .selectExpr("ai_query('model', q) AS shared", "ai_query('bot', q || '!') AS own")
        .where("shared IS NOT NULL")
        .writeStream.trigger(availableNow=True)
        .start(f"{tmp_path}/out", checkpointLocation=f"{tmp_path}/checkpoint")
    )
    query.awaitTermination()
    rows = engine.rows(spark.read.parquet(f"{tmp_path}/out"))
    assert sorted(rows) == [("a #0", "a! #0"), ("a #0", "a! #1"), ("a #1", "a! #2"), ("a #1", "a! #3")]


def test_close_restores_the_settings(spark_engine, spark):
    key = "spark.sql.execution.pandas.udf.buffer.size"
    spark.conf.set(key, "1234")
    with spark_engine.register():
        assert spark.conf.get(key) == "4"
    assert spark.conf.get(key) == "1234"
    spark.conf.unset(key)


def source(call):
    return Source("7", None, None, 10**6, call, call, False, False, 0)


def test_the_relay_refuses_a_caller_without_the_secret(engine, server):
    address = engine.ai.engine.functions._placement.address
    assert address.uri.startswith("grpc://127.0.0.1:")
    with flight.FlightClient(address.uri) as client, pytest.raises(flight.FlightUnauthenticatedError):
        client.list_actions()
    usage = Usage("ai_query", '{"endpoint": "bot"}', ("request",))
    stream = RelayStream(RelayAddress(address.uri, "guess", None), usage, source(1))
    with pytest.raises(RelayError):
        stream.exchange(pa.record_batch({"request": ["hi"]}), last=True)
    stream.close()
    assert server.count == 0


def test_a_speculative_task_shares_the_calls_in_flight(engine, spark, server):
    """Spark speculates only onto another host, so the two attempts are played here as its workers would."""

    def attempt(number):
        stream = RelayStream(engine.ai.engine.functions._placement.address, usage, source(call))
        rows = pa.record_batch({"request": ["same"] * 100, "_place": range(100)})
        return pa.concat_arrays(list(pump(stream, [rows]))).to_pylist()

    plan = spark.sql("SELECT ai_query('bot', q) FROM t")._jdf.queryExecution().analyzed()
    call = plan.expressions().head().child().resultId().id()

    server.answer, server.delay = numbered, 0.3
    usage = Usage("ai_query", '{"endpoint": "bot"}', ("request",))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(attempt, [1, 2])
    assert first == second
    assert len(set(first)) == server.count == 100


def test_an_unreachable_driver_is_a_clear_error(engine, spark):
    frame = spark.sql("SELECT ai_query('bot', q) FROM t")
    frame.explain()
    unplanned = spark.sql("SELECT ai_query('bot', q) FROM t")
    engine.ai.close()
    assert str(engine.error(unplanned)) == "The registration was closed or replaced. Build the query again."
    error = engine.error(frame)
    assert isinstance(error, aiquery.SetupError)
    assert "cannot reach aiquery on the driver at grpc://127.0.0.1:" in str(error)
