"""All that differs between engines. Code above this package uses these members, and never asks which engine it has.

A *result* is the engine's own lazy table: a DuckDB relation or a Spark DataFrame. An adapter subclasses these
protocols, and inherits each method that has a body unless its engine needs more.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import pyarrow as pa

from .contract import Host, Usage, UsageError
from .dialect import Dialect
from .results import Guard

Parameters = Sequence[Any] | Mapping[str, Any] | None
Limit = Callable[[int, int], tuple[Any, int] | None]
"""From a limit and an offset, to a cheaper result with those rows and the offset within it. None if there is none."""


class WouldRun(Exception):
    """The engine cannot tell a query's columns without running some of it."""


class Schema(NamedTuple):
    names: list[str]
    types: list[str]


class Definition(NamedTuple):
    """A view's CREATE statement, or a macro's body and parameters."""

    sql: str
    parameters: list[str] | None
    types: list[str | None] | None
    schema: str


class Options(NamedTuple):
    """How to install a host's functions."""

    prefix: str = ""
    """It starts each function's name."""
    keep: object = None
    """Held for as long as the connection is open, but see `Functions.needs_keeping`."""
    executor_host: Callable[[Path], Host] | None = None
    """If given, it is pickled to the workers, and makes each one's own host from a scratch folder."""
    relay_port: int = 0
    """Where the host listens for workers that have none of their own."""


class Functions(Protocol):
    """A host's functions, as installed on one connection."""

    def cancel(self) -> None:
        """Make sure that the statements now running call nothing, even those that have yet to reach a call."""

    def close(self) -> None:
        """Remove the functions, and undo what installing them changed."""

    def begin_new_statements(self) -> None:
        """Make the queries that begin from now on a new statement, even in a transaction that is open."""
        return None

    def are_shared_with(self, connection: Any) -> bool:
        """Whether another connection is to the same database, and so should use the same host."""
        return False

    def needs_keeping(self) -> bool:
        """Whether the connection is open but cannot hold `Options.keep`. Then hold that, and ask again later."""
        return False

    def building(self, result: str) -> AbstractContextManager[None]:
        """Give this result the calls that this thread binds meanwhile. See also `Dialect.tags_calls`."""
        return contextlib.nullcontext()

    def only_binding(self) -> AbstractContextManager[list[Usage]]:
        """Where binding a query may evaluate a call, list those that this thread binds, and have them give NULL."""
        return contextlib.nullcontext([])


class Engine(Protocol):
    """One DuckDB connection or Spark session. `engine_for` makes it."""

    name: str
    """`duckdb` or `spark`."""
    label: str
    """The name to show, which is `connect` for Spark Connect."""
    dialect: Dialect
    placements: tuple[str, ...]
    """Where a host can run: in this process (`driver`), or in each worker (`executors`)."""
    modules: tuple[str, ...] = ()
    """The optional modules that `install` needs."""
    connection: Any
    functions: Functions
    """Set by `install`."""

    # Installing

    def install(self, host: Host, options: Options) -> None:
        """Add the host's functions to the connection. Raises UsageError if the options cannot work."""
        ...

    def task_slots(self) -> int | None:
        """The most tasks that the workers run at once, if that is fixed and known."""
        return None

    def column(self, function: str, arguments: Mapping[str, Any]) -> Any:
        """A call for the DataFrame API, where there are `executors`. Constants are plain values, the rest Columns."""
        raise UsageError(f"{self.label} has no Column functions.")

    # Running and binding SQL

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        """A query's result, not yet computed. Any other statement is executed, and may give None."""
        ...

    def schema(self, sql: str, parameters: Parameters = None) -> Schema:
        """Bind a query, with no call and no write. Raises the engine's own error, or WouldRun."""
        ...

    def check_syntax(self, sql: str) -> None:
        """Raise the engine's own error for SQL that it cannot parse, where it has a parser to ask."""
        return None

    def split_script(self, sql: str) -> list[str]:
        """The statements to run in turn. Just `sql` if it is one, or if the engine takes a script as a whole."""
        return [sql]

    def is_pure(self, function: str) -> bool:
        """Whether a name, in lower case, is one of the engine's own deterministic scalar functions."""
        ...

    def plan_calls(self, sql: str, parameters: Parameters, functions: Collection[str]) -> bool:
        """Whether the query reaches one of these functions in a way that `Functions.only_binding` does not list."""
        return False

    def definitions(self) -> dict[str, Definition]:
        """The views and macros that a query could write out, by lower-case name. A macro's name ends in `(`."""
        return {}

    # Python variables as tables

    def with_callers_variables(self) -> Self:
        """A copy whose queries can read the variables of whoever called the function that calls this."""
        return self

    def with_variables_in(self, sql: str) -> Self:
        """A copy to keep for later, which holds on to no variable that the SQL does not name."""
        return self

    # Rows that change between two reads of a result. Only an engine with `Dialect.unsteady` or scripts has to store.

    def has_unsteady_views(self) -> bool:
        """Whether some view matches `Dialect.unsteady`."""
        return False

    def store_unsteady_variables(self, sql: str) -> None:
        """Compute now those variables in the SQL that are results which match `Dialect.unsteady` and make no call."""
        return None

    def store(self, result: Any, name: str | None = None) -> Any:
        """Compute a result now, and return one that reads the stored rows. This copy's queries see it as `name`."""
        raise UsageError(f"{self.label} stores no results.")

    # Results and Arrow

    def guarded(self, result: Any, guard: Guard, limit: Limit | None = None) -> Any:
        """The result, with its methods and those of results made from it inside `guard()`. `.limit` may try `limit`."""
        ...

    def table(self, name: str) -> Any:
        """A table or a view as a result. `read_batches` reads it."""
        return self.connection.table(name)

    def from_arrow(self, table: pa.Table) -> Any:
        """The table as a result."""
        ...

    def to_arrow(self, result: Any) -> pa.Table:
        """Compute a result, into memory."""
        ...

    def to_duckdb(self, result: Any) -> Any:
        """What `run` gave as a DuckDB relation, which can write any file format. None if the statement has no rows."""
        ...

    def drain(self, result: Any) -> None:
        """Compute every row and column of a result, and keep none."""
        ...

    def temporary_view(
        self, name: str, table: pa.Table, needed: Sequence[str]
    ) -> AbstractContextManager[None]:
        """Name a table for the length of a block. An engine that has to copy it takes only the `needed` columns."""
        ...
