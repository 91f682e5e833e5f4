"""Puts declared functions into DuckDB and Spark. It knows engines and Arrow, not HTTP or models.

Imports inside this package are relative, because its user may load it under another name.
"""

from .contract import LABEL, PLACE, Binding, Host, Parameter, Signature, Stream, Task, Usage, UsageError
from .duckdb.engine import DuckDBEngine
from .engines import Engine, engine_kind, spark_engine
from .joining import joined
from .pump import pump

__all__ = [
    "LABEL",
    "PLACE",
    "Binding",
    "DuckDBEngine",
    "Engine",
    "Host",
    "Parameter",
    "Signature",
    "Stream",
    "Task",
    "Usage",
    "UsageError",
    "engine_kind",
    "joined",
    "pump",
    "spark_engine",
]
