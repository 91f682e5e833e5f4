"""The queries behind the names that users see, over the stored files."""

from dataclasses import dataclass

from tracing_tables import schema
from tracing_tables.dialects import Dialect, null, stored
from tracing_tables.folders import Folders
from tracing_tables.schema import BIGINT, DOUBLE, INT, STRING, Columns, Type

# Set on the views that we create, so that we replace no other.
VIEW_COMMENT = "aiquery trace table"


@dataclass(frozen=True)
class View:
    name: str
    columns: Columns
    query: str


def views(sql: Dialect, folders: Folders) -> list[View]:
    """The four tables and the two views of a destination."""
    sources = {table: (columns, sql.files(folders.table(table))) for table, columns in schema.TABLES.items()}
    metadata = _trace_metadata(sql, sources[schema.ANNOTATIONS][1])
    sources["trace_metadata"] = schema.TRACE_METADATA, metadata
    sources["trace_unified"] = schema.TRACE_UNIFIED, _trace_unified(sql, sources[schema.SPANS][1], metadata)
    return [
        View(folders.table(suffix).name, columns, _select(sql, columns, source))
        for suffix, (columns, source) in sources.items()
    ]


def calls_query(sql: Dialect, folders: Folders) -> str:
    """One flat row for each span that is the root of a call."""

    def attribute(name: str, type_: str = STRING) -> str:
        return f"TRY_CAST({sql.text('attributes', f'aiquery.{name}')} AS {type_}) AS {name}"

    return f"""
        SELECT * FROM (
            SELECT {attribute("run")}, {attribute("row_key")}, {attribute("endpoint")}, {attribute("status")},
                {attribute("attempts", INT)},
                (end_time_unix_nano - start_time_unix_nano) / 1e6 AS latency_ms,
                {attribute("input_tokens", BIGINT)}, {attribute("output_tokens", BIGINT)},
                {attribute("cost", DOUBLE)},
                CASE WHEN s.status.code = 'STATUS_CODE_ERROR' THEN s.status.message END AS error,
                trace_id, s.time, {attribute("cached_tokens", BIGINT)}
            FROM {sql.files(folders.table(schema.SPANS))} AS s
            WHERE contains(attributes, '"aiquery.run"')
        ) WHERE run IS NOT NULL"""


def _select(sql: Dialect, columns: Columns, source: str) -> str:
    items = (
        f"{_with_variants(sql, f't.{sql.name(name)}', type_)} AS {sql.name(name)}"
        for name, type_ in columns.items()
    )
    return f"SELECT {', '.join(items)} FROM {source} AS t"


def _with_variants(sql: Dialect, value: str, type_: Type, depth: int = 0) -> str:
    """`value` with its JSON text parsed, wherever `type_` has a VARIANT."""
    if stored(type_) == type_:
        return value
    if isinstance(type_, list):
        item = f"item{depth}"
        return sql.each(value, item, _with_variants(sql, item, type_[0], depth + 1))
    if isinstance(type_, dict):
        fields = {k: _with_variants(sql, f"{value}.{sql.name(k)}", t, depth) for k, t in type_.items()}
        return f"CASE WHEN {value} IS NOT NULL THEN {sql.struct(fields)} END"
    return sql.variant(value)


def _sorted_list(sql: Dialect, item: str, order: str, condition: str = "true") -> str:
    """An aggregate of `item` in the order of `order`. Spark cannot order within `collect_list`."""
    pairs = f"{sql.collect}({sql.struct({'position': order, 'item': item})}) FILTER (WHERE {condition})"
    return sql.each(f"{sql.sort}({pairs})", "pair", "pair.item")


def _assessment(sql: Dialect) -> str:
    def noted(key: str) -> str:
        return sql.text("metadata", f"assessment.{key}")

    def when(condition: str, **fields: str) -> str:
        return f"CASE WHEN {condition} THEN {sql.struct(fields)} END"

    no_text, value = null(sql, STRING), sql.text("value")
    error = when(
        f"{noted('error_message')} IS NOT NULL",
        error_code=noted("error_code"),
        error_message=noted("error_message"),
        stack_trace=no_text,
    )
    return sql.struct(
        {
            "assessment_id": "annotation_id",
            "trace_id": "trace_id",
            "assessment_name": "name",
            "source": sql.struct({"source_id": "created_by", "source_type": noted("source_type")}),
            "create_time": "first_created_at",
            "last_update_time": "updated_at",
            "expectation": when(
                "annotation_type = 'EXPECTATION'",
                value=value,
                serialized_value=null(sql, schema.SERIALIZED_VALUE),
            ),
            "feedback": when("annotation_type = 'FEEDBACK'", value=value, error=error),
            "rationale": "comment",
            "metadata": "metadata",
            "span_id": "nullif(split_part(target_id, ':', 2), '')",
            "overrides": no_text,
            "valid": "'true'",
        }
    )


def _trace_metadata(sql: Dialect, annotations: str) -> str:
    # A map cannot be sorted, so an assessment's metadata stays text until the list is in order.
    assessments = sql.each(
        _sorted_list(
            sql, _assessment(sql), "updated_unix_nano", "annotation_type IN ('FEEDBACK', 'EXPECTATION')"
        ),
        "a",
        sql.struct({k: f"a.{k}" for k in schema.ASSESSMENT} | {"metadata": sql.string_map("a.metadata")}),
    )
    tag = sql.struct({"key": "name", "value": sql.text("value")})
    tags = _sorted_list(sql, tag, "name", "annotation_type = 'TAG' AND target_type = 'TRACE'")
    return f"""(
        SELECT *, {sql.text("trace_metadata", "client_request_id")} AS client_request_id FROM (
            SELECT trace_id,
                max_by(value, updated_unix_nano) FILTER (WHERE annotation_type = 'METADATA')
                    AS trace_metadata,
                map_from_entries(coalesce({tags}, {sql.empty_list})) AS tags,
                coalesce({assessments}, {sql.empty_list}) AS assessments
            FROM (
                SELECT *, row_number() OVER versions AS age,
                    min(created_at) OVER (PARTITION BY trace_id, subject) AS first_created_at
                FROM (
                    SELECT *, split_part(target_id, ':', 1) AS trace_id,
                        CASE WHEN annotation_type = 'TAG' THEN target_id || ':' || name
                            ELSE annotation_id END AS subject
                    FROM {annotations}
                )
                WINDOW versions AS (PARTITION BY trace_id, subject ORDER BY updated_unix_nano DESC)
            )
            WHERE age = 1 AND deleted_at IS NULL
            GROUP BY trace_id
        )
    )"""


def _trace_unified(sql: Dialect, spans: str, metadata: str) -> str:
    # A top span has no parent in the table. A caller's trace has one for each call that joined it.
    top = "FILTER (WHERE parent.span_id IS NULL)"
    span = sql.struct({name: f"s.{name}" for name in schema.SPAN})
    return f"""(
        SELECT traces.*, m.client_request_id, m.trace_metadata,
            {sql.text("first_attributes", "mlflow.spanInputs")} AS request,
            {sql.text("first_attributes", "mlflow.spanOutputs")} AS response,
            coalesce(m.tags, map()) AS tags, coalesce(m.assessments, {sql.empty_list}) AS assessments
        FROM (
            SELECT s.trace_id, min(s.time) {top} AS request_time,
                CASE WHEN bool_or(s.status.code = 'STATUS_CODE_ERROR') {top} THEN 'ERROR' ELSE 'OK' END
                    AS state,
                CAST(CAST(max(s.end_time_unix_nano) {top} - min(s.start_time_unix_nano) {top}
                    AS DECIMAL(20, 0)) * 0.000001 AS {schema.MILLISECONDS}) AS execution_duration_ms,
                min_by(s.attributes, s.record_id) {top} AS first_attributes,
                {_sorted_list(sql, span, "s.record_id")} AS spans
            FROM {spans} AS s
            LEFT JOIN (SELECT DISTINCT trace_id, span_id FROM {spans}) AS parent
                ON parent.trace_id = s.trace_id AND parent.span_id = s.parent_span_id
            GROUP BY s.trace_id
        ) AS traces
        LEFT JOIN {metadata} AS m ON m.trace_id = traces.trace_id
    )"""


def name_taken(name: str) -> ValueError:
    return ValueError(
        f"{name} already exists, and is not a trace table of ours. Choose another trace destination."
    )
