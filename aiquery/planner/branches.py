"""Finds what has to hold for a row to reach a call: the CASE, COALESCE, AND and OR around it."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from aiquery.planner.calls import ACROSS_ROWS, Calls, enclosing
from aiquery.planner.syntax import Edits, Node, operands, text


class Exit(NamedTuple):
    """A condition under which the row does not get further."""

    template: str
    nodes: tuple[Node, ...]

    def sql(self, edits: Edits) -> str:
        return self.template.format(*(text(node, edits) for node in self.nodes))


def unless_true(condition: Node) -> Exit:
    return Exit("({}) IS NOT TRUE", (condition,))


def exits_before(calls: Calls, node: Node) -> list[Exit]:
    """In the order in which SQL tries them."""
    exits: list[Exit] = []
    for parent in enclosing(node):
        if isinstance(parent, (*ACROSS_ROWS, exp.Where)):
            break
        exits[:0] = [part for exit in _exits(calls, parent, node) for part in _parts(calls, exit)]
        node = parent
    return exits


def reached(paths: list[list[Exit]], edits: Edits) -> str | None:
    """A condition for the rows that get through any of the paths. None if all rows do."""
    if not all(paths):
        return None
    cases = (" ".join(f"WHEN {exit.sql(edits)} THEN false" for exit in path) for path in paths)
    return " OR ".join(dict.fromkeys(f"CASE {case} ELSE true END" for case in cases))


def _exits(calls: Calls, parent: Node, child: Node) -> Iterator[Exit]:
    role = child.arg_key
    if isinstance(parent, exp.Case) and role != "this":
        earlier = parent.args["ifs"][: child.index] if role == "ifs" else parent.args["ifs"]
        yield from (_when(branch, "{}") for branch in earlier)
    elif isinstance(parent, exp.If) and role != "this":
        yield _when(parent, "({}) IS NOT TRUE" if role == "true" else "{}")
    elif isinstance(parent, exp.Coalesce) and role != "this":
        yield from (Exit("({}) IS NOT NULL", (e,)) for e in [parent.this, *parent.expressions[: child.index]])
    elif isinstance(parent, exp.Nvl2) and role != "this":
        yield Exit("({}) IS NULL" if role == "true" else "({}) IS NOT NULL", (parent.this,))
    elif isinstance(parent, exp.And | exp.Or) and not _is_a_where_clause(parent):
        decided = "({}) IS NOT TRUE" if _only_truth_matters(parent) else "({}) IS FALSE"
        other = parent.this if role == "expression" else parent.expression
        for operand in operands(other, type(parent)):
            if role == "expression" or (calls.is_pure(operand) and not calls.anywhere(operand)):
                yield Exit(decided if isinstance(parent, exp.And) else "{}", (operand,))


def _parts(calls: Calls, exit: Exit) -> list[Exit]:
    """`a OR b` as two exits, those without calls first. One may serve even where the other cannot."""
    kind = {"{}": exp.Or, "({}) IS NOT TRUE": exp.And}.get(exit.template)
    if kind is None or not calls.is_pure(exit.nodes[0]):
        return [exit]
    return [
        Exit(exit.template, (node,)) for node in sorted(operands(exit.nodes[0], kind), key=calls.anywhere)
    ]


def _when(branch: Node, template: str) -> Exit:
    subject = branch.parent.this if branch.arg_key == "ifs" and branch.parent else None
    if subject is None:
        return Exit(template, (branch.this,))
    return Exit(template.format("({}) = ({})"), (subject, branch.this))


def _is_a_where_clause(node: Node) -> bool:
    """Its conditions are put in order as a whole."""
    above = next(n for n in (node, *enclosing(node), None) if not isinstance(n, exp.And | exp.Paren))
    return isinstance(above, exp.Where)


def _only_truth_matters(node: Node) -> bool:
    """Whether NULL and false come to the same here."""
    while isinstance(node.parent, exp.And | exp.Or | exp.Paren):
        node = node.parent
    parent = node.parent
    if isinstance(parent, exp.If):
        return node.arg_key == "this" and not (
            parent.arg_key == "ifs" and parent.parent and parent.parent.this
        )
    return isinstance(parent, exp.Where)
