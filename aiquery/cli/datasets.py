"""Reads the file of `aiquery eval`, a batch at a time. Text stays as it is written."""

import csv
import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from aiquery.errors import SetupError, excerpt

_GUESSED_TYPES = re.compile(r"^DOUBLE$|\b(JSON|UUID|DATE|TIME(STAMP)?( WITH TIME ZONE)?)(?=$|[,)\[])")
_ROWS_A_BATCH = 256


def read_dataset(path: Path, request: str, expected: str) -> duckdb.DuckDBPyRelation | pa.RecordBatchReader:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".jsonl", ".json", ".parquet"):
        raise SetupError(
            f"Cannot tell the format of {path}. End its name in .csv, .tsv, .jsonl, .json or .parquet."
        )
    if not path.is_file():
        raise SetupError(f"There is no file {path}.")
    if suffix in (".csv", ".tsv"):
        return _delimited(path)
    file = glob.escape(str(path.absolute()))
    return duckdb.connect().read_parquet(file) if suffix == ".parquet" else _json(file, request, expected)


def _json(file: str, request: str, expected: str) -> duckdb.DuckDBPyRelation:
    """Left to guess, the reader turns "9:05:00" into a time, 4 into 4.0, and "x" in a mixed column into '"x"'."""
    connection, types = duckdb.connect(), {}
    guessed = connection.read_json(file, sample_size=-1)
    for name, kind in zip(guessed.columns, map(str, guessed.types), strict=True):
        types[name] = _GUESSED_TYPES.sub("VARCHAR", kind)
        if name.lower() not in (request.lower(), expected.lower()) or not re.match("JSON$|STRUCT", kind):
            continue
        cells = connection.read_json(file, columns={name: "JSON"}).select("#1 AS cell")
        ((forms, shapes),) = cells.aggregate(
            "count(DISTINCT json_type(cell) = 'ARRAY'), count(DISTINCT list_sort(json_keys(cell)))"
        ).fetchall()
        if forms > 1:
            raise SetupError(
                f"Only some values of '{excerpt(name)}' are arrays. Write all of them as arrays."
            )
        # One STRUCT would expect NULL in the fields that a row leaves out, and text where types are mixed.
        if name.lower() == expected.lower() and kind.endswith(")") and (shapes > 1 or " JSON" in kind):
            types[name] = "VARCHAR"
    return connection.read_json(file, columns=types)


def _delimited(path: Path) -> pa.RecordBatchReader:
    rows = _rows(path)
    names = [name or f"column{i}" for i, name in enumerate(next(rows, ()))]
    schema = pa.schema((name, pa.string()) for name in names)

    def batches() -> Iterator[pa.RecordBatch]:
        while some := list(itertools.islice(rows, _ROWS_A_BATCH)):
            yield pa.record_batch(list(zip(*some, strict=True)), schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _separator(header: str) -> str:
    """A header without one is a single name, and NUL leaves each line in one piece."""
    unquoted = re.sub('"[^"]*"', "", header)
    return "\t" if "\t" in unquoted.strip() else max("\0,;|\t", key=unquoted.count)


def _rows(path: Path) -> Iterator[list[str | None]]:
    """The header, and then each row that has a value."""
    csv.field_size_limit(2**31 - 1)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            separator = _separator(next((line for line in file if line.strip()), ""))
            file.seek(0)
            # The strict reader refuses spaces after a closing quote.
            padded = re.compile(rf'(?<=[^" {separator}])("(?:"")*) +(?=[{separator}\r\n]|$)')
            lines = (padded.sub(r"\1", line) if '" ' in line else line for line in file)
            reader, width = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), None
            for row in reader:
                if any(cells := [cell.strip(" ") or None for cell in row]):
                    if len(cells) != (width := width or len(cells)):
                        raise csv.Error(f"it has {len(cells)} values, and the header {width}")
                    yield cells
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8. Save it in that encoding.") from None
    except csv.Error as error:
        raise SetupError(
            f"Line {reader.line_num:,} of {path} does not fit the table: {excerpt(error)}. Start the file with its "
            'header, and quote each value that holds a separator or a quote, as in "say ""hi"", please".'
        ) from None
