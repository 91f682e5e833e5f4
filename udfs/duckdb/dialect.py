"""DuckDB's SQL."""

import re

from ..dialect import Dialect

UNSTEADY = re.compile(
    r"\b(random|\w*uuid\w*|nextval|now|today|get_current_\w+)\s*\(|\b(USING\s+SAMPLE|TABLESAMPLE|current_(date|time\w*))\b",
    re.IGNORECASE,
)


def _rename_columns(subquery: str, names: list[str]) -> str:
    """By position, since a column list would change a name that comes twice."""
    return f"SELECT {', '.join(f'#{n} AS {name}' for n, name in enumerate(names, 1))} FROM {subquery}"


DUCKDB = Dialect(
    sqlglot="duckdb",
    quote_mark='"',
    parameter_mark="$",
    parameter_key=str.lower,
    rename_columns=_rename_columns,
    row_hash=lambda seed, columns: f"hash({', '.join([str(seed), *columns])})",
    refuses_random="try({})",
    limit_fence=None,
    product_hint=None,
    misplaced=re.compile("side effects|volatile|Referenced table"),  # the last is for a field of an alias
    unsteady=UNSTEADY,
    # A new session's database is in memory.
    sets_up=re.compile(r"(SET|USE|LOAD|INSERT|CREATE( OR REPLACE)?( TEMP\w*)? (TABLE|VIEW|MACRO|FUNCTION)) "),
    set_up_may_call=True,
    tags_calls=True,
    splits_calls=True,
    calls_anywhere=True,
    skips_branches=True,
    merges_filters=True,
    merges_copies=True,
    outer_columns_anywhere=True,
    functions_read_ctes=True,
    fields_keep_case=True,
)
