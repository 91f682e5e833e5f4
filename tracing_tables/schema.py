"""The columns of every table and view, declared once for both engines.

A type is a Spark type name, a dict for a struct, or a list of one type for an array.
Files hold VARIANT as JSON text, because no library writes nested VARIANT that both engines read.
"""

from typing import TypeAlias

Type: TypeAlias = "str | list[Type] | Columns"
Columns: TypeAlias = dict[str, Type]

STRING, INT, BIGINT, DOUBLE, BOOLEAN = "STRING", "INT", "BIGINT", "DOUBLE", "BOOLEAN"
DATE, TIMESTAMP, VARIANT, STRING_MAP = "DATE", "TIMESTAMP", "VARIANT", "MAP<STRING,STRING>"
MILLISECONDS = "DECIMAL(30,9)"


def all_of(type_: Type, names: str) -> Columns:
    """Columns of one type, from their names with spaces between them."""
    return dict.fromkeys(names.split(), type_)


_ATTRIBUTES: Columns = {"attributes": VARIANT, "dropped_attributes_count": INT}
_RECORD: Columns = {"record_id": STRING, "time": TIMESTAMP, "date": DATE, "service_name": STRING}
_ORIGIN: Columns = {
    "resource": _ATTRIBUTES,
    "resource_schema_url": STRING,
    "instrumentation_scope": {"name": STRING, "version": STRING, **_ATTRIBUTES},
}

SPAN: Columns = {
    **all_of(STRING, "trace_id span_id trace_state parent_span_id"),
    "flags": INT,
    **all_of(STRING, "name kind"),
    **all_of(BIGINT, "start_time_unix_nano end_time_unix_nano"),
    **_ATTRIBUTES,
    "events": [{"time_unix_nano": BIGINT, "name": STRING, **_ATTRIBUTES}],
    "dropped_events_count": INT,
    "links": [{**all_of(STRING, "trace_id span_id trace_state"), **_ATTRIBUTES, "flags": INT}],
    "dropped_links_count": INT,
    "status": all_of(STRING, "message code"),
    **_ORIGIN,
    "span_schema_url": STRING,
}

_LOG: Columns = {
    **all_of(STRING, "event_name trace_id span_id"),
    **all_of(BIGINT, "time_unix_nano observed_time_unix_nano"),
    **all_of(STRING, "severity_number severity_text"),
    "body": VARIANT,
    **_ATTRIBUTES,
    "flags": INT,
    **_ORIGIN,
    "log_schema_url": STRING,
}

_EXEMPLARS: Type = [
    {
        "time_unix_nano": BIGINT,
        "value": DOUBLE,
        **all_of(STRING, "span_id trace_id"),
        "filtered_attributes": VARIANT,
    }
]
_POINT: Columns = {"exemplars": _EXEMPLARS, "attributes": VARIANT, "flags": INT}
_TOTALS: Columns = {"count": BIGINT, "sum": DOUBLE}
_METRIC: Columns = {
    **all_of(BIGINT, "start_time_unix_nano time_unix_nano"),
    **all_of(STRING, "name description unit metric_type"),
    "gauge": {"value": DOUBLE, **_POINT},
    "sum": {"value": DOUBLE, **_POINT, "aggregation_temporality": STRING, "is_monotonic": BOOLEAN},
    "histogram": {
        **_TOTALS,
        "bucket_counts": [BIGINT],
        "explicit_bounds": [DOUBLE],
        **_POINT,
        **all_of(DOUBLE, "min max"),
        "aggregation_temporality": STRING,
    },
    "exponential_histogram": {
        "attributes": VARIANT,
        **_TOTALS,
        "scale": INT,
        "zero_count": BIGINT,
        **all_of({"offset": INT, "bucket_counts": [BIGINT]}, "positive_bucket negative_bucket"),
        "flags": INT,
        "exemplars": _EXEMPLARS,
        **all_of(DOUBLE, "min max zero_threshold"),
        "aggregation_temporality": STRING,
    },
    "summary": {
        **_TOTALS,
        "quantile_values": [all_of(DOUBLE, "quantile value")],
        "attributes": VARIANT,
        "flags": INT,
    },
    "metadata": VARIANT,
    **_ORIGIN,
    "metric_schema_url": STRING,
}

_ANNOTATION: Columns = {
    **all_of(STRING, "annotation_id target_type target_id annotation_type name"),
    "value": VARIANT,
    "comment": STRING,
    "metadata": VARIANT,
    "created_at": TIMESTAMP,
    "created_by": STRING,
    "updated_at": TIMESTAMP,
    "updated_by": STRING,
    "deleted_at": TIMESTAMP,
    "deleted_by": STRING,
}

SPANS, LOGS, METRICS, ANNOTATIONS = "otel_spans", "otel_logs", "otel_metrics", "otel_annotations"
TABLES: dict[str, Columns] = {
    SPANS: _RECORD | SPAN,
    LOGS: _RECORD | _LOG,
    METRICS: _RECORD | _METRIC,
    ANNOTATIONS: _ANNOTATION,
}
# Two annotations can share a microsecond, so the files keep a finer time to tell which is the newer.
STORED_TABLES: dict[str, Columns] = TABLES | {ANNOTATIONS: _ANNOTATION | {"updated_unix_nano": BIGINT}}

SERIALIZED_VALUE = all_of(STRING, "serialization_format value stack_trace")
ASSESSMENT: Columns = {
    **all_of(STRING, "assessment_id trace_id assessment_name"),
    "source": all_of(STRING, "source_id source_type"),
    **all_of(TIMESTAMP, "create_time last_update_time"),
    "expectation": {"value": STRING, "serialized_value": SERIALIZED_VALUE},
    "feedback": {"value": STRING, "error": all_of(STRING, "error_code error_message stack_trace")},
    "rationale": STRING,
    "metadata": STRING_MAP,
    **all_of(STRING, "span_id overrides valid"),
}

TRACE_METADATA: Columns = {
    **all_of(STRING, "trace_id client_request_id"),
    "tags": STRING_MAP,
    "trace_metadata": VARIANT,
    "assessments": [ASSESSMENT],
}

TRACE_UNIFIED: Columns = {
    **all_of(STRING, "trace_id client_request_id"),
    "request_time": TIMESTAMP,
    "state": STRING,
    "execution_duration_ms": MILLISECONDS,
    **all_of(STRING, "request response"),
    "trace_metadata": VARIANT,
    "tags": STRING_MAP,
    "spans": [SPAN],
    "assessments": [ASSESSMENT],
}
