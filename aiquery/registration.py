"""`aiquery.register`, and the object that it returns."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from aiquery.agents.toolbox import Approver
from aiquery.installation import Lease, install
from aiquery.mapping import mapped
from aiquery.recipe import Recipe
from aiquery.runtime.run_blocks import RunBlock
from aiquery.settings import load_settings
from aiquery.udfs import Parameters

# These are imported on first use: sqlglot and scipy are slow to load, and `register` needs neither.
if TYPE_CHECKING:
    from aiquery.evaluation.result import Evaluation
    from aiquery.evaluation.scoring import Scorers
    from aiquery.evaluation.variants import Variant, VariantLike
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

    def __init__(self, connection: Any, recipe: Recipe, takes_any_recipe: bool) -> None:
        self._lease = Lease()
        self._installation = installation = install(connection, recipe, self._lease, takes_any_recipe)
        self.connection = connection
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

    def map(
        self, data: Any, endpoint: str, *, request: Any, output: str = "result", **options: Any
    ) -> pa.RecordBatchReader:
        """Call an endpoint for each row. The rows come back in their order, with the answers as one more column.

        Nothing is sent until the result is read, and it can be read once.

        Args:
            data: A pyarrow table, reader or dataset, a pandas or Polars frame, or a DuckDB relation.
            endpoint: The endpoint's name.
            request: The column that holds the requests.
            output: The name of the new column.
            **options: Any option of `ai_query`. For one that may differ by row, a string names its column;
                give a fixed text as `pyarrow.scalar("...")`.

        >>> ai.map(table, "bot", request="question", failOnError=False).read_all()  # doctest: +SKIP
        """
        return mapped(self.runtime, data, output, {"endpoint": endpoint, "request": request, **options})

    def evaluate(
        self,
        data: Any,
        endpoints: "str | Variant | Iterable[VariantLike] | Mapping[str, VariantLike]",
        request: str = "question",
        expected: str | None = None,
        key: str | None = None,
        scorers: "Scorers" = ("exact",),
        repeats: int = 1,
        run: str | None = None,
    ) -> "Evaluation":
        """Send every row to every variant, and score the answers. All calls are made before this returns.

        Args:
            data: A table's name, a DuckDB relation, a DataFrame or an Arrow table.
            endpoints: The variants: endpoint names, or dicts with the fields of `aiquery.evaluation.Variant`.
            request: The column to send.
            expected: The column of right answers. By default `answer`, if there is one.
            key: The column that tells rows apart. By default `id`, if there is one, or else the row's number.
            scorers: Names such as "exact", scorers of `aiquery.evaluation`, SQL expressions or functions.
            repeats: The calls that each row gets from each variant.
            run: Names the run. Do it again, and only what is missing is sent.

        >>> result = ai.evaluate("questions", ["bot-v1", "bot-v2"], scorers=["normalized"])  # doctest: +SKIP
        >>> result.compare("bot-v1", "bot-v2").difference  # doctest: +SKIP
        0.08
        """
        from aiquery.evaluation.result import evaluated
        from aiquery.evaluation.runner import Runner
        from aiquery.planner.running import result

        runner = Runner(self.runtime, self.engine, run, self.run, result)
        return evaluated(runner, data, endpoints, request, expected, key, scorers, repeats)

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
