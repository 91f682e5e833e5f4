"""On DuckDB, writes out the views and macros that hold calls, so that these are planned and kept like any other.

SELECT * FROM v WHERE id < 5
SELECT * FROM (SELECT id, ai_query('bot', q) AS r FROM t) AS v WHERE id < 5
"""

import functools
import re
from typing import NamedTuple

from sqlglot import exp

from aiquery.planner.blocks import subquery
from aiquery.planner.calls import BINDS_NAMES, Calls, enclosing
from aiquery.planner.query import cte_of
from aiquery.planner.session import Session
from aiquery.planner.statement import find_query
from aiquery.planner.steady import UNSTEADY
from aiquery.planner.syntax import Node, Source, Span, Unsure, place, quoted, span_of, text

_DEEPEST = 32
# A definition in another schema would find other tables under the same names.
_DEFINITIONS = """
    WITH named AS (
        SELECT database_name, schema_name, view_name AS name, sql, NULL AS parameters, NULL AS types
        FROM duckdb_views() WHERE NOT internal
        UNION ALL SELECT database_name, schema_name, table_name, NULL, NULL, NULL FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, function_name || '(', macro_definition, parameters,
            parameter_types
        FROM duckdb_functions() WHERE NOT internal AND macro_definition IS NOT NULL
    )
    SELECT lower(name), first(sql), first(parameters), first(types), first(schema_name) FROM named
    WHERE database_name = 'temp' OR (database_name = current_database() AND schema_name = current_schema())
    GROUP BY 1 HAVING count(*) = 1 AND first(sql) IS NOT NULL
"""


class _Definition(NamedTuple):
    sql: str
    parameters: list[str] | None
    types: list[str | None] | None
    schema: str


def has_unsteady_views(session: Session) -> bool:
    views = session.run("SELECT sql FROM duckdb_views() WHERE NOT internal", None).fetchall()
    return any(UNSTEADY.search(sql) for (sql,) in views)


def opened(session: Session, source: Source, calls: Calls) -> Source:
    """Also those that are random or read the clock, so that `steady.py` sees that."""
    rows = session.run(_DEFINITIONS, None).fetchall()
    ours = {f"{name}(" for name in calls.signatures}
    definitions = {name: _Definition(*rest) for name, *rest in rows if name not in ours and name[:2] != "__"}
    holding = _holding_calls(definitions, ours)
    for _ in range(_DEEPEST):
        tree = source.parse()
        ctes = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
        edits: dict[Span, str] = {}
        for node in tree.find_all(exp.Table, exp.Anonymous):
            name = node.name.lower() + "(" * isinstance(node, exp.Anonymous)
            # Written out, its tables would be taken for the query's own CTEs of the same names.
            if name in holding and not ctes & _words(definitions[name].sql):
                edits |= (_view if isinstance(node, exp.Table) else _macro)(node, definitions[name])
        if not edits:
            return source
        source = Source(Span(source, 0, len(source.text)).text(edits), source.dialect)
    raise Unsure("its views are nested too deeply")


def _holding_calls(definitions: dict[str, _Definition], ours: set[str]) -> set[str]:
    holding, known = ours | {name for name, found in definitions.items() if UNSTEADY.search(found.sql)}, 0
    while known < len(holding):
        known = len(holding)
        holding |= {name for name, definition in definitions.items() if holding & _words(definition.sql)}
    return holding - ours


@functools.lru_cache(maxsize=1024)
def _words(sql: str) -> set[str]:
    """The names that it may use. A function's has its bracket."""
    names = re.findall(r'"((?:[^"]|"")+)"(\(?)|(\w+)(\(?)', sql.lower())
    return {"".join(parts).replace('""', '"') for parts in names}


def _view(table: Node, view: _Definition) -> dict[Span, str]:
    assert isinstance(table, exp.Table)
    if cte_of(table) or table.catalog or table.db.lower() not in ("", view.schema.lower()):
        return {}
    statement = find_query(Source(view.sql, "duckdb"))
    sql = subquery(statement.query.text)
    if columns := re.search(r"\(.*\)(?=\s+AS\s*$)", statement.before, re.DOTALL):
        sql = subquery(f"SELECT * FROM {sql} AS __view{columns[0]}")
    name = span_of(table)._replace(end=table.this.meta["end"] + 1)
    return {name: sql if table.alias else f"{sql} AS {quoted(table.name, 'duckdb')}"}


def _macro(call: Node, macro: _Definition) -> dict[Span, str]:
    """Not one that relies on a default, since DuckDB does not show those."""
    parameters = [name.lower() for name in macro.parameters or ()]
    named = {
        a.name.lower(): a.expression for a in call.expressions if isinstance(a, exp.Kwarg | exp.PropertyEQ)
    }
    given = (
        dict(zip(parameters, call.expressions[: len(call.expressions) - len(named)], strict=False)) | named
    )
    if given.keys() != set(parameters) or isinstance(call.parent, exp.Dot) or not place(call):
        return {}
    types = dict(zip(parameters, macro.types or (), strict=False))
    table = call.parent if isinstance(call.parent, exp.Table) else None
    body = Source(macro.sql if table else f"SELECT {macro.sql}", "duckdb")
    edits, tree = {}, body.parse()
    for column in tree.find_all(exp.Column):
        name, *fields = (part.name for part in column.parts)
        if (name := name.lower()) in given:
            is_nested = table or column.parent_select is not tree
            if (is_nested or _is_in_a_lambda(column)) and _may_be_captured(given[name], macro):
                return {}
            value = (
                f"CAST({text(given[name])} AS {types[name]})" if types.get(name) else f"({text(given[name])})"
            )
            alias = (
                f" AS {quoted(column.name, 'duckdb')}" if table and column.arg_key == "expressions" else ""
            )
            is_item = isinstance(column.parent, exp.Select)
            edits[span_of(column)] = (
                ".".join([value, *(quoted(f, "duckdb") for f in fields)]) + alias * is_item
            )
    sql = Span(body, 0 if table else len("SELECT "), len(body.text)).text(edits)
    alias = f" AS {quoted(call.name, 'duckdb')}" if table and not table.alias else ""
    return {span_of(call): subquery(sql) + alias if table else f"({sql})"}


def _is_in_a_lambda(column: Node) -> bool:
    return any(isinstance(node, BINDS_NAMES) for node in enclosing(column))


def _may_be_captured(argument: Node, macro: _Definition) -> bool:
    """Whether one of its columns could be taken for a column of the macro's own tables."""
    return any(
        not column.table or column.parts[0].name.lower() in _words(macro.sql)
        for column in argument.find_all(exp.Column)
    )
