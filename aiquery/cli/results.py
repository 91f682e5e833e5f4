"""Prints and writes a query's result. Each reads the result exactly once, since reading makes the calls.

DuckDB writes every format, for Spark's results too.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from aiquery.errors import SetupError

_COPY_OPTIONS = {
    # DuckDB holds a row group in memory, and by default that has 122,880 rows of any length.
    ".parquet": "FORMAT parquet, ROW_GROUP_SIZE_BYTES '64MB'",
    ".csv": "FORMAT csv",
    ".jsonl": "FORMAT json",
    ".json": "FORMAT json, ARRAY",
}
# What a spreadsheet would run, and the numbers that merely start like it. DuckDB reads these patterns too.
_FORMULA = "[\t\r]|[ \t\r\n]*[-+=@\uff0b\uff0d\uff1d\uff20]"
_NUMBER = r" *[-+][$€£]?([0-9][0-9,]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?%?[ \r\n]*"
_TYPES_WITH_ANY_TEXT = ("varchar", "enum", "blob", "union", "variant")
_ROWS_A_PAGE = 500
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def check_writable(path: Path) -> None:
    """Refuse a bad path now, before any call is paid for."""
    if path.suffix.lower() not in _COPY_OPTIONS:
        raise SetupError(f"Cannot tell the format of {path}. End its name in .parquet, .csv or .jsonl.")
    check_folder(path)


def check_folder(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(
            f"Cannot write {path}. Choose a file in a folder that exists and that you may write."
        )


def write(relation: duckdb.DuckDBPyRelation | None, path: Path) -> None:
    """Write the rows. If that fails, an earlier file at `path` is left as it was."""
    if relation is None:
        raise SetupError(f"The last statement has no result to write to {path}. End with a SELECT.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".aiquery-") as folder:
        draft = Path(folder, "result").absolute()
        quoted = str(draft).replace("'", "''")
        suffix = path.suffix.lower()
        rows = f"(SELECT {_without_formulas(relation)} FROM __result)" if suffix == ".csv" else "__result"
        relation.query("__result", f"COPY {rows} TO '{quoted}' ({_COPY_OPTIONS[suffix]})")
        draft.replace(path)


def _without_formulas(relation: duckdb.DuckDBPyRelation) -> str:
    """A select list that puts an apostrophe before each cell and header that a spreadsheet would run."""
    columns = []
    for number, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        cell = f"#{number}"
        if kind.id in _TYPES_WITH_ANY_TEXT:
            cell += "::VARCHAR"
            runs = f"regexp_matches({cell}, '^({_FORMULA})') AND NOT regexp_full_match({cell}, '{_NUMBER}')"
            cell = f"CASE WHEN {runs} THEN chr(39) || {cell} ELSE {cell} END"
        header = f"'{name}" if re.match(_FORMULA, name) and not re.fullmatch(_NUMBER, name) else name
        columns.append(cell + ' AS "' + header.replace('"', '""') + '"')
    return ", ".join(columns)


def show(relation: duckdb.DuckDBPyRelation, form: str) -> None:
    if form == "table":
        table: pa.Table = relation.select("COLUMNS(*)::VARCHAR").to_arrow_table()
        for start in range(0, max(1, len(table)), _ROWS_A_PAGE):
            columns = [column.to_pylist() for column in table.slice(start, _ROWS_A_PAGE).columns]
            print_table(relation.columns, zip(*columns, strict=True))
        return
    with tempfile.TemporaryDirectory() as folder:
        write(relation, path := Path(folder, f"result.{form}"))
        with path.open("rb") as written:
            shutil.copyfileobj(written, sys.stdout.buffer)
        sys.stdout.flush()


def print_table(names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut, and no value is read as markup or as a terminal's control code."""
    table = Table(
        *(Column(_cell(name), overflow="fold") for name in names), box=box.SIMPLE_HEAD, show_edge=False
    )
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 100_000  # in a pipe, a row stays on its line
    console.print(table)


def _cell(value: object) -> Text:
    return Text(("NULL" if value is None else str(value)).translate(_CONTROL_CHARACTERS))
