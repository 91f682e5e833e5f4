"""Runs a result's methods inside a guard, by giving the engine's own object a subclass of its class."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

Guard = Callable[[], contextlib.AbstractContextManager[None]]

_SPECIAL_METHODS = ("__repr__", "__str__", "__len__", "__getitem__", "__arrow_c_stream__", "_repr_html_",
                    "_repr_mimebundle_")  # fmt: skip


class GuardedClasses:
    """One engine's classes whose methods can run a query, each with the members that its subclass adds."""

    def __init__(self, packages: tuple[str, ...], classes: Mapping[str, Mapping[str, Any]]) -> None:
        self._packages, self._classes = packages, classes
        self._subclass = functools.cache(self._make_subclass)
        self.guards: weakref.WeakKeyDictionary[Any, Guard] = weakref.WeakKeyDictionary()

    def guarded(self, result: Any, guard: Guard) -> Any:
        kind: Any = type(result)
        if kind.__module__.startswith(self._packages) and kind.__name__ in self._classes:
            with contextlib.suppress(TypeError):  # should the engine compile its class
                result.__class__ = self._subclass(kind)
                self.guards[result] = guard
        return result

    def _make_subclass(self, kind: type) -> type:
        members: dict[str, Any] = {"__slots__": (), "__module__": __name__}
        for name in (name for name in dir(kind) if name[0] != "_" or name in _SPECIAL_METHODS):
            member = inspect.getattr_static(kind, name)
            if inspect.isfunction(member):
                members[name] = self.guarded_method(member)
            elif isinstance(member, property) and member.fget and name in ("write", "shape"):
                members[name] = property(self.guarded_method(member.fget))
        return type(kind.__name__, (kind,), {**members, **self._classes[kind.__name__]})

    def guarded_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(result: Any, /, *arguments: Any, **options: Any) -> Any:
            if (guard := self.guards.get(result)) is None:  # a copy
                return method(result, *arguments, **options)
            with guard():
                return self.guarded(method(result, *arguments, **options), guard)

        return call
