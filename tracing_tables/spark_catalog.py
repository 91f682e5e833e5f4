"""Gives the trace tables their names in Spark."""

import warnings
import zipfile
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracing_tables.destination import Destination
from tracing_tables.dialects import SPARK
from tracing_tables.folders import Folders, Warehouse, draft_of
from tracing_tables.storage import open_tables
from tracing_tables.views import VIEW_COMMENT, View, calls_query, name_taken, views

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_CATALOG_CLASS = "tracing_tables.TraceCatalog"
_SESSION_CATALOG = "spark_catalog"


def expose_spark(
    spark: "SparkSession", warehouse: Warehouse, destination: Destination, calls_view: str = "ai_calls"
) -> str:
    """Name a destination's tables in the session, and return the `catalog.schema` that has them.

    That is the destination's own, unless we cannot add a catalog of that name: then it is
    `spark_catalog.<schema>`, with a warning. Exposing again points the names at the new warehouse.

    A query then reads an attribute as `attributes:['mlflow.spanType']::string`.
    """
    folders = Folders.of(warehouse, destination)
    open_tables(folders)
    catalog, schema = destination.catalog_name, destination.schema_name
    if catalog != _SESSION_CATALOG and (obstacle := _add_catalog(spark, catalog)):
        catalog = _SESSION_CATALOG
        warnings.warn(
            f"The trace tables are {catalog}.{schema}.{destination.table_prefix}_* in this session, "
            f"and not {destination}_*, because {obstacle}.",
            stacklevel=2,
        )
    if catalog == _SESSION_CATALOG:
        _create_views(spark, schema, views(SPARK, folders))
    else:
        _set_views(spark, f"spark.sql.catalog.{catalog}.{schema}", views(SPARK, folders))
    spark.sql(f"CREATE OR REPLACE TEMP VIEW {SPARK.name(calls_view)} AS {calls_query(SPARK, folders)}")
    return f"{catalog}.{schema}"


def _add_catalog(spark: "SparkSession", name: str) -> str | None:
    """Put our catalog class under `name`, or say why that cannot be done."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException
    from pyspark.sql import SparkSession

    if not isinstance(spark, SparkSession) or not hasattr(spark, "_jsparkSession"):
        return "Spark Connect cannot load our catalog class"
    setting = f"spark.sql.catalog.{name}"
    current = spark.conf.get(setting, None)
    if current == _CATALOG_CLASS:
        return None
    hidden_schema = f"{_SESSION_CATALOG}.{SPARK.name(name)}"  # a catalog hides a schema of the same name
    if current or name in ("system", "session", "builtin") or spark.catalog.databaseExists(hidden_schema):
        return f"the name {name!r} is in use"
    try:
        spark.sql(f"ADD JAR '{_catalog_jar(spark).as_uri()}'")
        spark.conf.set(setting, _CATALOG_CLASS)
        spark._jsparkSession.sessionState().catalogManager().catalog(name)
    except (Py4JError, PySparkException):
        spark.conf.unset(setting)
        return f"our catalog class does not load in Spark {spark.version}"
    return None


def _catalog_jar(spark: "SparkSession") -> Path:
    """Compile the class with the compiler that Spark ships, into a folder that ends with the application."""
    from pyspark import SparkFiles

    jar = Path(SparkFiles.getRootDirectory()) / "tracing_tables" / "trace-catalog.jar"
    if not jar.exists():
        jvm: Any = spark._jvm
        compiler = jvm.org.codehaus.janino.SimpleCompiler()
        compiler.setTargetVersion(8)
        compiler.cook(files(__package__).joinpath("TraceCatalog.java").read_text())
        jar.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(draft_of(jar), "w") as archive:
            for name, code in compiler.getBytecodes().items():
                archive.writestr(name.replace(".", "/") + ".class", bytes(code))
        draft_of(jar).replace(jar)
    return jar


def _set_views(spark: "SparkSession", schema_setting: str, definitions: list[View]) -> None:
    names = set((spark.conf.get(f"{schema_setting}.views", None) or "").split(","))
    for view in definitions:
        columns = ", ".join(f"{SPARK.name(name)} {SPARK.type(type_)}" for name, type_ in view.columns.items())
        spark.conf.set(f"{schema_setting}.{view.name}.columns", columns)
        spark.conf.set(f"{schema_setting}.{view.name}.query", view.query)
        names.add(view.name)
    spark.conf.set(f"{schema_setting}.views", ",".join(sorted(names)))


def _create_views(spark: "SparkSession", schema: str, definitions: list[View]) -> None:
    qualifier = f"{_SESSION_CATALOG}.{SPARK.name(schema)}"
    spark.sql(f"CREATE SCHEMA IF NOT EXISTS {qualifier}")
    for view in definitions:
        name = f"{qualifier}.{SPARK.name(view.name)}"
        if spark.catalog.tableExists(name) and spark.catalog.getTable(name).description != VIEW_COMMENT:
            raise name_taken(f"{_SESSION_CATALOG}.{schema}.{view.name}")
        spark.sql(f"CREATE OR REPLACE VIEW {name} COMMENT '{VIEW_COMMENT}' AS {view.query}")
