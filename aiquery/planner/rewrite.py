"""Applies the rules to a query, in their order."""

import contextlib
from collections import Counter

from aiquery.planner import demand
from aiquery.planner.blocks import Block, with_names
from aiquery.planner.query import Query
from aiquery.planner.rules import aliases, calls_last, joins, layers, outer_filters, outer_limit, products
from aiquery.planner.syntax import Node, Span, Unsure, text


def without_calls_in_joins(query: Query) -> str:
    for block in query.blocks:
        with query.if_sure():
            joins.move_calls(query, block)
    return query.sql()


def rewritten(query: Query) -> str:
    for block in query.blocks:
        with query.if_sure(drop=block):
            aliases.write_out(query, block)
    for block in reversed(query.blocks):
        for rule in (outer_filters, outer_limit):
            with query.if_sure():
                rule.push_down(query, block)
    for block in query.blocks:
        sql = None
        with query.if_sure():
            sql = _bound(query, block, _planned(query, block))
        if not sql and block.changed:
            if _copies(query, block):
                raise Unsure("a call that is written twice cannot be made one")
            sql = block.sql(query.edits)
        if sql:
            query.edits[block.span] = named_as_before(query, block, sql)
    return query.sql()


def _bound(query: Query, block: Block, sql: str | None) -> str | None:
    if sql and query.careful:
        query.describe(block.select, sql)
    return sql


def named_as_before(query: Query, block: Block, sql: str) -> str:
    """The engine has its own spelling for a column without an alias."""
    if block.select is not query.tree and query.reads_names:
        with contextlib.suppress(Unsure):  # it may refuse a call's place
            return with_names(sql, query.describe(block.select, block.span.text()), query.source.dialect)
    return sql


def _copies(query: Query, block: Block) -> list[Node]:
    keys = block.keys(query.calls)
    counts = Counter(keys.values())
    return [call for call in query.calls.within(*block.expressions) if counts[keys[id(call)]] > 1]


def _check_not_random(query: Query, block: Block) -> None:
    """Copies are one call only if their arguments are equal."""
    unknown = query.calls.unknown_functions(node for call in _copies(query, block) for node in call.dfs())
    probe = "try({})" if query.on_duckdb else "count({})"  # where each engine refuses a random function
    if items := ", ".join(probe.format(text(function)) for function in unknown):
        try:
            query.describe(block.select, f"SELECT {items} {block.rows(query.edits, [])[0]}")
        except Unsure:
            raise Unsure("a call is written twice, with a function that may be random") from None


def _planned(query: Query, block: Block) -> str | None:
    if not query.calls.within(*block.expressions):
        return None
    _check_not_random(query, block)
    wanted = demand.of_output(query, block.select)
    split = None
    with query.if_sure():
        split = calls_last.split(query, block)
    if split:
        inner = _layered(query, split.inner, wanted, query.edits) or split.inner.sql(query.edits)
        hole = {split.hole: split.wrap(inner)}
        sql: str | None = _layered(query, split.outer, wanted, hole) or split.outer.sql(hole)
    else:
        sql = _layered(query, block, wanted, query.edits)
    if sql and not query.on_duckdb and not wanted.limited:
        return products.stored(query, block, sql)
    return sql


def _layered(query: Query, block: Block, wanted: demand.Demand, edits: dict[Span, str]) -> str | None:
    """Without copies to be made one, a half of a split SELECT can do without its layers."""
    with contextlib.nullcontext() if _copies(query, block) else query.if_sure():
        return layers.layered(query, block, demand.of_input(query, block, wanted), edits)
    return None
