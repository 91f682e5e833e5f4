"""One face for both engines, so that each behaviour is tested once."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiquery


def everything_in(folder):
    """The text of all files. Parquet is compressed, so a search of its bytes would miss things."""
    return "".join(
        str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_text("latin-1")
        for file in folder.rglob("*")
        if file.is_file()
    )


class Engine:
    def __init__(self, connection, server, folder):
        self.connection, self.server, self.folder = connection, server, folder
        self.ai = None

    def register(self, endpoints=None, **settings):
        """The counting server's `model`, `bot` and `embed`, adjusted by or next to `endpoints`."""
        known = self.server.endpoints
        for name, endpoint in (endpoints or {}).items():
            known[name] = known.get(name, {}) | endpoint
        defaults = {
            "state_dir": self.folder / "state",
            "warehouse": self.folder / "warehouse",
            "retry_delay": 0.02,
        }
        self.ai = aiquery.register(self.connection, endpoints=known, **defaults | settings)
        return self.ai

    def questions(self, count, distinct=None, partitions=2):
        """The table `t(id, q)`, where q is 'q0', 'q1' and so on."""
        ids = range(count)
        self.table("t", {"id": ids, "q": [f"q{i % (distinct or count)}" for i in ids]}, partitions)

    def rows(self, query):
        """Tuples, in which a struct is a dict."""
        columns = self.arrow(query).columns
        return list(zip(*(column.to_pylist(maps_as_pydicts="strict") for column in columns), strict=True))

    def column(self, query):
        return [row[0] for row in self.rows(query)]

    def value(self, query):
        (value,) = self.column(query)
        return value

    def arrow(self, query):
        return self.to_arrow(self.connection.sql(query) if isinstance(query, str) else query)

    def error(self, query):
        """Our own error, with which the query has to fail."""
        with pytest.raises(Exception) as caught:
            self.arrow(query)
        return aiquery.own_error(caught.value) or caught.value

    def close(self):
        if self.ai:
            self.ai.close()


class DuckDB(Engine):
    name = "duckdb"

    def table(self, name, columns, partitions=2):
        self.connection.register("incoming", pa.table(columns))
        self.connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM incoming")

    def to_arrow(self, relation):
        return relation.to_arrow_table()

    def fetch(self, query):
        return self.connection.sql(query).fetchall()

    def array(self, *items):
        return f"[{', '.join(items)}]"

    def struct(self, **fields):
        return "{" + ", ".join(f"'{name}': {value}" for name, value in fields.items()) + "}"

    def text(self, value):
        return "'" + value.replace("'", "''") + "'"


class Spark(Engine):
    name = "spark"

    def table(self, name, columns, partitions=2):
        """Files, as Spark's optimizer would evaluate part of a query over a local table."""
        table, folder = pa.table(columns), self.folder / f"{name}-{len(list(self.folder.iterdir()))}"
        folder.mkdir()
        size = max(1, -(-len(table) // partitions))
        for part in range(partitions):
            pq.write_table(table.slice(part * size, size), folder / f"{part:03}.parquet")
        self.connection.conf.set("spark.sql.files.minPartitionNum", str(10 * partitions))
        self.connection.read.parquet(str(folder)).createOrReplaceTempView(name)

    def to_arrow(self, frame):
        return frame.toArrow()

    def fetch(self, query):
        return self.connection.sql(query).collect()

    def array(self, *items):
        return f"array({', '.join(items)})"

    def struct(self, **fields):
        return "named_struct(" + ", ".join(f"'{name}', {value}" for name, value in fields.items()) + ")"

    def text(self, value):
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
