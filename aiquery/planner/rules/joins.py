"""Takes calls out of join conditions, where Spark refuses a per-row call.

A call on the columns of one table is made once for each of its rows. Any other is made for each pair.
"""

from collections.abc import Hashable

from sqlglot import exp

from aiquery.planner.blocks import Block, is_star, subquery
from aiquery.planner.query import Query
from aiquery.planner.syntax import Node, Unsure, operands, replace, span_of, text

RULE = "call before the join"


def move_calls(query: Query, block: Block) -> None:
    calls = query.calls
    joins = [join for join in block.joins if join.args.get("on") and calls.within(join.args["on"])]
    if not joins:
        return
    keys = block.keys(calls)
    edits, where = dict(query.edits), list(block.where)
    added: dict[int, dict[Hashable, tuple[str, Node]]] = {}
    for join in joins:
        for condition in operands(join.args["on"], exp.And):
            outermost = [n for n in condition.dfs(prune=calls.is_call) if calls.is_call(n)]
            owners = [_owner(query, block, call) for call in outermost]
            if None in owners:
                if (
                    join.side
                    or join.kind not in ("", "INNER")
                    or any(other.side in ("RIGHT", "FULL") for other in block.joins)
                ):
                    raise Unsure("a call in an outer join's condition uses both tables")
                where.append(query.parse_expression(text(condition, query.edits)))
                edits[span_of(condition)] = "true"
                continue
            for call, owner in zip(outermost, owners, strict=True):
                answers = added.setdefault(owner or 0, {})
                name, _ = answers.setdefault(keys[id(call)], (query.fresh("answer"), call))
                replace(edits, call, name)

    for number, answers in added.items():
        table = block.tables[number]
        columns = ", ".join(f"{text(call)} AS {name}" for name, call in answers.values())
        alias = query.quoted(table.alias_or_name or query.fresh("table"))
        edits[span_of(table)] = (
            f"{subquery(f'SELECT *, {columns} FROM {text(table, query.edits)}')} AS {alias}"
        )
        padded = any(join.side in ("RIGHT", "FULL") for join in block.joins) or block.sources[
            number
        ].args.get("side")
        for copy in calls.within(*block.expressions):
            if keys[id(copy)] in answers:
                # A padded row has no answer, and the copy would make no call for it only if its request is NULL.
                requests = [
                    node for p, node in calls.arguments(copy).items() if p.required and not p.constant
                ]
                if padded and not any(isinstance(node, exp.Column) for node in requests):
                    raise Unsure("a call in an outer join's condition is written again after the join")
                replace(edits, copy, answers[keys[id(copy)]][0])
    for star in filter(is_star, block.items):
        qualifier = star.table.lower() if isinstance(star, exp.Column) else None
        names = [
            name
            for number, answers in added.items()
            if qualifier in (None, block.tables[number].alias_or_name.lower())
            and block.sources[number].args.get("kind") not in ("SEMI", "ANTI")
            for name, _ in answers.values()
        ]
        if names:
            edits[span_of(star)] = f"{text(star)} EXCEPT ({', '.join(names)})"
    block.where = where
    query.edits[block.span] = block.sql(edits)
    query.rules.append(RULE)


def _owner(query: Query, block: Block, call: Node) -> int | None:
    """The number of the one table whose columns the call uses."""
    aliases = [table.alias_or_name.lower() for table in block.tables]
    owners = set()
    for column in call.find_all(exp.Column):
        name = column.parts[0].name.lower()
        if column.table and name in aliases:
            owners.add(aliases.index(name))
            continue
        for number, table in enumerate(block.tables):
            if name in map(
                str.lower, query.describe(block.select, f"SELECT * FROM {text(table, query.edits)}")
            ):
                owners.add(number)
    return owners.pop() if len(owners) == 1 else None
