"""Finds out whether a query has one call several times for the same rows, or separate calls.

The query's text usually tells. Where a view or a macro hides some calls, its plan does.
"""

import itertools
import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ..contract import Signature, UsageError

Relation = Literal["separate", "copies", "unknown"]


class Written(NamedTuple):
    """A call in a query."""

    exactly: Hashable
    """Equal for calls that are surely on the same columns of the same rows."""
    roughly: Hashable
    """Equal for calls that may be."""
    is_clear: bool
    """Whether another `exactly` means other columns, as it does where each names its table."""
    branches: frozenset[Hashable]
    """Those of CASE, COALESCE, AND and OR that a row has to take to reach the call."""


def relation_of(calls: Sequence[Written]) -> Relation:
    """The calls are in the order of their evaluation. They are `copies` if the first gets all rows of the others."""
    if not calls:
        return "unknown"
    if all(call.exactly == calls[0].exactly and calls[0].branches <= call.branches for call in calls):
        return "copies"
    separate = all(
        a.roughly != b.roughly or (a.is_clear and b.is_clear and a.exactly != b.exactly)
        for a, b in itertools.combinations(calls, 2)
    )
    return "separate" if separate else "unknown"


def in_text(text: str, prefix: str, signature: Signature, endpoint: str | None) -> list[Written]:
    import sqlglot
    from sqlglot import exp

    try:
        tree = sqlglot.parse_one(text, "duckdb")
        name = (prefix + signature.name).lower()
        found = []
        for call in tree.find_all(exp.Anonymous, bfs=False):
            if call.name.lower() not in (name, f"__{name}_submit"):
                continue
            named = [a for a in call.expressions if isinstance(a, exp.Kwarg | exp.PropertyEQ)]
            positional = call.expressions[: len(call.expressions) - len(named)]
            arguments = signature.match(positional, [(a.name, a.expression) for a in named])
            first = arguments[signature.parameters[0]]
            if endpoint is None or not first.is_string or first.name == endpoint:
                found += _from_node(call, [(p.name, node) for p, node in arguments.items() if not p.constant])
    except (sqlglot.errors.SqlglotError, UsageError, KeyError, RecursionError):
        return []
    return [call for _, call in sorted(found, key=lambda pair: pair[0])]


def _from_node(call: Any, arguments: list[tuple[str, Any]]) -> list[tuple[bool, Written]]:
    """Once for each evaluation, and with whether it comes after the filters."""
    from sqlglot import exp

    # Each row of VALUES is a row of its own. An UPDATE's or a MERGE's clauses share theirs.
    node, branches, times, filters = call, set(), 1, False
    while node.parent and not isinstance(node, exp.Select) and not isinstance(node.parent, exp.Values):
        parent, later = node.parent, node.arg_key != "this"
        filters |= isinstance(parent, exp.Where | exp.Join)
        if isinstance(parent, exp.Case) and not later:
            times *= len(parent.args["ifs"])
        times *= 2 if isinstance(parent, exp.Nullif) and not later else 1
        is_first_when = isinstance(parent, exp.Case) and node.arg_key == "ifs" and not node.index
        is_whole_filter = isinstance(parent, exp.And) and _holds_for_all_rows(parent)
        chooses = isinstance(parent, exp.Case | exp.If | exp.Coalesce | exp.Connector | exp.When)
        if chooses and later and not is_first_when and not is_whole_filter:
            branches.add((id(parent), node.arg_key, node.index))
        node = parent

    columns = [column for _, value in arguments for column in value.find_all(exp.Column)]

    def words(with_tables: bool) -> tuple[Hashable, ...]:
        def spelt(part: Any) -> Any:
            if not isinstance(part, exp.Column):
                return part
            # To DuckDB, "É" is not "é".
            names = [word.name.lower() if word.name.isascii() else word.name for word in part.parts]
            return exp.column(".".join(names if with_tables else names[-1:]))

        return id(node), *((name, value.unnest().transform(spelt).sql()) for name, value in arguments)

    is_joined = bool(node.args.get("joins")) or not isinstance(node, exp.Select)
    is_nested = any(len(column.parts) > 1 + (column.table.lower() in _tables(node)) for column in columns)
    exactly = words(with_tables=is_joined or is_nested)
    is_clear = all(column.table for column in columns)
    return [(not filters, Written(exactly, words(with_tables=False), is_clear, frozenset(branches)))] * times


def _holds_for_all_rows(condition: Any) -> bool:
    from sqlglot import exp

    while isinstance(condition.parent, exp.And | exp.Paren):
        condition = condition.parent
    return isinstance(condition.parent, exp.Where)


def _tables(select: Any) -> set[str]:
    source = select.args.get("from_")
    return {source.alias_or_name.lower()} if source else set()


def in_plan(plan: Any, submit: str, signature: Signature, endpoint: str | None) -> list[Written]:
    """`plan` is what `json_serialize_plan` gives. It has none for a query that reads a Python object."""
    marks = [json.dumps(word) for word in (signature.name, endpoint) if word is not None]
    found = []
    for operator in (operator for root in plan.get("plans", ()) for operator in _operators(root)):
        own = {name: value for name, value in operator.items() if name != "children"}
        for call, branches in _calls(own, submit, ()):
            usage, _, row, _ = call["children"]
            if all(mark in json.dumps(usage) for mark in marks):
                # Columns are numbered within an operator's input, which a filter passes on as it is.
                is_simple = operator["type"] in ("LOGICAL_FILTER", "LOGICAL_PROJECTION")
                rows = _below(operator, "LOGICAL_FILTER") if is_simple else call
                exactly = id(rows), _spelling(row, "alias")
                roughly = id(_below(operator, "")), _spelling(row, "index")
                # The last branch is our own macro's.
                found.append(Written(exactly, roughly, False, frozenset(branches[:-1])))
    return found


def _operators(operator: Any) -> Iterator[Any]:
    for child in operator.get("children", ()):
        yield from _operators(child)
    yield operator


def _below(operator: Any, passed: str) -> Any:
    """The first operator under this one that has no single input, or whose type does not start so."""
    while len(operator.get("children", ())) == 1:
        operator = operator["children"][0]
        if not operator["type"].startswith(passed):
            break
    return operator


def _calls(
    node: Any, submit: str, branches: tuple[Hashable, ...]
) -> Iterator[tuple[Any, tuple[Hashable, ...]]]:
    if isinstance(node, list):
        for item in node:
            yield from _calls(item, submit, branches)
    elif isinstance(node, dict):
        kind = str(node.get("type"))
        if kind == "CASE_EXPR":
            parts = [*(part for check in node["case_checks"] for part in check.values()), node["else_expr"]]
        else:
            parts = node["children"] if kind.startswith(("CONJUNCTION", "OPERATOR_COALESCE")) else []
        for number, part in enumerate(parts):
            yield from _calls(part, submit, (*branches, (id(node), number)) if number else branches)
        if not parts:
            yield from _calls(list(node.values()), submit, branches)
        if node.get("qname", {}).get("path", [None])[-1] == submit:
            yield node, branches


def _spelling(node: Any, without: str) -> Hashable:
    if isinstance(node, dict):
        kept = (
            (name, value) for name, value in node.items() if not name.startswith((without, "query_location"))
        )
        return tuple((name, _spelling(value, without)) for name, value in kept)
    return tuple(_spelling(item, without) for item in node) if isinstance(node, list) else node
