"""`aiquery.register`, and the object that it returns."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from aiquery import evaluation, mapping, planner
from aiquery.installation import Lease, install
from aiquery.recipe import Approver, Recipe
from aiquery.runtime.run_blocks import RunBlock
from aiquery.settings import load_settings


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

    sql = planner.sql
    explain = planner.explain
    estimate = planner.estimate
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
