"""What `ai.sql` returns is the engine's own object, in a subclass that raises our errors as they are."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aiquery.errors import own_error
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.statements import Statement

Limit = Callable[[Any, int, int], Any]
"""From the engine's own limited relation, the limit and the offset, to a relation that makes fewer calls."""

# What a result's methods return, and which can run its query in turn.
_WATCHED_CLASSES = ("DuckDBPyRelation", "GroupedRelation", "DataFrame", "DataFrameWriter", "DataFrameWriterV2",
                    "GroupedData")  # fmt: skip
_SPECIAL_METHODS = ("__repr__", "__str__", "__len__", "__getitem__", "__arrow_c_stream__", "_repr_html_",
                    "_repr_mimebundle_")  # fmt: skip


@dataclass(frozen=True)
class Watch:
    runtime: Runtime
    statement: Statement

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """An execution that the engine gives up sends nothing more, and gives its samples back."""
        runtime, looks = self.runtime, self.statement.rows.looks
        try:
            yield
        except BaseException as error:
            if self.statement.rows.looks > looks:
                runtime.loop.post(lambda: runtime.give_up(self.statement))
            if (ours := own_error(error)) and ours is not error:
                raise ours from None
            raise


_watches: weakref.WeakKeyDictionary[Any, tuple[Watch, Limit | None]] = weakref.WeakKeyDictionary()


def watched(result: Any, watch: Watch, limit: Limit | None = None) -> Any:
    kind: Any = type(result)
    is_the_engines = kind.__module__.startswith(("duckdb", "_duckdb", "pyspark"))
    if is_the_engines and kind.__name__ in _WATCHED_CLASSES:
        with contextlib.suppress(TypeError):  # should the engine compile its class
            result.__class__ = _watching(kind)
            _watches[result] = watch, limit
    return result


@functools.cache
def _watching(kind: type) -> type:
    members: dict[str, Any] = {"__slots__": (), "__module__": __name__}
    for name in (name for name in dir(kind) if name[0] != "_" or name in _SPECIAL_METHODS):
        member = inspect.getattr_static(kind, name)
        if inspect.isfunction(member):
            members[name] = _watching_method(member)
        elif isinstance(member, property) and member.fget and name in ("write", "shape"):
            members[name] = property(_watching_method(member.fget))
    if kind.__name__ == "DuckDBPyRelation":
        members |= {"limit": _limit(members["limit"]), "head": lambda self, n=5: self.limit(n)}
    return type(kind.__name__, (kind,), members)


def _watching_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if self not in _watches:  # a copy
            return method(self, *arguments, **options)
        watch, _ = _watches[self]
        with watch.errors():
            return watched(method(self, *arguments, **options), watch)

    return call


def _limit(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def limit(self: Any, n: int, offset: int = 0) -> Any:
        ordinary, (watch, planned) = method(self, n, offset), _watches.get(self, (None, None))
        return watched(planned(ordinary, n, offset), watch) if watch and planned else ordinary

    return limit
