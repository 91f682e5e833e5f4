"""DuckDB's relations: their guard, and a `.limit` that may get its rows from a cheaper relation."""

import contextlib
import functools
import weakref
from typing import Any

import duckdb

from ..engine import Limit
from ..results import Guard, GuardedClasses

_limits: weakref.WeakKeyDictionary[Any, Limit] = weakref.WeakKeyDictionary()


def guarded(relation: Any, guard: Guard, limit: Limit | None) -> Any:
    _classes.guarded(relation, guard)
    if limit and relation in _classes.guards:
        _limits[relation] = limit
    return relation


@functools.wraps(duckdb.DuckDBPyRelation.limit)
def _limit(relation: Any, n: int, offset: int = 0) -> Any:
    ordinary = _classes.guarded_method(duckdb.DuckDBPyRelation.limit)(relation, n, offset)
    with contextlib.suppress(duckdb.Error):  # a view may read a variable that is out of reach by now
        if relation in _limits and (found := _limits[relation](n, offset)):
            cheaper, left_to_skip = found
            if cheaper.columns == ordinary.columns:
                # This limit tells our functions that rows are cut.
                limited = cheaper.limit(n, left_to_skip).set_alias(ordinary.alias)
                return _classes.guarded(limited, _classes.guards[relation])
    return ordinary


_classes = GuardedClasses(
    ("duckdb", "_duckdb"),
    {"DuckDBPyRelation": {"limit": _limit, "head": lambda self, n=5: self.limit(n)}, "GroupedRelation": {}},
)
