"""Applies the rules to a query, in their order."""

import itertools
from collections.abc import Callable, Sequence

from aiquery.planner.query import Query
from aiquery.planner.rules import (
    aliases,
    calls_last,
    hoist_calls,
    joins,
    outer_filters,
    outer_limit,
    products,
)
from aiquery.planner.select import Select
from aiquery.planner.syntax import Unsure, text

Rule = Callable[[Query, Select], None]
"""Changes one SELECT, and adds its name to `query.rules`. In doubt it raises Unsure, before it changes anything."""
Walk = Callable[[Query, list[Rule]], Query]
"""Gives each SELECT to some rules in turn, and decides what follows from a doubt."""


def _if_refused(query: Query, rules: list[Rule]) -> Query:
    """For a query that the engine refuses as it is. These rules add subqueries, so the text is parsed again."""
    if not query.is_refused:
        return query
    for select, rule in itertools.product(query.selects, rules):
        with query.if_sure():
            rule(query, select)
    return query.parsed_again()


def _as_a_precondition(query: Query, rules: list[Rule]) -> Query:
    """Later rules rely on these, so they never see a SELECT that is in doubt here."""
    for select in query.selects:
        with query.if_sure(drop=select):
            for rule in rules:
                rule(query, select)
    return query


def _from_the_outside_in(query: Query, rules: list[Rule]) -> Query:
    """What a SELECT is given by the one that reads it, it can pass on."""
    for select, rule in itertools.product(reversed(query.selects), rules):
        with query.if_sure():
            rule(query, select)
    return query


def _from_the_inside_out(query: Query, rules: list[Rule]) -> Query:
    """Writes each SELECT's new text, which holds that of its subqueries. These rules set `Select.rewritten`."""
    for select in query.selects:
        sql = None
        with query.if_sure():
            _check_copies_are_equal(query, select)
            for rule in rules if query.calls.within(*select.expressions) else ():
                rule(query, select)
            if select.rewritten and query.careful:
                query.describe(select.node, select.rewritten)
            sql = select.rewritten
        if not sql and select.changed:
            if select.copies(query.calls):
                raise Unsure("a call that is written twice cannot be made one")
            sql = select.sql(query.edits)
        if sql:
            query.replace_select(select, sql)
    return query


RULES: tuple[tuple[Walk, Rule], ...] = (
    (_if_refused, joins.call_before_the_join),
    (_as_a_precondition, aliases.write_out_aliases),
    (_from_the_outside_in, outer_filters.outer_filter_first),
    (_from_the_outside_in, outer_limit.outer_limit_first),
    (_from_the_inside_out, calls_last.calls_last),
    (_from_the_inside_out, hoist_calls.hoist_calls),
    (_from_the_inside_out, products.store_before_a_product),
)


def rewritten(query: Query, rules: Sequence[tuple[Walk, Rule]] = RULES) -> Query:
    """The query with the rules' edits. Neighbours in `rules` that name the same walk share one."""
    for walk, entries in itertools.groupby(rules, lambda entry: entry[0]):
        query = walk(query, [rule for _, rule in entries])
    return query


def _check_copies_are_equal(query: Query, select: Select) -> None:
    """A call that is written twice is one call only if no function in its arguments is random."""
    unknown = query.calls.unknown_functions(
        node for call in select.copies(query.calls) for node in call.dfs()
    )
    if items := ", ".join(query.dialect.refuses_random.format(text(function)) for function in unknown):
        try:
            query.describe(select.node, f"SELECT {items} {select.from_clause(query.edits)}")
        except Unsure:
            raise Unsure("a call is written twice, with a function that may be random") from None
