"""Traces as tables that Spark and DuckDB can query.

records -> TraceWriter -> spool -> Parquet -> expose, read_traces
                       -> OtlpExporter

The *spool* is a folder of JSON lines, from which a flush moves the records into the tables' Parquet files.

>>> import duckdb, tempfile
>>> con, destination = duckdb.connect(), Destination.parse("main.agents.support")
>>> span = Span(new_trace_id(), new_span_id(), None, "ask", 0, 5000, {"mlflow.spanType": "AGENT"})
>>> with tempfile.TemporaryDirectory() as warehouse:
...     with TraceWriter(warehouse, destination) as writer:
...         writer.append([span])
...     expose(con, "duckdb", warehouse, destination)
...     con.sql("SELECT attributes['mlflow.spanType']::string FROM main.agents.support_otel_spans").fetchall()
...     read_traces(warehouse, [span.trace_id]) == {span.trace_id: [span]}
'main.agents'
[('AGENT',)]
True
"""

from tracing_tables.catalogs import expose
from tracing_tables.compaction import Merged, compact
from tracing_tables.destination import Destination
from tracing_tables.drawing import waterfall
from tracing_tables.duckdb_catalog import expose_duckdb
from tracing_tables.export import OtlpExporter
from tracing_tables.mlflow_trace import spans_from_mlflow
from tracing_tables.reading import read_traces
from tracing_tables.records import Annotation, Event, Log, Metric, Record, Span, new_span_id, new_trace_id
from tracing_tables.spark_catalog import expose_spark
from tracing_tables.web import is_loopback, seconds_until
from tracing_tables.writer import TraceWriter

__all__ = [
    "Annotation",
    "Destination",
    "Event",
    "Log",
    "Merged",
    "Metric",
    "OtlpExporter",
    "Record",
    "Span",
    "TraceWriter",
    "compact",
    "expose",
    "expose_duckdb",
    "expose_spark",
    "is_loopback",
    "new_span_id",
    "new_trace_id",
    "read_traces",
    "seconds_until",
    "spans_from_mlflow",
    "waterfall",
]
