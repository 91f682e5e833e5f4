"""Stores the answers that go into a Cartesian product.

Spark computes each side's partitions again for every partition of the other. A shuffle keeps them.
"""

from sqlglot import exp

from aiquery.planner import demand
from aiquery.planner.query import Query
from aiquery.planner.select import Select
from aiquery.planner.syntax import Node, operands, subquery

RULE = "answers stored before a product"


def store_before_a_product(query: Query, select: Select) -> None:
    """For a SELECT that an earlier rule has rewritten. Not under a limit, since a shuffle computes every row.

    Before, on Spark:
        SELECT r FROM (SELECT ai_query('bot', q) AS r FROM t) a CROSS JOIN u
    After:
        SELECT r FROM (SELECT /*+ REPARTITION */ * FROM (SELECT ai_query('bot', q) AS r FROM t)) a CROSS JOIN u
    """
    hint = query.dialect.product_hint
    if not hint or not select.rewritten or demand.of_output(query, select.node).limited:
        return
    readers = map(query.select_of, query.downstream(select.node))
    if any(reader and _may_be_a_product(reader) for reader in readers):
        select.rewritten = f"SELECT {hint} * FROM {subquery(select.rewritten)}"
        query.rules.append(RULE)


def _may_be_a_product(select: Select) -> bool:
    return any(
        isinstance(join, exp.Join)
        and not (join.args.get("using") or join.method)
        and not any(map(_matches_columns, operands(join.args["on"], exp.And) if join.args.get("on") else []))
        for join in select.sources
    )


def _matches_columns(condition: Node) -> bool:
    sides = [condition.this, condition.expression] if isinstance(condition, exp.EQ | exp.NullSafeEQ) else []
    return bool(sides) and all(side.find(exp.Column) for side in sides)
