"""Prints and writes a query's result. Each reads the result exactly once, since reading makes the calls."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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
_ROWS_A_PAGE = 500
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def as_relation(result: Any) -> duckdb.DuckDBPyRelation | None:
    """DuckDB writes every format, for Spark too. None for a statement without a result."""
    if result is None or isinstance(result, duckdb.DuckDBPyRelation):
        return result
    return duckdb.connect().from_arrow(result.toArrow()) if result.columns else None


def check_writable(path: Path) -> None:
    """Before any call is paid for."""
    if path.suffix.lower() not in _COPY_OPTIONS:
        raise SetupError(f"Cannot tell the format of {path}. End its name in .parquet, .csv or .jsonl.")
    check_folder(path)


def check_folder(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(
            f"Cannot write {path}. Choose a file in a folder that exists and that you may write."
        )


def write(relation: duckdb.DuckDBPyRelation | None, path: Path) -> None:
    """The file appears whole, or stays as it was."""
    if relation is None:
        raise SetupError(f"The last statement has no result to write to {path}. End with a SELECT.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".aiquery-") as folder:
        draft = Path(folder, "result").absolute()
        quoted = str(draft).replace("'", "''")
        relation.query("__result", f"COPY __result TO '{quoted}' ({_COPY_OPTIONS[path.suffix.lower()]})")
        draft.replace(path)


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
