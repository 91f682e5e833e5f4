"""Puts declared functions into DuckDB and Spark. It knows engines and Arrow, not HTTP or models.

`contract.py` is what this package asks of its user, and `engine.py` and `dialect.py` are what it offers. Each engine's
adapter has the same four files: `engine.py`, `dialect.py`, `functions.py` and `results.py`.

Imports inside this package are relative, because its user may load it under another name.
"""

from .adapters import DIALECTS, engine_for, read_batches
from .contract import LABEL, PLACE, Binding, Host, Parameter, Signature, Stream, Task, Usage, UsageError
from .dialect import Dialect
from .engine import Definition, Engine, Options, Parameters, Schema, WouldRun
from .joining import joined
from .pump import pump

__all__ = [
    "DIALECTS",
    "LABEL",
    "PLACE",
    "Binding",
    "Definition",
    "Dialect",
    "Engine",
    "Host",
    "Options",
    "Parameter",
    "Parameters",
    "Schema",
    "Signature",
    "Stream",
    "Task",
    "Usage",
    "UsageError",
    "WouldRun",
    "engine_for",
    "joined",
    "pump",
    "read_batches",
]
