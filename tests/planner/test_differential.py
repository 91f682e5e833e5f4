"""A planned query gives what the plain one gives, sends no row twice, and makes no more calls."""

import os
from collections import Counter

from tests.planner.queries import Queries

SEEDS = {"duckdb": 100, "spark": 14}


def plain(engine, sql, params):
    return engine.connection.sql(sql, **{"params" if engine.name == "duckdb" else "args": params})


def outcome(engine, result):
    before = engine.server.count
    table = engine.arrow(result)
    shape = [(field.name, field.type) for field in table.schema]
    return (
        shape,
        [column.to_pylist() for column in table.columns],
        Counter(call.text for call in engine.server.received[before:]),
    )


def test_generated_queries(engine):
    ai = engine.register()
    ids = range(14)
    engine.table(
        "t",
        {
            "id": ids,
            "k": [None if i % 5 == 4 else i % 3 for i in ids],
            # No two are equal, or the plain query could give one row another's answer, and so save a call.
            "q": [None if i == 6 else f"q{i}" for i in ids],
            "odd name": [f"o{i}" if i % 2 else None for i in ids],
        },
        partitions=1,
    )
    engine.table("u", {"id": [0, 1, 7], "q": ["a", None, "c"], "label": ["x", "y", "z"]}, partitions=1)
    first = int(os.environ.get("AIQUERY_FIRST_SEED", "0"))
    seeds, saved = range(first, first + SEEDS[engine.name]), 0
    for seed in seeds:
        queries = Queries(seed, engine.name)
        sql, params = queries.query()
        assert all("failOnError" in note for note in ai.explain(sql, params).notes), sql
        shape, values, calls = outcome(engine, ai.sql(sql, params))
        try:
            expected = outcome(engine, plain(engine, sql, params))
        except Exception as error:
            # Spark refuses an agent in an aggregate. The model gives the same answers.
            assert "NONDETERMINISTIC" in str(error).replace("NON_D", "NOND"), sql
            assert values == outcome(engine, plain(engine, sql.replace("'bot'", "'model'"), params))[1], sql
            continue
        assert (shape, values) == expected[:2], sql
        assert all(count <= max(1, expected[2][text]) for text, count in calls.items()), sql
        assert calls.total() <= expected[2].total() or queries.may_cost_more, sql
        saved += calls.total() < expected[2].total()
    assert saved > len(seeds) / 5
