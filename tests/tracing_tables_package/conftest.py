import pytest
from hypothesis import given, settings

from tests.tracing_tables_package.samples import SUPPORT
from tests.tracing_tables_package.strategies import any_traces
from tracing_tables import expose_duckdb, expose_spark, spans_from_mlflow


class DuckDB:
    quote, unnest, utc_suffix = '"', "unnest", "+00"
    text_type = "JSON"
    span_names = "list_transform(spans, lambda s: s.name)"

    def __init__(self, con):
        con.execute("SET TimeZone = 'UTC'")
        self.session = con

    def expose(self, warehouse, destination=SUPPORT, **options):
        return expose_duckdb(self.session, warehouse, destination, **options)

    def rows(self, query):
        """Queries are written with Spark's `value:['key']`."""
        return (
            self.session.sql(query.replace(":['", "['")).to_arrow_table().to_pylist(maps_as_pydicts="strict")
        )


class Spark:
    quote, unnest, utc_suffix = "`", "explode", ""
    text_type = "STRING"
    span_names = "spans.name"

    def __init__(self, spark):
        self.session = spark

    def expose(self, warehouse, destination=SUPPORT, **options):
        return expose_spark(self.session, warehouse, destination, **options)

    def rows(self, query):
        return [row.asDict(recursive=True) for row in self.session.sql(query).collect()]


@pytest.fixture(params=["duckdb", "spark"])
def engine(request):
    if request.param == "duckdb":
        return DuckDB(request.getfixturevalue("con"))
    return Spark(request.getfixturevalue("spark"))


@pytest.fixture(scope="session")
def odd_spans():
    """The spans of many arbitrary traces, in one trace of ours."""
    spans = []

    @settings(max_examples=200)
    @given(any_traces)
    def gather(trace):
        spans.extend(spans_from_mlflow(trace, "a" * 32, "b" * 16))

    gather()
    assert len(spans) > 50
    spans[0].attributes |= {"name": 1, "NAME": 2}
    return spans
