"""Embeddings go in batches."""

import base64
import struct

import pyarrow as pa
import pytest

from tests.stand_ins.counting import echo, status, vector_of


def test_each_row_gets_its_own_vector_from_few_requests(engine, server):
    engine.register()
    engine.table("t", {"q": [chr(65 + i % 26) * (1 + i // 26) for i in range(1000)]}, partitions=1)
    table = engine.arrow("SELECT q, ai_query('embed', q) AS v FROM t")
    assert table.schema.field("v").type == pa.list_(pa.float32())
    assert table["v"].to_pylist() == [vector_of(text) for text in table["q"].to_pylist()]
    assert server.count == 8
    assert server.received[0].body.keys() == {"model", "input"}


def test_only_the_bad_row_of_a_refused_batch_fails(engine):
    engine.register()
    engine.table("t", {"q": ["a", None, "", "b"]}, partitions=1)
    assert engine.column("SELECT ai_query('embed', q, failOnError => false) FROM t") == [
        {"result": vector_of("a"), "errorMessage": None},
        None,
        {"result": None, "errorMessage": "HTTP 400: an input is empty"},
        {"result": vector_of("b"), "errorMessage": None},
    ]


@pytest.mark.slow
def test_batches_keep_to_their_size_and_the_limit(engine, server):
    server.delay = 0.05
    server.answer = lambda call: status(503) if call.number == 2 else echo(call)
    engine.register(endpoints={"embed": {"batch_size": 10, "max_concurrency": 3}})
    engine.questions(300)
    assert None not in engine.column("SELECT ai_query('embed', q) FROM t")
    assert (max(len(call.body["input"]) for call in server.received), server.peak) == (10, 3)


def test_a_named_run_embeds_only_what_is_new(duckdb_engine, server):
    with duckdb_engine.register().run("vectors"):
        for count in (200, 250):
            duckdb_engine.questions(count)
            assert duckdb_engine.column("SELECT ai_query('embed', q) FROM t") == [
                vector_of(f"q{i}") for i in range(count)
            ]
    assert sum(len(call.body["input"]) for call in server.received) == 250


def test_base64_vectors_and_another_return_type(duckdb_engine, server):
    server.answer = lambda call: {
        "data": [{"index": 0, "embedding": base64.b64encode(struct.pack("<2f", 1, 0.5)).decode()}]
    }
    duckdb_engine.register()
    table = duckdb_engine.arrow("SELECT ai_query('embed', 'a', 'ARRAY<DOUBLE>') AS v")
    assert (table["v"].type, table["v"].to_pylist()) == (pa.list_(pa.float64()), [[1, 0.5]])


@pytest.mark.parametrize(
    "data",
    [
        [],
        [{"index": 1, "embedding": [1]}],
        *([{"embedding": vector}] for vector in ([], [None], [1e39], [float("nan")])),
        [{"embedding": base64.b64encode(struct.pack("<2f", 1, float("nan"))).decode()}],
    ],
)
def test_a_reply_without_the_vector_is_a_row_error(duckdb_engine, server, data):
    server.answer = lambda call: {"data": data}
    duckdb_engine.register()
    result = duckdb_engine.value("SELECT ai_query('embed', 'a', failOnError => false)")
    assert result["result"] is None
    assert "embedding" in result["errorMessage"]
