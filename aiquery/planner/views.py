"""Writes out the views and macros that hold calls, so that these are planned and kept like any other.

SELECT * FROM v WHERE id < 5
SELECT * FROM (SELECT id, ai_query('bot', q) AS r FROM t) AS v WHERE id < 5
"""

import functools
import re

from sqlglot import exp

from aiquery.planner.calls import BINDS_NAMES, Calls, is_inside, split_arguments
from aiquery.planner.query import cte_of
from aiquery.planner.syntax import Node, Piece, Source, Unsure, find_piece, piece_of, subquery, text
from aiquery.planner.tokens import find_query
from aiquery.udfs import Definition, Dialect, Engine

_DEEPEST = 32


def written_out(engine: Engine, source: Source, calls: Calls) -> Source:
    """Also those that are random or read the clock, so that `repeatable.py` sees that."""
    ours = {f"{name}(" for name in calls.signatures}
    definitions = {
        name: d for name, d in engine.definitions().items() if name not in ours and name[:2] != "__"
    }
    holding = _holding_calls(definitions, ours, source.dialect.unsteady)
    for _ in range(_DEEPEST):
        tree = source.parse()
        ctes = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
        edits: dict[Piece, str] = {}
        for node in tree.find_all(exp.Table, exp.Anonymous):
            name = node.name.lower() + "(" * isinstance(node, exp.Anonymous)
            # Written out, its tables would be taken for the query's own CTEs of the same names.
            if name in holding and not ctes & _words(definitions[name].sql):
                edits |= (_view if isinstance(node, exp.Table) else _macro)(
                    node, definitions[name], source.dialect
                )
        if not edits:
            return source
        source = source.edited(edits)
    raise Unsure("its views are nested too deeply")


def _holding_calls(
    definitions: dict[str, Definition], ours: set[str], unsteady: re.Pattern[str] | None
) -> set[str]:
    holding = ours | {name for name, found in definitions.items() if unsteady and unsteady.search(found.sql)}
    known = 0
    while known < len(holding):
        known = len(holding)
        holding |= {name for name, definition in definitions.items() if holding & _words(definition.sql)}
    return holding - ours


@functools.lru_cache(maxsize=1024)
def _words(sql: str) -> set[str]:
    """The names that it may use. A function's has its bracket."""
    names = re.findall(r'"((?:[^"]|"")+)"(\(?)|(\w+)(\(?)', sql.lower())
    return {"".join(parts).replace('""', '"') for parts in names}


def _view(table: Node, view: Definition, dialect: Dialect) -> dict[Piece, str]:
    assert isinstance(table, exp.Table)
    if cte_of(table) or table.catalog or table.db.lower() not in ("", view.schema.lower()):
        return {}
    found = find_query(Source(view.sql, dialect))
    sql = subquery(found.query.text)
    if columns := re.search(r"\(.*\)(?=\s+AS\s*$)", found.before, re.DOTALL):
        sql = subquery(f"SELECT * FROM {sql} AS __view{columns[0]}")
    name = piece_of(table)._replace(end=table.this.meta["end"] + 1)
    return {name: sql if table.alias else f"{sql} AS {dialect.quote(table.name)}"}


def _macro(call: Node, macro: Definition, dialect: Dialect) -> dict[Piece, str]:
    """Not one that relies on a default, since DuckDB does not show those."""
    parameters = [name.lower() for name in macro.parameters or ()]
    positional, named = split_arguments(call)
    given = dict(zip(parameters, positional, strict=False)) | {name.lower(): value for name, value in named}
    if given.keys() != set(parameters) or isinstance(call.parent, exp.Dot) or not find_piece(call):
        return {}
    types = dict(zip(parameters, macro.types or (), strict=False))
    table = call.parent if isinstance(call.parent, exp.Table) else None
    body = Source(macro.sql if table else f"SELECT {macro.sql}", dialect)
    edits, tree = {}, body.parse()
    for column in tree.find_all(exp.Column):
        name, *fields = (part.name for part in column.parts)
        if (name := name.lower()) in given:
            is_nested = table or column.parent_select is not tree
            if (is_nested or is_inside(column, *BINDS_NAMES)) and _may_be_captured(given[name], macro):
                return {}
            argument, kind = text(given[name]), types.get(name)
            value = f"CAST({argument} AS {kind})" if kind else f"({argument})"
            is_item = table and isinstance(column.parent, exp.Select) and column.arg_key == "expressions"
            alias = f" AS {dialect.quote(column.name)}" if is_item else ""
            edits[piece_of(column)] = ".".join([value, *map(dialect.quote, fields)]) + alias
    sql = Piece(body, 0 if table else len("SELECT "), len(body.text)).text(edits)
    alias = f" AS {dialect.quote(call.name)}" if table and not table.alias else ""
    return {piece_of(call): subquery(sql) + alias if table else f"({sql})"}


def _may_be_captured(argument: Node, macro: Definition) -> bool:
    """Whether one of its columns could be taken for a column of the macro's own tables."""
    return any(
        not column.table or column.parts[0].name.lower() in _words(macro.sql)
        for column in argument.find_all(exp.Column)
    )
