"""Starts calls ahead of the rows that wait for them, where the engine splits a call into two halves.

A DuckDB UDF gets one vector at a time and has to finish it. So one layer submits the calls, and another collects them.
"""

from aiquery.planner.query import Query
from aiquery.planner.syntax import subquery

RULE = "sliding window"
OVERLAP_RULE = "independent calls overlap"

# `lead` holds rows back until so many more have come. With a longer offset DuckDB would read all rows
# first, and `ai.sql(...).show()` would pay for the whole table.
_LONGEST_STREAMING_LEAD = 2047
_LEADS = 2
ROWS_AHEAD = _LEADS * _LONGEST_STREAMING_LEAD


def delayed(query: Query, rows: str) -> str:
    """The same rows in the same order, each given only after some thousands more have been read."""
    for _ in range(_LEADS):
        ahead = query.fresh("ahead")
        lead = f"SELECT *, lead(true, {_LONGEST_STREAMING_LEAD}) OVER () AS {ahead} FROM {subquery(rows)}"
        # Always true. Without a use, the optimizer would drop the column.
        rows = f"SELECT * FROM {subquery(lead)} WHERE {ahead} IS NOT false"
    query.rules.append(RULE)
    return rows
