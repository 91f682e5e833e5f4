"""The pieces of SQL that the two engines spell differently.

Each method builds SQL text. Every argument is an SQL expression, except names, keys, types and paths.
"""

import glob
import re
from collections.abc import Mapping
from pathlib import Path

from tracing_tables.schema import STRING, STRING_MAP, TIMESTAMP, VARIANT, Type


class DuckDB:
    collect = "list"
    sort = "list_sort"
    empty_list = "[]"

    def literal(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def name(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def type(self, type_: Type) -> str:
        if isinstance(type_, dict):
            return "STRUCT(" + ", ".join(f"{self.name(k)} {self.type(t)}" for k, t in type_.items()) + ")"
        if isinstance(type_, list):
            return f"{self.type(type_[0])}[]"
        return {TIMESTAMP: "TIMESTAMPTZ", STRING_MAP: "MAP(STRING, STRING)"}.get(type_, type_)

    def path(self, path: Path, pattern: str = "") -> str:
        """A path for a reading function, which would take `*`, `?` and `[` in it for a pattern."""
        return self.literal(glob.escape(str(path)) + pattern)

    def parquet(self, paths: str) -> str:
        return f"read_parquet({paths}, hive_partitioning = false)"

    def files(self, folder: Path) -> str:
        return self.parquet(self.path(folder, "/*.parquet"))

    def struct(self, fields: Mapping[str, str]) -> str:
        return "{" + ", ".join(f"'{name}': {value}" for name, value in fields.items()) + "}"

    def each(self, array: str, item: str, expression: str) -> str:
        return f"list_transform({array}, lambda {item}: {expression})"

    def variant(self, json: str) -> str:
        return f"{json}::JSON::VARIANT"

    def string_map(self, json: str) -> str:
        return f"""from_json({json}, '"MAP(VARCHAR, VARCHAR)"')"""

    def text(self, json: str, key: str | None = None) -> str:
        """A JSON value, or its member `key`: a string without its quotes, anything else as JSON."""
        path = "$" if key is None else f'$."{key}"'
        return f"json_extract_string({json}, '{path}')"


class Spark:
    collect = "collect_list"
    sort = "sort_array"
    empty_list = "array()"

    def name(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def type(self, type_: Type) -> str:
        if isinstance(type_, dict):
            return "STRUCT<" + ", ".join(f"{self.name(k)}: {self.type(t)}" for k, t in type_.items()) + ">"
        return f"ARRAY<{self.type(type_[0])}>" if isinstance(type_, list) else type_

    def files(self, folder: Path) -> str:
        # Without the scheme, a cluster would look in its default file system.
        return "parquet." + self.name("file:" + re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", folder.as_posix()))

    def struct(self, fields: Mapping[str, str]) -> str:
        return "named_struct(" + ", ".join(f"'{name}', {value}" for name, value in fields.items()) + ")"

    def each(self, array: str, item: str, expression: str) -> str:
        return f"transform({array}, {item} -> {expression})"

    def variant(self, json: str) -> str:
        return f"parse_json({json})"

    def string_map(self, json: str) -> str:
        return f"from_json({json}, '{STRING_MAP}')"

    def text(self, json: str, key: str | None = None) -> str:
        path = "$" if key is None else f'$["{key}"]'
        return f"try_variant_get(parse_json({json}), '{path}', 'STRING')"


Dialect = DuckDB | Spark
DUCKDB, SPARK = DuckDB(), Spark()


def null(sql: Dialect, type_: Type) -> str:
    return f"CAST(NULL AS {sql.type(type_)})"


def stored(type_: Type) -> Type:
    """The type as the files hold it, with JSON text in place of VARIANT."""
    if isinstance(type_, dict):
        return {name: stored(field) for name, field in type_.items()}
    if isinstance(type_, list):
        return [stored(type_[0])]
    return STRING if type_ == VARIANT else type_
