"""Takes calls out of join conditions, for an engine that refuses a per-row call there."""

from collections.abc import Hashable

from sqlglot import exp

from aiquery.planner.query import Query
from aiquery.planner.select import Select, is_star
from aiquery.planner.syntax import Node, Unsure, operands, piece_of, replace, subquery, text

RULE = "call before the join"


def call_before_the_join(query: Query, select: Select) -> None:
    """A call on the columns of one table is made once for each of its rows. Any other goes to WHERE, for each pair.

    Before, on Spark:
        SELECT t.id FROM t JOIN u ON ai_query('bot', t.q) = u.said
    After:
        SELECT t.id FROM (SELECT *, ai_query('bot', t.q) AS __answer_1 FROM t) AS `t`
        JOIN u ON __answer_1 = u.said
    """
    calls = query.calls
    joins = [join for join in select.joins if join.args.get("on") and calls.within(join.args["on"])]
    if not joins or query.dialect.calls_anywhere:
        return
    may_pad_any = any(join.side in ("RIGHT", "FULL") for join in select.joins)
    keys = select.keys(calls)
    edits, where = dict(query.edits), list(select.where)
    added: dict[int, dict[Hashable, tuple[str, Node]]] = {}
    for join in joins:
        for condition in operands(join.args["on"], exp.And):
            outermost = [n for n in condition.dfs(prune=calls.is_call) if calls.is_call(n)]
            owners = [_owner(query, select, call) for call in outermost]
            if None in owners:
                if join.side or join.kind not in ("", "INNER") or may_pad_any:
                    raise Unsure("a call in an outer join's condition uses both tables")
                where.append(query.parse_expression(text(condition, query.edits)))
                edits[piece_of(condition)] = "true"
                continue
            for call, owner in zip(outermost, owners, strict=True):
                answers = added.setdefault(owner or 0, {})
                name, _ = answers.setdefault(keys[id(call)], (query.fresh("answer"), call))
                replace(edits, call, name)

    for number, answers in added.items():
        table = select.tables[number]
        columns = ", ".join(f"{text(call)} AS {name}" for name, call in answers.values())
        alias = query.quote(table.alias_or_name or query.fresh("table"))
        with_answers = f"SELECT *, {columns} FROM {text(table, query.edits)}"
        edits[piece_of(table)] = f"{subquery(with_answers)} AS {alias}"
        padded = may_pad_any or select.sources[number].args.get("side")
        for copy in calls.within(*select.expressions):
            if keys[id(copy)] in answers:
                # A padded row has no answer, and the copy would make no call for it only if its request is NULL.
                requests = [
                    node for p, node in calls.arguments(copy).items() if p.required and not p.constant
                ]
                if padded and not any(isinstance(node, exp.Column) for node in requests):
                    raise Unsure("a call in an outer join's condition is written again after the join")
                replace(edits, copy, answers[keys[id(copy)]][0])
    for star in filter(is_star, select.items):
        qualifier = star.table.lower() if isinstance(star, exp.Column) else None
        names = [
            name
            for number, answers in added.items()
            if qualifier in (None, select.tables[number].alias_or_name.lower())
            and select.sources[number].args.get("kind") not in ("SEMI", "ANTI")
            for name, _ in answers.values()
        ]
        if names:
            edits[piece_of(star)] = f"{text(star)} EXCEPT ({', '.join(names)})"
    select.where = where
    query.edits[select.piece] = select.sql(edits)
    query.rules.append(RULE)


def _owner(query: Query, select: Select, call: Node) -> int | None:
    """The number of the one table whose columns the call uses."""
    aliases = [table.alias_or_name.lower() for table in select.tables]
    owners = set()
    for column in call.find_all(exp.Column):
        name = column.parts[0].name.lower()
        if column.table and name in aliases:
            owners.add(aliases.index(name))
            continue
        for number, table in enumerate(select.tables):
            columns = query.describe(select.node, f"SELECT * FROM {text(table, query.edits)}")
            if name in map(str.lower, columns):
                owners.add(number)
    return owners.pop() if len(owners) == 1 else None
