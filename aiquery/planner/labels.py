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

from aiquery.planner.blocks import is_star, subquery
from aiquery.planner.bounds import follow_answers
from aiquery.planner.calls import BINDS_NAMES, enclosing, is_aggregate
from aiquery.planner.query import Query
from aiquery.planner.rewrite import named_as_before
from aiquery.planner.rules.calls_last import items_used_by
from aiquery.planner.session import Refused
from aiquery.planner.syntax import Node, Span, Unsure, in_scope, place, span_of, text, within_brackets
from aiquery.udfs import LABEL

_MOST_ROWS_COMPARED = 1_000_000
_WITHOUT_THE_CHANGED_ROW = (exp.Select, exp.Returning, exp.From, exp.Table, exp.Values, exp.Unnest, exp.CTE)


def labelled(query: Query, with_outer_rows: bool = False) -> str:
    """`with_outer_rows` has a correlated subquery's label hold the row that it is run for."""
    follow_answers(query)
    sites: dict[Hashable, int] = {}
    for select in _selects(query):
        with query.if_sure():
            _label_calls(query, select, sites, _outer_columns(query, select) if with_outer_rows else {})
    for block in query.blocks:
        query.edits[block.span] = named_as_before(query, block, block.span.text(query.edits))
    return query.sql()


def labelled_statement(query: Query) -> str:
    """For one that is no query. It is checked in parts: an EXPLAIN that failed would abort the user's transaction."""
    follow_answers(query)
    sites: dict[Hashable, int] = {}
    for block in query.blocks:
        _label_calls(query, block.select, sites, {})
        query.edits[block.span] = sql = named_as_before(query, block, block.span.text(query.edits))
        query.describe(block.select, sql)
    if isinstance(query.tree, exp.Update | exp.Delete | exp.Merge):
        _label_changes(query, sites)
    return query.sql()


def counts_of_repeats(query: Query) -> list[str]:
    """For each SELECT with calls, a query that gives 0 if no two of its rows have one label."""
    follow_answers(query)
    checks = []
    for select in _selects(query):
        if not (block := query.block_of(select)):
            raise Unsure("a SELECT cannot be run alone")
        label = _label(query, 0, list(_columns(query, select)))
        rows = f"SELECT {label} AS label {block.rows({}, [])[0]} LIMIT {_MOST_ROWS_COMPARED + 1}"
        count = f"count(*) - least(count(DISTINCT label), {_MOST_ROWS_COMPARED})"
        checks.append(query.standalone(select, f"SELECT {count} FROM {subquery(rows)}"))
    return checks


def _selects(query: Query) -> list[exp.Select]:
    return list({id(select): select for call in query.all_calls if (select := call.parent_select)}.values())


def _label(query: Query, site: int, names: list[str]) -> str:
    values = names if query.on_duckdb else [f"CAST({name} AS STRING)" for name in names]
    return f"{'hash' if query.on_duckdb else 'xxhash64'}({', '.join([str(site), *values])})"


def _add_argument(query: Query, call: Node, argument: str) -> None:
    source, _, end = span_of(call)
    after_arguments = max(span_of(node).end for node in query.calls.arguments(call).values())
    query.edits[Span(source, after_arguments, end)] = f", {argument})"


def _label_calls(query: Query, select: exp.Select, sites: dict[Hashable, int], outer: dict[str, str]) -> None:
    calls, block = [call for call in query.all_calls if call.parent_select is select], query.block_of(select)
    known = block.keys(query.calls, without="failOnError") if block else {}
    keys = [known.get(id(call)) or query.calls.key(call, without="failOnError") for call in calls]
    on_groups, columns = _calls_on_groups(query, select, calls, keys), _columns(query, select) | outer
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
        label = _label(query, sites.setdefault((id(select), key), len(sites)), names)
        # A group goes by one of its rows, whose answer it shares if WHERE has the call too.
        _add_argument(
            query,
            call,
            f"{LABEL} => min({label})" if id(call) in on_groups and names else f"{LABEL} => {label}",
        )


def _outer_columns(query: Query, select: exp.Select) -> dict[str, str]:
    """Empty for a subquery that stands alone, which would otherwise be run for each outer row."""
    outer, around = select.parent_select, select.find_ancestor(exp.Subquery)
    if outer is None or around is None or query.block_of(select):
        return {}
    try:
        query.describe(around, f"SELECT 1 FROM {subquery(within_brackets(span_of(around)).text())}")
    except Refused:
        return _columns(query, outer) | _outer_columns(query, outer)
    return {}


def _label_changes(query: Query, sites: dict[Hashable, int]) -> None:
    """The calls of an UPDATE, a DELETE or a MERGE. DuckDB evaluates each of a MERGE's clauses for every row."""
    calls = [call for call in query.all_calls if not call.find_ancestor(*_WITHOUT_THE_CHANGED_ROW)]
    keys = [query.calls.key(call, without="failOnError") for call in calls]
    of_new_rows = {key for call, key in zip(calls, keys, strict=True) if _is_of_a_new_row(call)}
    for call, key in zip(calls, keys, strict=True):
        when = call.find_ancestor(exp.When)
        columns = _changed_row(query, key in of_new_rows and not (when and when.args.get("source")))
        _add_argument(query, call, f"{LABEL} => {_label(query, sites.setdefault(key, len(sites)), columns)}")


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
    qualifier = f"{query.quoted(table.alias_or_name)}." if table.alias_or_name else ""
    return [qualifier + query.quoted(name) for name in names]


def _is_in_a_join(call: Node) -> bool:
    return any(isinstance(node, exp.Join | exp.From | exp.Lateral) for node in enclosing(call))


def _calls_on_groups(query: Query, select: exp.Select, calls: list[Node], keys: list[Hashable]) -> set[int]:
    group = select.args.get("group")
    if not (group or select.args.get("having") or any(map(is_aggregate, in_scope(select.expressions)))):
        return set()
    block = query.block_of(select)
    if block is None:
        raise Unsure("the rows of a grouped SELECT cannot be labelled")
    # GROUP BY ALL leaves out an item without columns.
    items = [item for item in items_used_by(query, block, [group] if group else []) if item.find(exp.Column)]
    in_keys = set(map(id, query.calls.within(*filter(None, [group]), *items)))
    grouped_by = {key for call, key in zip(calls, keys, strict=True) if id(call) in in_keys}
    return {
        id(call)
        for call, key in zip(calls, keys, strict=True)
        if key not in grouped_by
        and not _is_in_a_join(call)
        and not any(isinstance(node, exp.Where) or is_aggregate(node) for node in enclosing(call))
    }


def _columns(query: Query, select: exp.Select) -> dict[str, str]:
    """Those that the SELECT reads, each with the table that it names. An answer would only hold its call back."""
    found: dict[str, str] = {}
    aliases: set[str] = set()
    clauses = [select.args.get(name) for name in ("where", "group", "having", "qualify", "order")]
    for root in [*select.expressions, *filter(None, clauses)]:
        for column in in_scope([root]):
            if not isinstance(column, exp.Column) or is_star(column) or not place(column):
                continue
            is_hidden = any(isinstance(node, (exp.Star, *BINDS_NAMES)) for node in enclosing(column))
            may_be_output = column.parts[0].name.lower() in aliases or (
                isinstance(root, exp.Order) and not column.table and bool(select.args.get("joins"))
            )
            if not (is_hidden or may_be_output or query.has_answer(column)):
                found[text(column)] = column.table.lower()
        aliases.add(root.alias.lower())
    if any(map(is_star, select.expressions)):
        found |= _all_columns(query, select)
    return found


def _all_columns(query: Query, select: exp.Select) -> dict[str, str]:
    clauses = [
        select.args.get("from_"),
        *(select.args.get("joins") or ()),
        *(select.args.get("laterals") or ()),
    ]
    sources: list[Node] = sorted(
        (clause for clause in clauses if clause), key=lambda node: span_of(node).start
    )
    tables = [source.this.alias_or_name for source in sources] if len(sources) > 1 else [""]
    found: dict[str, str] = {}
    for table in tables:
        qualifier = f"{query.quoted(table)}." if table else ""
        with contextlib.suppress(Unsure):
            names = query.describe(select, f"SELECT {qualifier}* {' '.join(map(text, sources))}")
            counts = Counter(map(str.lower, names))
            usable = (
                name for name in names if counts[name.lower()] == 1 and name.lower() not in query.answers
            )
            found |= {qualifier + query.quoted(name): table.lower() for name in usable if "(" not in name}
    return found
