"""Tells each call which row it has, so that a row keeps its own answer wherever and whenever it is evaluated.

    SELECT id, ai_query('bot', q) FROM t
    SELECT id, ai_query('bot', q, _row => hash(0, id, q)) FROM t

The number is the call's, and is the same for its copies. Rows that agree in all columns which the SELECT reads
cannot be told apart in its result either.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable

from sqlglot import exp

from aiquery.planner.answers import Answers
from aiquery.planner.calls import BINDS_NAMES, enclosing, is_aggregate, is_inside
from aiquery.planner.grouping import calls_in_group_keys
from aiquery.planner.query import Query
from aiquery.planner.select import is_star
from aiquery.planner.syntax import (
    BindError,
    Node,
    Source,
    Unsure,
    find_piece,
    in_scope,
    piece_of,
    subquery,
    text,
    within_brackets,
)
from aiquery.udfs import LABEL

_MOST_ROWS_COMPARED = 1_000_000
_WITHOUT_THE_CHANGED_ROW = (exp.Select, exp.Returning, exp.From, exp.Table, exp.Values, exp.Unnest, exp.CTE)


def labelled(query: Query, with_outer_rows: bool = False) -> Source:
    """`with_outer_rows` has a correlated subquery's label hold the row that it is run for."""
    answers, sites = Answers(query), dict[Hashable, int]()
    for node in _selects_with_calls(query):
        with query.if_sure():
            _label_calls(
                query, answers, node, sites, _outer_columns(query, answers, node) if with_outer_rows else {}
            )
    for select in query.selects:
        query.replace_select(select, select.piece.text(query.edits))
    return query.source.edited(query.edits)


def labelled_statement(query: Query) -> Source:
    """For one that is no query. It is checked in parts: an EXPLAIN that failed would abort the user's transaction."""
    answers, sites = Answers(query), dict[Hashable, int]()
    for select in query.selects:
        _label_calls(query, answers, select.node, sites, {})
        query.replace_select(select, select.piece.text(query.edits))
        query.describe(select.node, query.edits[select.piece])
    if isinstance(query.tree, exp.Update | exp.Delete | exp.Merge):
        _label_changes(query, sites)
    return query.source.edited(query.edits)


def counts_of_repeats(query: Query) -> list[str]:
    """For each SELECT with calls, a query that gives 0 if no two of its rows have one label."""
    answers, checks = Answers(query), []
    for node in _selects_with_calls(query):
        if not (select := query.select_of(node)):
            raise Unsure("a SELECT cannot be run alone")
        label = query.dialect.row_hash(0, list(_columns(query, answers, node)))
        rows = f"SELECT {label} AS label {select.from_clause({})} LIMIT {_MOST_ROWS_COMPARED + 1}"
        count = f"count(*) - least(count(DISTINCT label), {_MOST_ROWS_COMPARED})"
        checks.append(query.standalone(node, f"SELECT {count} FROM {subquery(rows)}"))
    return checks


def _selects_with_calls(query: Query) -> list[exp.Select]:
    return list({id(node): node for call in query.all_calls if (node := call.parent_select)}.values())


def _label_calls(
    query: Query, answers: Answers, node: exp.Select, sites: dict[Hashable, int], outer: dict[str, str]
) -> None:
    calls, select = [call for call in query.all_calls if call.parent_select is node], query.select_of(node)
    known = select.keys(query.calls, without="failOnError") if select else {}
    keys = [known.get(id(call)) or query.calls.key(call, without="failOnError") for call in calls]
    on_groups, columns = _calls_on_groups(query, node, calls, keys), _columns(query, answers, node) | outer
    # A join's condition does not see every table, and Spark makes its call before the join.
    joining = {key: call for key, call in zip(keys, calls, strict=True) if _is_in_a_join(call)}

    for call, key in zip(calls, keys, strict=True):
        names = list(columns)
        if key in joining:
            tables = {column.table.lower() for column in joining[key].find_all(exp.Column)}
            names = [name for name, table in columns.items() if table and {table} == tables]
        # DuckDB makes one call of this for each column.
        names += [
            f"alias({text(n)})"
            for n in in_scope([call])
            if isinstance(n, exp.Columns) and not n.args.get("unpack")
        ]
        label = query.dialect.row_hash(sites.setdefault((id(node), key), len(sites)), names)
        # A group goes by one of its rows, whose answer it shares if WHERE has the call too.
        label = f"min({label})" if id(call) in on_groups and names else label
        query.add_argument(call, f"{LABEL} => {label}")


def _outer_columns(query: Query, answers: Answers, node: exp.Select) -> dict[str, str]:
    """Empty for a subquery that stands alone, which would otherwise be run for each outer row."""
    outer, around = node.parent_select, node.find_ancestor(exp.Subquery)
    if outer is None or around is None or query.select_of(node):
        return {}
    if isinstance(around.parent, exp.Lateral):
        lateral = piece_of(around.parent)
        whole = lateral._replace(start=lateral.tokens[1].start)
    else:
        whole = piece_of(around)
    try:
        query.describe(around, f"SELECT 1 FROM {subquery(within_brackets(whole).text())}")
    except BindError:
        return _columns(query, answers, outer) | _outer_columns(query, answers, outer)
    return {}


def _label_changes(query: Query, sites: dict[Hashable, int]) -> None:
    """The calls of an UPDATE, a DELETE or a MERGE. DuckDB evaluates each of a MERGE's clauses for every row."""
    calls = [call for call in query.all_calls if not call.find_ancestor(*_WITHOUT_THE_CHANGED_ROW)]
    keys = [query.calls.key(call, without="failOnError") for call in calls]
    of_new_rows = {key for call, key in zip(calls, keys, strict=True) if _is_of_a_new_row(call)}
    for call, key in zip(calls, keys, strict=True):
        when = call.find_ancestor(exp.When)
        columns = _changed_row(query, key in of_new_rows and not (when and when.args.get("source")))
        query.add_argument(
            call, f"{LABEL} => {query.dialect.row_hash(sites.setdefault(key, len(sites)), columns)}"
        )


def _is_of_a_new_row(call: Node) -> bool:
    when = call.find_ancestor(exp.When)
    return bool(when and not when.args.get("matched") and not when.args.get("source"))


def _changed_row(query: Query, is_new: bool) -> list[str]:
    """Without the columns that are set, or the same statement would find other rows the next time."""
    table = query.tree.args["using" if is_new else "this"]
    names = query.describe(query.tree, f"SELECT *{'' if is_new else ', rowid'} FROM {text(table)}")
    if not is_new:
        items = (item for update in query.tree.find_all(exp.Update) for item in update.expressions)
        assigned = {
            name.name.lower() for item in items if isinstance(item, exp.EQ) for name in item.this.dfs()
        }
        names = [name for name in names if name.lower() not in assigned]
    qualifier = f"{query.quote(table.alias_or_name)}." if table.alias_or_name else ""
    return [qualifier + query.quote(name) for name in names]


def _is_in_a_join(call: Node) -> bool:
    return is_inside(call, exp.Join, exp.From, exp.Lateral)


def _calls_on_groups(query: Query, node: exp.Select, calls: list[Node], keys: list[Hashable]) -> set[int]:
    """The `id` of each call that is made for a group, and not for each of its rows."""
    group = node.args.get("group")
    if not (group or node.args.get("having") or any(map(is_aggregate, in_scope(node.expressions)))):
        return set()
    select = query.select_of(node)
    if select is None:
        raise Unsure("the rows of a grouped SELECT cannot be labelled")
    in_keys = calls_in_group_keys(query, select)
    grouped_by = {key for call, key in zip(calls, keys, strict=True) if id(call) in in_keys}
    return {
        id(call)
        for call, key in zip(calls, keys, strict=True)
        if key not in grouped_by
        and not _is_in_a_join(call)
        and not any(isinstance(above, exp.Where) or is_aggregate(above) for above in enclosing(call))
    }


def _columns(query: Query, answers: Answers, node: exp.Select) -> dict[str, str]:
    """The columns that the SELECT reads, each with the table that it names. No answers: a call would wait for them."""
    found: dict[str, str] = {}
    aliases: set[str] = set()
    clauses = [node.args.get(name) for name in ("where", "group", "having", "qualify", "order")]
    for root in [*node.expressions, *filter(None, clauses)]:
        for column in in_scope([root]):
            if not isinstance(column, exp.Column) or is_star(column) or not find_piece(column):
                continue
            is_hidden = is_inside(column, exp.Star, *BINDS_NAMES)
            may_be_output = column.parts[0].name.lower() in aliases or (
                isinstance(root, exp.Order) and not column.table and bool(node.args.get("joins"))
            )
            if not (is_hidden or may_be_output or answers.affect(column)):
                found[text(column)] = column.table.lower()
        aliases.add(root.alias.lower())
    if any(map(is_star, node.expressions)):
        found |= _all_columns(query, answers, node)
    return found


def _all_columns(query: Query, answers: Answers, node: exp.Select) -> dict[str, str]:
    clauses = (
        clause for clause in node.iter_expressions() if clause.arg_key in ("from_", "joins", "laterals")
    )
    sources = sorted(clauses, key=lambda clause: piece_of(clause).start)
    tables = [source.this.alias_or_name for source in sources] if len(sources) > 1 else [""]
    found: dict[str, str] = {}
    for table in tables:
        qualifier = f"{query.quote(table)}." if table else ""
        with contextlib.suppress(Unsure):
            names = query.describe(node, f"SELECT {qualifier}* {' '.join(map(text, sources))}")
            counts = Counter(map(str.lower, names))
            usable = (
                name for name in names if counts[name.lower()] == 1 and name.lower() not in answers.names
            )
            found |= {qualifier + query.quote(name): table.lower() for name in usable if "(" not in name}
    return found
