"""`aiquery.register`, and the object that it returns."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from aiquery import evaluation, mapping
from aiquery.installation import Lease, install
from aiquery.recipe import Approver, Recipe
from aiquery.runtime.run_blocks import RunBlock
from aiquery.settings import load_settings
from aiquery.udfs import Parameters

# The planner is imported on first use: sqlglot is slow to load, and `register` does not need it.
if TYPE_CHECKING:
    from aiquery.planner.estimate.rehearsal import Estimate
    from aiquery.planner.planning import Explanation


def register(
    connection: Any,
    *,
    config: str | Path | None = None,
    tools: Iterable[Callable[..., Any]] = (),
    approve: Iterable[str] | Approver | None = None,
    **settings: Any,
) -> "Registration":
    """Add the SQL functions to a DuckDB connection or a SparkSession, replacing an earlier registration.

    Args:
        connection: A DuckDB connection or cursor, or a SparkSession.
        config: A TOML file of settings. By default `./aiquery.toml`, if it exists.
        tools: Python functions that agents may call.
        approve: The tools whose approval is granted, or a function from a `ToolCall` to True, False or None.
        **settings: Any field of `aiquery.Settings`. They win over the file.

    >>> import duckdb
    >>> bot = {"url": "http://127.0.0.1:8000", "protocol": "responses"}
    >>> with register(duckdb.connect(), endpoints={"bot": bot}, max_concurrency=8) as ai:
    ...     ai.settings.max_concurrency
    8
    """
    bare = config is None and not tools and approve is None and not settings
    approver = approve if callable(approve) else None
    if approve is not None and not callable(approve):
        settings["approve"] = [approve] if isinstance(approve, str) else list(approve)
    recipe = Recipe(load_settings(config, settings), tuple(tools), approver)
    return Registration(connection, recipe, takes_any_recipe=bare)


class Registration:
    """The SQL functions on one connection, and the runtime behind them. Made by `aiquery.register`.

    It lasts until `close`, or until this object is gone and the connection is closed.
    """

    map = mapping.map_rows
    evaluate = evaluation.evaluate

    def __init__(self, connection: Any, recipe: Recipe, takes_any_recipe: bool) -> None:
        self._lease = Lease()
        self._installation = installation = install(connection, recipe, self._lease, takes_any_recipe)
        self.connection = connection
        self.engine_kind = installation.engine.label
        self.engine = installation.engine
        self.runtime = installation.runtime
        self.recipe = installation.recipe
        self.settings = self.recipe.settings

    def sql(self, query: str, params: Parameters = None, *, run: str | None = None) -> Any:
        """The engine's own relation or DataFrame for the query, planned to make the fewest calls.

        It keeps its answers, however often it is read. To ask again, call `ai.sql` again.

        Args:
            query: A query or any other statement. Where the planner is not sure, it runs untouched.
            params: The engine's parameters: a list for `?`, or a dict for `$name` (DuckDB) or `:name` (Spark).
            run: Short for `with ai.run(run):` around this call.

        >>> ai.sql("SELECT ai_query('bot', q) FROM t ORDER BY id DESC LIMIT 5").show()  # doctest: +SKIP
        """
        from aiquery.planner.running import result

        with contextlib.nullcontext() if run is None else self.run(run):
            return result(self.runtime, self.engine.with_callers_variables(), query, params)

    def explain(self, query: str, params: Parameters = None) -> "Explanation":
        """The SQL that `ai.sql` would run, and the rules applied. It sends nothing and writes nothing.

        >>> ai.explain("SELECT ai_query('bot', q) FROM t ORDER BY id LIMIT 5").rules  # doctest: +SKIP
        ('limit first', 'sliding window')
        """
        from aiquery.planner.planning import plan

        return plan(self.runtime, self.engine.with_callers_variables(), query, params)

    def estimate(self, query: str, params: Parameters = None) -> "Estimate":
        """The calls, input tokens and cost of `ai.sql(query)`. It reads the tables, but sends and writes nothing.

        >>> ai.estimate("SELECT ai_query('bot', q) FROM t WHERE id < 100").calls  # doctest: +SKIP
        100
        """
        from aiquery.planner.estimate.rehearsal import estimated

        return estimated(self.runtime, self.engine.with_callers_variables(), query, params)

    def run(self, name: str, *, retry_unknown: bool = False) -> RunBlock:
        """Name the statements that start in this block. Do them again, and only what is missing is sent.

        Args:
            retry_unknown: Also send an agent the rows that it may have run already.

        >>> with ai.run("eval-2027-01-02") as run:  # doctest: +SKIP
        ...     ai.sql("SELECT ai_query('bot', question) FROM questions").fetchall()
        >>> run.reused  # doctest: +SKIP
        900
        """
        return RunBlock(self.runtime, name, retry_unknown, self._installation.begin_new_statements)

    def cancel(self) -> None:
        """Stop every running statement, from any thread. Calls in flight still finish, and are kept."""
        self._installation.cancel()

    def close(self) -> None:
        """Remove the SQL functions, wait for the calls in flight, and release everything."""
        self._installation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<aiquery on {self.engine.label}, endpoints: {', '.join([*self.settings.endpoints, 'local'])}>"
        )
