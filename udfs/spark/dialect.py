"""Spark's SQL."""

import re

from ..dialect import Dialect


def _row_hash(seed: int, columns: list[str]) -> str:
    return f"xxhash64({', '.join([str(seed), *(f'CAST({column} AS STRING)' for column in columns)])})"


SPARK = Dialect(
    sqlglot="databricks",  # only this one reads `column:field`
    quote_mark="`",
    parameter_mark=":",
    parameter_key=str,
    rename_columns=lambda subquery, names: f"SELECT * FROM {subquery} AS __result({', '.join(names)})",
    row_hash=_row_hash,
    refuses_random="count({})",
    limit_fence="spark_partition_id() >= 0",  # no stable call is moved past a nondeterministic filter
    product_hint="/*+ REPARTITION */",
    misplaced=re.compile("NON_?DETERMINISTIC"),
    unsteady=None,
    sets_up=re.compile(r"(USE|SET(?! VAR)|CREATE( OR REPLACE)? TEMP\w* (VIEW|FUNCTION)) "),
    set_up_may_call=False,
    tags_calls=False,
    splits_calls=False,
    calls_anywhere=False,
    skips_branches=False,
    merges_filters=False,
    merges_copies=False,
    outer_columns_anywhere=False,
    functions_read_ctes=False,
    fields_keep_case=False,
)
