"""The features, and how each interface is asked for one.

An interface gives a function that takes a Parquet file, makes the calls for its rows and counts the answers.
"""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.dataset as ds

import aiquery
from benchmarks.measuring import duckdb_connection, spark_session

Run = Callable[[Path], int]

LIMIT = 256
TYPE = "STRUCT<text: STRING, score: DOUBLE, tags: ARRAY<STRING>, day: DATE>"
SPARK_OPTIONS = (
    "spark.sql.execution.pandas.udf.buffer.size",
    "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled",
)


@dataclass(frozen=True)
class Feature:
    endpoint: str = "responses"
    function: str = "ai_query"
    options: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    run: str | None = None
    """A named run, which is timed when it is done again."""
    unset: tuple[str, ...] = ()
    """Spark options that are put back to their defaults."""

    def query(self, file: Path, on_spark: bool = False) -> str:
        options = "".join(f", {name} => '{value}'" for name, value in self.options.items())
        table = f"parquet.`{file}`" if on_spark else f"'{file}'"
        return f"SELECT id, {self.function}('{self.endpoint}', q{options}) AS r FROM {table}"


FEATURES = {
    "chat": Feature("chat"),
    "streamed chat": Feature("streamed"),
    "agent": Feature(),
    "durable agent": Feature("invocations"),
    "completions": Feature("completions"),
    "supervisor client": Feature("supervisor"),
    "agent loop": Feature("supervisor/chat"),
    "embeddings": Feature("embeddings"),
    "custom model": Feature("dataframe", options={"returnType": "DOUBLE"}),
    "typed": Feature("chat", options={"returnType": TYPE}),
    "ai_invoke": Feature(function="ai_invoke"),
    "traced": Feature(settings={"trace_destination": "main.agents.bench"}),
    "resume": Feature(run="again"),
    "evaluate": Feature(function="evaluate"),
    "Spark's own settings": Feature(unset=SPARK_OPTIONS),
}
EVALUATED = {"request": "q", "expected": "q", "key": "id"}


def endpoints(url: str) -> dict[str, dict[str, str]]:
    protocols = ("chat", "responses", "invocations", "completions", "supervisor", "embeddings", "dataframe")
    declared = {name: {"url": f"{url}/0/0/0", "protocol": name, "model": "small"} for name in protocols}
    return declared | {"streamed": declared["chat"] | {"mode": "stream"}}


def answers_in(path: str) -> int:
    return ds.dataset(path).count_rows()


@contextlib.contextmanager
def registered(connection: Any, url: str, feature: Feature, **settings: Any) -> Iterator[Any]:
    settings |= {"endpoints": endpoints(url), "max_concurrency": LIMIT, **feature.settings}
    with (
        aiquery.register(connection, **settings) as ai,
        ai.run(feature.run) if feature.run else contextlib.nullcontext(),
    ):
        yield ai


def evaluated(ai: Any, feature: Feature, data: Any) -> int:
    return ai.evaluate(data, [feature.endpoint], **EVALUATED).summary()["scored"][0].as_py()


@contextlib.contextmanager
def on_duckdb(url: str, feature: Feature, planned: bool = False) -> Iterator[Run]:
    def run(file: Path) -> int:
        if feature.function == "evaluate":
            return evaluated(ai, feature, ai.connection.read_parquet(str(file)))
        (ai if planned else ai.connection).sql(feature.query(file)).write_parquet("out.parquet")
        return answers_in("out.parquet")

    with registered(duckdb_connection(), url, feature) as ai:
        yield run


@contextlib.contextmanager
def by_map(url: str, feature: Feature) -> Iterator[Run]:
    def run(file: Path) -> int:
        rows = ai.connection.read_parquet(str(file))
        return sum(map(len, ai.map(rows, feature.endpoint, request="q", **feature.options)))

    with registered(duckdb_connection(), url, feature) as ai:
        yield run


@contextlib.contextmanager
def by_command(url: str, feature: Feature) -> Iterator[Run]:
    def run(file: Path) -> int:
        arguments = ["sql", feature.query(file)]
        if feature.function == "evaluate":
            columns = [f"--{name}={column}" for name, column in EVALUATED.items()]
            arguments = ["eval", str(file), "-e", feature.endpoint, *columns]
        arguments += ["-o", "out.parquet", *(["--run", feature.run] if feature.run else [])]
        subprocess.run([sys.executable, "-m", "aiquery", *arguments], check=True, stdout=subprocess.DEVNULL)
        return answers_in("out.parquet")

    settings = {"max_concurrency": LIMIT, **feature.settings}
    for name, endpoint in endpoints(url).items():
        settings |= {f"endpoints.{name}.{key}": value for key, value in endpoint.items()}
    Path("aiquery.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    yield run


@contextlib.contextmanager
def on_spark(url: str, feature: Feature, connect: bool = False) -> Iterator[Run]:
    from aiquery import columns

    def run(file: Path) -> int:
        rows = spark.read.parquet(str(file))
        if feature.function == "evaluate":
            return evaluated(ai, feature, rows)
        if connect:  # its SQL has no typed results
            call = getattr(columns, feature.function)(feature.endpoint, "q", **feature.options)
            result = rows.select("id", call.alias("r"))
        else:
            result = spark.sql(feature.query(file, on_spark=True))
        result.write.parquet(str(Path("out").absolute()), mode="overwrite")
        return answers_in("out")

    spark = spark_session(remote=connect)
    placement = {"placement": "executors", "task_slots": 2} if connect else {}
    with registered(spark, url, feature, **placement) as ai:
        for option in feature.unset:
            spark.conf.unset(option)
        yield run


@dataclass(frozen=True)
class Interface:
    prepare: Callable[[str, Feature], contextlib.AbstractContextManager[Run]]
    offers: Callable[[Feature], bool]
    on_spark: bool = False


INTERFACES = {
    "DuckDB": Interface(on_duckdb, lambda f: not f.unset),
    "ai.sql": Interface(
        functools.partial(on_duckdb, planned=True), lambda f: not f.unset and f.function != "evaluate"
    ),
    "ai.map": Interface(by_map, lambda f: not f.unset and f.function == "ai_query"),
    "CLI": Interface(by_command, lambda f: not f.unset),
    "Spark": Interface(on_spark, lambda f: True, on_spark=True),
    "Connect": Interface(
        functools.partial(on_spark, connect=True), lambda f: not (f.unset or f.run), on_spark=True
    ),
}
