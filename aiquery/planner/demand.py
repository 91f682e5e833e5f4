"""Whether all of a SELECT's rows are wanted. If not, work ahead of the engine could cost calls."""

from dataclasses import dataclass

from sqlglot import exp

from aiquery.planner.query import Query
from aiquery.planner.select import Select, output_name
from aiquery.planner.syntax import Node


@dataclass(frozen=True)
class Demand:
    filtered: bool = False
    """A filter or a join above may drop rows, and the engine might apply it before the calls."""
    limited: bool = False
    """A LIMIT may end the query early."""

    def __or__(self, other: "Demand") -> "Demand":
        return Demand(self.filtered or other.filtered, self.limited or other.limited)

    @property
    def is_whole(self) -> bool:
        return not self.filtered and not self.limited


_UNKNOWN = Demand(filtered=True, limited=True)


def of_output(query: Query, node: Node) -> Demand:
    """The demand for the rows that a SELECT, a subquery or a table gives."""
    parent = node.parent
    if parent is None:
        return Demand()
    if isinstance(parent, exp.CTE):
        demand = Demand()
        for table in query.readers(parent):
            demand |= of_output(query, table)
        return demand
    if any(node.args.get(name) for name in ("sample", "pivots")):
        return _UNKNOWN
    if isinstance(parent, exp.Subquery | exp.Union):
        own = Demand(bool(parent.args.get("joins")), bool(parent.args.get("limit")))
        return own | of_output(query, parent)
    select = query.select_of(parent.parent) if isinstance(parent, exp.From | exp.Join) else None
    if select is None:
        return _UNKNOWN
    drops_rows = bool(select.where) or len(select.sources) > 1
    return Demand(drops_rows) | of_input(query, select, of_output(query, select.node))


def of_input(query: Query, select: Select, output: Demand) -> Demand:
    """The demand for the rows that pass the select's WHERE."""
    reads_all = select.is_aggregated or _is_sorted_by_a_call(query, select)
    limited = (output.limited or bool(select.limit)) and not reads_all
    # The engine moves a condition on the keys of a group or a window to before them.
    conditions = [node.this for node in select.grouping if isinstance(node, exp.Having | exp.Qualify)]
    on_keys = any(not c.find(exp.AggFunc, exp.Window) or c.find(exp.And) for c in conditions)
    return Demand(output.filtered or on_keys, limited)


def _is_sorted_by_a_call(query: Query, select: Select) -> bool:
    if not select.order:
        return False
    key = select.order[0].this
    named = [item for item in select.items if isinstance(key, exp.Column) and output_name(item) == key.name]
    return bool(query.calls.within(key, *named))
