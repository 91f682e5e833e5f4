"""Plans queries around their calls. docs/planner.md describes the rules."""

import contextlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiquery.planner.estimating import Estimate
    from aiquery.planner.planning import Explanation
    from aiquery.planner.statement import Parameters
    from aiquery.registration import Registration

# The rest of the package is imported on first use: sqlglot is slow to load, and `register` does not need it.


def sql(ai: "Registration", query: str, params: "Parameters" = None, *, run: str | None = None) -> Any:
    """The engine's own relation or DataFrame for the query, planned to make the fewest calls.

    It keeps its answers, however often it is read. To ask again, call `ai.sql` again.

    Args:
        query: A query or any other statement. Where the planner is not sure, it runs untouched.
        params: The engine's parameters: a list for `?`, or a dict for `$name` (DuckDB) or `:name` (Spark).
        run: Short for `with ai.run(run):` around this call.

    >>> ai.sql("SELECT ai_query('bot', q) FROM t ORDER BY id DESC LIMIT 5").show()  # doctest: +SKIP
    """
    from aiquery.planner.running import result
    from aiquery.planner.session import Session

    with contextlib.nullcontext() if run is None else ai.run(run):
        return result(Session.of(ai, sys._getframe(1)), query, params)


def explain(ai: "Registration", query: str, params: "Parameters" = None) -> "Explanation":
    """The SQL that `ai.sql` would run, and the rules applied. It sends nothing and writes nothing.

    >>> ai.explain("SELECT ai_query('bot', q) FROM t ORDER BY id LIMIT 5").rules  # doctest: +SKIP
    ('limit first', 'sliding window')
    """
    from aiquery.planner.planning import plan
    from aiquery.planner.session import Session

    return plan(Session.of(ai, sys._getframe(1)), query, params)


def estimate(ai: "Registration", query: str, params: "Parameters" = None) -> "Estimate":
    """The calls, input tokens and cost of `ai.sql(query)`. It reads the tables, but sends and writes nothing.

    >>> ai.estimate("SELECT ai_query('bot', q) FROM t WHERE id < 100").calls  # doctest: +SKIP
    100
    """
    from aiquery.planner.estimating import estimated
    from aiquery.planner.session import Session

    return estimated(Session.of(ai, sys._getframe(1)), query, params)
