"""The DuckDB queries that turn spooled records into table rows."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tracing_tables import schema
from tracing_tables.dialects import DUCKDB, null, stored
from tracing_tables.records import SERVICE_NAME
from tracing_tables.schema import BIGINT, DOUBLE, STRING, Columns, all_of

_JSON = "JSON"


def _timestamp(nanoseconds: str) -> str:
    return f"make_timestamptz({nanoseconds} // 1000)"


def _common(nanoseconds: str) -> dict[str, str]:
    resource = f"""'{{"service.name":"{SERVICE_NAME}"}}'"""
    return {
        "record_id": f"printf('%016x-%s-%08x', {nanoseconds}, $segment, row_number() OVER ())",
        "time": _timestamp(nanoseconds),
        "date": f"make_timestamp({nanoseconds} // 1000)",
        "service_name": f"'{SERVICE_NAME}'",
        "attributes": "r.attributes",
        "dropped_attributes_count": "0",
        "flags": "1",  # sampled
        "resource": f"{{attributes: {resource}, dropped_attributes_count: 0}}",
        "instrumentation_scope": f"""{{name: '{SERVICE_NAME}', version: NULL, attributes: '{{}}',
            dropped_attributes_count: 0}}""",
    }


def _copied(names: str) -> dict[str, str]:
    return {name: f"r.{name}" for name in names.split()}


# The fields of each table's record class.
_FIELDS: dict[str, Columns] = {
    schema.SPANS: all_of(STRING, "trace_id span_id parent_span_id name kind error")
    | {"start_ns": BIGINT, "end_ns": BIGINT, "attributes": _JSON}
    | {"events": [{"name": STRING, "time_ns": BIGINT, "attributes": _JSON}]},
    schema.LOGS: all_of(STRING, "trace_id span_id event_name severity")
    | {"time_ns": BIGINT, "body": _JSON, "attributes": _JSON},
    schema.METRICS: all_of(STRING, "name unit")
    | {"value": DOUBLE, "start_ns": BIGINT, "time_ns": BIGINT, "attributes": _JSON},
    schema.ANNOTATIONS: all_of(STRING, "trace_id span_id annotation_id annotation_type name comment")
    | all_of(STRING, "error error_code source_id source_type")
    | {"value": _JSON, "metadata": _JSON, "time_ns": BIGINT},
}

# Each table's columns from those fields. A column that is not named here is NULL.
_VALUES: dict[str, Mapping[str, str]] = {
    schema.SPANS: {
        **_common("r.start_ns"),
        **_copied("trace_id span_id parent_span_id name"),
        "kind": "'SPAN_KIND_' || r.kind",
        "start_time_unix_nano": "r.start_ns",
        "end_time_unix_nano": "r.end_ns",
        "events": """list_transform(r.events, lambda e: {time_unix_nano: e.time_ns, name: e.name,
            attributes: e.attributes, dropped_attributes_count: 0})""",
        "dropped_events_count": "0",
        "links": "[]",
        "dropped_links_count": "0",
        "status": """{message: r.error,
            code: CASE WHEN r.error IS NULL THEN 'STATUS_CODE_OK' ELSE 'STATUS_CODE_ERROR' END}""",
    },
    schema.LOGS: {
        **_common("r.time_ns"),
        **_copied("trace_id span_id event_name body"),
        "time_unix_nano": "r.time_ns",
        "observed_time_unix_nano": "r.time_ns",
        "severity_number": "'SEVERITY_NUMBER_' || r.severity",
        "severity_text": "r.severity",
    },
    schema.METRICS: {
        **_common("r.time_ns"),
        **_copied("name unit"),
        "start_time_unix_nano": "r.start_ns",
        "time_unix_nano": "r.time_ns",
        "metric_type": "'sum'",
        "sum": """{value: r.value, exemplars: [], attributes: r.attributes, flags: 0,
            aggregation_temporality: 'AGGREGATION_TEMPORALITY_DELTA', is_monotonic: true}""",
    },
    schema.ANNOTATIONS: {
        **_copied("annotation_type name value comment"),
        "annotation_id": """CASE
            WHEN r.annotation_id IS NOT NULL THEN r.annotation_id
            WHEN r.annotation_type IN ('TAG', 'METADATA')
                THEN concat_ws(':', r.trace_id, r.span_id, r.annotation_type, r.name)
            ELSE uuid()::STRING END""",
        "target_type": "CASE WHEN r.span_id IS NULL THEN 'TRACE' ELSE 'SPAN' END",
        "target_id": "concat_ws(':', r.trace_id, r.span_id)",
        "metadata": """CASE WHEN r.annotation_type IN ('TAG', 'METADATA') THEN r.metadata
            ELSE json_merge_patch(coalesce(r.metadata, '{}'), json_object(
                'assessment.source_type', r.source_type,
                'assessment.error_code', r.error_code,
                'assessment.error_message', r.error)) END""",
        "created_at": _timestamp("r.time_ns"),
        "created_by": "r.source_id",
        "updated_at": _timestamp("r.time_ns"),
        "updated_by": "r.source_id",
        "updated_unix_nano": "r.time_ns",
    },
}


def rows_of(segment: Path) -> str:
    """The rows of one spool segment. A torn line is read as all NULL, and left out."""
    name, table, _ = segment.name.split(".")
    fields = DUCKDB.struct({field: DUCKDB.literal(DUCKDB.type(t)) for field, t in _FIELDS[table].items()})
    return f"""
        SELECT {_columns(table).replace("$segment", DUCKDB.literal(name))}
        FROM read_json({DUCKDB.path(segment)}, format = 'newline_delimited', columns = {fields},
            ignore_errors = true, hive_partitioning = false) AS r
        WHERE r.{"start_ns" if table == schema.SPANS else "time_ns"} IS NOT NULL"""


def no_rows(table: str) -> str:
    return f"SELECT unnest({null(DUCKDB, stored(schema.STORED_TABLES[table]))}) LIMIT 0"


@cache
def _columns(table: str) -> str:
    return ", ".join(
        f"CAST({_VALUES[table].get(name, 'NULL')} AS {DUCKDB.type(stored(type_))}) AS {DUCKDB.name(name)}"
        for name, type_ in schema.STORED_TABLES[table].items()
    )
