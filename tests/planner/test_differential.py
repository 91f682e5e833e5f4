"""A planned query gives what the plain one gives, and makes no more calls. Neither mixes up rows."""

import functools
import os
import random
from collections import Counter

import pytest

from tests.planner.equal_requests import IDS, REQUESTS, EqualRequests
from tests.planner.queries import REQUEST_FORMS, Queries
from tests.stand_ins.counting import echo, status

pytestmark = pytest.mark.slow

SEEDS = {"duckdb": 100, "spark": 14}
SAMPLE_SIZE = "spark.sql.execution.rangeExchange.sampleSizePerPartition"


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


def seeds_for(engine):
    """Set AIQUERY_FIRST_SEED and AIQUERY_SEEDS to try others."""
    first = int(os.environ.get("AIQUERY_FIRST_SEED", "0"))
    return range(first, first + int(os.environ.get("AIQUERY_SEEDS", SEEDS[engine.name])))


def is_refusal(error):
    return "Cannot tell which row" in str(error) and "ai.sql" in str(error) and "rowKey" in str(error)


def test_generated_queries(engine, server):
    ai = engine.register()
    ids = range(14)
    engine.table(
        "t",
        {
            "id": ids,
            "k": [None if i % 5 == 4 else i % 3 for i in ids],
            "q": [None if i == 6 else f"q{i % 11}" for i in ids],
            "odd name": [f"o{i % 9}" if i % 2 else None for i in ids],
        },
        partitions=1,
    )
    engine.table("u", {"id": [0, 1, 7], "q": ["a", None, "c"], "label": ["x", "q1", "x"]}, partitions=1)
    seeds, saved = seeds_for(engine), 0
    for seed in seeds:
        queries = Queries(seed, engine.name)
        sql, params = queries.query()
        server.answer = (
            (lambda call: status(400) if "2" in call.text else echo(call)) if queries.fails else echo
        )
        assert all("failOnError" in note for note in ai.explain(sql, params).notes), sql
        shape, values, calls = outcome(engine, ai.sql(sql, params))
        try:
            expected = outcome(engine, plain(engine, sql, params))
        except Exception as error:
            # Spark refuses an agent in an aggregate. The model gives the same answers.
            assert is_refusal(error) or "NONDETERMINISTIC" in str(error).replace("NON_D", "NOND"), sql
            assert values == outcome(engine, plain(engine, sql.replace("'bot'", "'model'"), params))[1], sql
            continue
        assert (shape, values) == expected[:2], sql
        rows_with = rows_by_request(engine)
        assert all(count <= max(rows_with[text], expected[2][text]) for text, count in calls.items()), sql
        assert calls.total() <= expected[2].total() or queries.may_cost_more, sql
        saved += calls.total() < expected[2].total()
    assert saved > len(seeds) / 10


@functools.cache
def rows_by_request(engine):
    requests = (
        f"SELECT {request.format(t='', odd=Queries(0, engine.name).odd)} FROM t" for request in REQUEST_FORMS
    )
    return Counter(engine.column(" UNION ALL ".join([*dict.fromkeys(requests), "SELECT label FROM u"])))


def check_whose_answers(query, rows, received):
    """Each call has its own answer, or its own failure, so the rows show which call they got."""
    asked = Counter(call.text for call in received)
    wanted = Counter(REQUESTS[i] for branch in query.branches for i in IDS)
    assert not asked - wanted, "an agent ran twice for a row"
    answers, kept = [], set()
    for number, id_, request, *shown in rows:
        branch = query.branches[number]
        assert (number, id_) not in kept
        kept.add((number, id_))
        assert [value is not None for value in shown] == [shows(id_) for shows in branch.shows]
        own = {value if "#" in value else None for value in shown if value is not None}
        assert len(own) <= 1, "the copies of a call differ"
        assert None not in own or not branch.wants_success(id_), "a failed row has passed the filter"
        answers += filter(None, own)
        assert all(answer.startswith(f"{request}#") for answer in filter(None, own))
    assert len(answers) == len(set(answers)), "two rows have one answer"
    if query.is_whole:
        wanted = {(n, i) for n, branch in enumerate(query.branches) for i in IDS if branch.keeps(i)}
        dropped = wanted - kept
        assert kept <= wanted
        assert all(query.branches[number].wants_success(i) for number, i in dropped)
        failed = Counter(call.text for call in received if fails(call))
        assert not Counter(REQUESTS[i] for _, i in dropped) - failed, (
            "a row was dropped for another's failure"
        )


def fails(call):
    return random.Random(call.number).random() < 0.3


def test_equal_requests_and_failing_rows(engine, server):
    server.answer = lambda call: status(400) if fails(call) else f"{call.text}#{call.number}"
    ai = engine.register()
    engine.table("t", {"id": IDS, "q": list(REQUESTS.values())}, partitions=1)
    if engine.name == "spark":  # one partition is so large that a sort samples it again
        rows = engine.connection.table("t").collect()
        parts = [rows[:1], [], [], [], rows[1:]]
        frame = engine.connection.sparkContext.parallelize(parts, len(parts)).flatMap(iter).toDF()
        frame.localCheckpoint().createOrReplaceTempView("t")
        engine.connection.conf.set(SAMPLE_SIZE, "1")
    seeds, refused = seeds_for(engine), 0
    try:
        for seed in seeds:
            query = EqualRequests(seed, engine.name)
            for definition in query.definitions:
                engine.connection.sql(definition)
            for run in (ai.sql, engine.connection.sql):
                try:
                    before, result = server.count, run(query.sql)
                    rows = engine.rows(result)
                    if run == ai.sql or engine.name == "spark":
                        count = server.count
                        assert sorted(engine.rows(result), key=str) == sorted(rows, key=str)
                        assert server.count == count
                    check_whose_answers(query, rows, server.received[before:])
                except Exception as error:
                    error.add_note(
                        f"seed {seed}, {'ai.sql' if run == ai.sql else 'plain'}: {query.definitions} {query.sql}"
                    )
                    if run == ai.sql or not is_refusal(error):
                        raise
                    refused += 1
    finally:
        if engine.name == "spark":
            engine.connection.conf.unset(SAMPLE_SIZE)
    assert refused <= (0.7 * len(seeds) if engine.name == "duckdb" else 0)
