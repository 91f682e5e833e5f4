"""Computes each call once, in a *layer* of its own: a subquery between the tables and the SELECT."""

import contextlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from sqlglot import exp

from aiquery.planner import branches, demand, lookahead
from aiquery.planner.branches import Exit
from aiquery.planner.calls import (
    ACROSS_ROWS,
    AFTER_THE_LIST,
    BINDS_NAMES,
    GENERATORS,
    enclosing,
    is_aggregate,
    is_inside,
    is_named,
    is_random,
)
from aiquery.planner.grouping import calls_in_group_keys
from aiquery.planner.projection import ROWS, Projection
from aiquery.planner.query import Query
from aiquery.planner.select import Select, where_clause
from aiquery.planner.syntax import Edits, Node, Unsure, in_scope, piece_of, replace, subquery, text
from aiquery.udfs import LABEL, PLACE

CHEAP_RULE = "cheap filters first"
BRANCH_RULE = "only the branch taken"
ONCE_RULE = "one call, one column"
AGGREGATE_RULE = "call before the aggregate"


@dataclass(eq=False)
class Value:
    """A column of a layer: a call, or a branch's condition that must not be evaluated twice."""

    stage: int
    """The number of the first costly condition that needs it."""
    uses: list[Node] = field(default_factory=list)
    paths: list[list[Exit]] = field(default_factory=list)
    """For each use, the exits that a row has to get past."""
    depth: int | None = None
    """Its layer within the stage. None until it has been placed."""
    placing: bool = False


def hoist_calls(query: Query, select: Select) -> None:
    """Cheap conditions come first, then each *costly* one after the calls that it needs, then the other calls.

    A call in a branch gets a *guard*, which gives it NULL for the rows that do not reach it. Where the engine splits
    calls, a layer submits all of its calls before it collects any: see `lookahead.py`.

    Before, on Spark:
        SELECT ai_query('bot', q) AS r FROM t WHERE ai_query('bot', q) <> '' AND id < 5
    After:
        SELECT __answer_1 AS r FROM (
          SELECT * FROM (
            SELECT *, ai_query('bot', q) AS __answer_1 FROM (
              SELECT * FROM (SELECT `q` FROM t WHERE id < 5) AS __rows(`q`)
            ) AS __rows
          ) AS __rows WHERE __answer_1 <> ''
        ) AS __rows
    """
    wanted = demand.of_output(query, select.node)

    def layered(part: Select, edits: Edits) -> str | None:
        # Without copies to be made one, a half of a split SELECT can do without its layers.
        with contextlib.nullcontext() if part.copies(query.calls) else query.if_sure():
            return _Layers(query, part, demand.of_input(query, part, wanted).is_whole, edits).sql()
        return None

    if select.split:
        select.rewritten = select.split.sql(
            query.edits, lambda half, edits: layered(half, edits) or half.sql(edits)
        )
    else:
        select.rewritten = layered(select, query.edits)


class _Layers:
    def __init__(self, query: Query, select: Select, wants_all_rows: bool, edits: Edits) -> None:
        self._query, self._calls, self._dialect, self._select = query, query.calls, query.dialect, select
        self._edits = dict(edits)
        self._slides = query.dialect.splits_calls and wants_all_rows
        self._cheap = [condition for condition in select.where if not query.calls.anywhere(condition)]
        self._costly = [condition for condition in select.where if query.calls.anywhere(condition)]
        # Where the engine may try the conditions in any order, the calls' guards repeat the cheap ones.
        may_reorder = query.dialect.merges_filters and not self._slides
        self._repeated = list(filter(query.calls.is_pure, self._cheap)) if may_reorder else []
        self._keys = select.keys(query.calls)
        self._values: dict[Hashable, Value] = {}
        self._value_of: dict[int, Value] = {}
        self._placed: list[Value] = []
        self._find_values()

    def sql(self) -> str | None:
        """The SELECT's new text, or None if none of its calls can be moved."""
        query, select, edits = self._query, self._select, self._edits
        if not self._values:
            return None
        guards = self._repeated if self._costly else []
        projection = Projection(
            query, select, [*guards, *self._costly, *select.items, *select.grouping, *select.order]
        )
        # Random arguments go into the innermost SELECT, whose rows `repeatable.py` can store.
        arguments = (
            in_scope(value.uses[0] for value in self._values.values()) if self._dialect.unsteady else ()
        )
        drawn = {id(node): node for node in arguments if is_random(node) and not node.find(exp.Column)}
        for node in drawn.values():
            projection.compute(node)
        tables = [select.from_clause(edits), *where_clause(self._cheap, edits)]
        base = "\n".join([f"SELECT {', '.join(projection.items)}", *tables])
        rows = f"SELECT * FROM {subquery(base)} AS {ROWS}({', '.join(projection.names)})"
        edits |= projection.edits
        for value in list(self._values.values()):
            self._place(value)
        for stage in range(len(self._costly) + 1):
            values = [value for value in self._placed if value.stage == stage]
            for depth in sorted({value.depth or 0 for value in values}):
                rows = self._layer(rows, [value for value in values if value.depth == depth])
            if stage < len(self._costly):
                rows = "\n".join([f"SELECT * {_from(rows)}", *where_clause([self._costly[stage]], edits)])
        query.rules += [CHEAP_RULE] * bool(self._costly and self._cheap)
        return "\n".join([f"{select.select_list(edits)} {_from(rows)}", *select.tail(edits)])

    def _find_values(self) -> None:
        select, calls = self._select, self._calls
        last = len(self._costly)
        for stage, condition in enumerate(self._costly):
            before = [*self._repeated, *filter(calls.is_pure, [] if self._slides else self._costly[:stage])]
            for call in calls.within(condition):
                self._use(call, stage, list(map(branches.unless_true, before)))

        listed = calls.within(*select.items, *select.grouping, *select.order)
        in_keys = calls_in_group_keys(self._query, select)
        aggregated, qualified = select.is_aggregated, select.has(exp.Qualify)
        on_groups, on_rows = [], []
        for call in listed:
            if in_aggregate := any(map(is_aggregate, enclosing(call))):
                self._query.rules += [AGGREGATE_RULE] * (not self._dialect.calls_anywhere)
            before_qualify = is_inside(call, exp.Qualify, exp.Window)
            if aggregated and not (in_aggregate or id(call) in in_keys):
                on_groups.append(call)
            else:
                on_rows.append(call)
                if not qualified or before_qualify or in_aggregate:
                    self._use(call, last, [])
        # What is better left to the engine still has to share the answer of a copy that is not.
        for call in on_rows:
            if id(call) not in self._value_of and self._keys[id(call)] in self._values:
                self._use(call, last, [])
        for call in on_groups:
            value = self._values.get(self._keys[id(call)])
            if value and any(id(use) in in_keys for use in value.uses):
                value.uses.append(call)

        self._check_copies(on_groups)

    def _check_copies(self, on_groups: list[Node]) -> None:
        """The engine recognises a call that is written twice, but not once we have moved just one of the two."""
        copies = Counter(self._keys.values())
        if not self._dialect.merges_copies:  # it calls again for a group in any case
            copies.subtract(self._keys[id(call)] for call in on_groups)
        if any(len(value.uses) < copies[key] for key, value in self._values.items()):
            raise Unsure("a call is written twice, and one of the two cannot be moved")
        # Calls that differ only in failOnError share a request if the engine gives them the very same rows.
        requests = self._select.keys(self._calls, without="failOnError")
        guards: dict[Hashable, str | None] = {}
        for value in self._values.values() if self._dialect.merges_copies else ():
            if request := requests.get(id(value.uses[0])):
                guard = branches.reached(value.paths, {})
                if guards.setdefault((value.stage, request), guard) != guard:
                    raise Unsure("a call is written with and without failOnError, in different branches")

    def _use(self, call: Node, stage: int, before: list[Exit]) -> None:
        """Make the call a value if it can be moved, and with it each impure condition of its guard."""
        exits = branches.exits_before(self._calls, call)
        if is_inside(call, *BINDS_NAMES, exp.Try) or not self._can_move(call):
            return
        known = [all(map(self._can_move, exit.nodes)) for exit in exits]
        if not all(known):
            if self._dialect.skips_branches and self._keys[id(call)] not in self._values:
                return  # left to the engine
            exits = exits[: known.index(False)]
        value = self._value_of[id(call)] = self._values.setdefault(self._keys[id(call)], Value(stage))
        value.uses.append(call)
        value.paths.append(before + exits)
        for number, exit in enumerate(exits):
            for node in exit.nodes:
                if not self._calls.is_pure(node) and id(node) not in self._value_of:
                    condition = Value(stage, [node], [before + exits[:number]])
                    self._value_of[id(node)] = self._values[piece_of(node)] = condition

    def _can_move(self, root: Node) -> bool:
        """Whether it is a function of one row of the tables."""
        aliases = {item.alias.lower() for item in self._select.items}
        sees_aliases = is_inside(root, *AFTER_THE_LIST)
        return not any(
            isinstance(node, (*ACROSS_ROWS, *GENERATORS))
            or (sees_aliases and isinstance(node, exp.Column) and node.parts[0].name.lower() in aliases)
            for node in in_scope([root])
        )

    def _needs(self, *roots: Node) -> list[Value]:
        return [self._value_of[id(node)] for node in in_scope(roots) if id(node) in self._value_of]

    def _place(self, value: Value) -> None:
        """Put it above what its arguments and its guard need. An exit that cannot come first is given up."""
        if value.depth is not None:
            return
        value.placing = True
        needed = [other for other in self._needs(value.uses[0]) if other is not value]
        for path in value.paths:
            for number, exit in enumerate(path):
                others = self._needs(*exit.nodes)
                may_decide = all(map(self._query.may_decide_a_branch, exit.nodes))
                if not may_decide or any(self._is_too_late(other, value) for other in others):
                    del path[number:]
                    break
        if all(value.paths):
            needed += self._needs(*(node for path in value.paths for exit in path for node in exit.nodes))
        for other in needed:
            self._place(other)
        value.depth = 1 + max((o.depth or 0 for o in needed if o.stage == value.stage), default=0)
        value.placing = False
        self._placed.append(value)

    def _is_too_late(self, other: Value, value: Value) -> bool:
        waits = other.placing or any(inner.placing for inner in self._needs(other.uses[0]))
        return waits or other.stage > value.stage

    def _layer(self, rows: str, values: list[Value]) -> str:
        query, edits = self._query, self._edits
        started, columns, names, place = [], [], [], ""
        for value in values:
            node, guard = value.uses[0], branches.reached(value.paths, edits)
            names.append(name := query.fresh("answer" if self._calls.is_call(node) else "condition"))
            if not self._calls.is_call(node):
                columns.append(f"{_guarded(text(node, edits), guard)} AS {name}")
                continue
            query.rules += [BRANCH_RULE] * bool(guard and branches.exits_before(self._calls, node))
            query.rules += [ONCE_RULE] * (len(value.uses) > 1)
            sent, typed = self._arguments(node, guard)
            if self._dialect.splits_calls:
                ticket = query.fresh("ticket")
                if self._slides and any(p.name == LABEL for p in self._calls.arguments(node)):
                    place = place or query.fresh("place")
                    sent += f", {PLACE} => {place}"
                started.append(f"__{node.name}_submit({sent}) AS {ticket}")
                columns.append(f"__{node.name}_collect({ticket}, {typed}) AS {name}")
            else:
                columns.append(f"{node.name}({sent}) AS {name}")
        for value, name in zip(values, names, strict=True):
            for use in value.uses:
                replace(edits, use, name)
        if place:  # by which the call tells a second pass over its rows from more rows like them
            rows = f"SELECT *, row_number() OVER () AS {place} {_from(rows)}"
        if started:
            query.rules += [lookahead.OVERLAP_RULE] * (len(started) > 1)
            rows = f"SELECT *, {', '.join(started)} {_from(rows)}"
            rows = lookahead.delayed(query, rows) if self._slides else rows
        return f"SELECT *, {', '.join(columns)} {_from(rows)}"

    def _arguments(self, call: Node, guard: str | None) -> tuple[str, str]:
        """As they are sent, and as `collect` takes them. A NULL in a required column means no call."""
        sent, typed = [], []
        for parameter, node in self._calls.arguments(call).items():
            sql = text(node, self._edits)
            label = f"{parameter.name} => " if is_named(node.parent) else ""
            varies = not parameter.constant and (parameter.required or node.find(exp.Column))
            sent.append(label + (_guarded(sql, guard) if varies else sql))
            typed.append(label + ("NULL" if parameter.required and varies else sql))
        return ", ".join(sent), ", ".join(typed)


def _guarded(sql: str, guard: str | None) -> str:
    return f"CASE WHEN {guard} THEN {sql} END" if guard else sql


def _from(rows: str) -> str:
    return f"FROM {subquery(rows)} AS {ROWS}"
