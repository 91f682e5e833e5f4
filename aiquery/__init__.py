"""`ai_query(...)` for open Spark and DuckDB.

>>> import aiquery, duckdb
>>> con = duckdb.connect()
>>> ai = aiquery.register(con)
>>> con.sql("SELECT ai_query('local', 'Name a colour.')").show()  # doctest: +SKIP
"""

import importlib
from typing import TYPE_CHECKING, Any

from aiquery.errors import (
    AiQueryError,
    BudgetError,
    CancelledError,
    JournalError,
    RowError,
    SetupError,
    UnavailableError,
    own_error,
)

if TYPE_CHECKING:
    from aiquery.protocols.messages import ToolCall
    from aiquery.registration import Registration, register
    from aiquery.settings import Endpoint, Settings

__all__ = [
    "AiQueryError",
    "BudgetError",
    "CancelledError",
    "Endpoint",
    "JournalError",
    "Registration",
    "RowError",
    "Settings",
    "SetupError",
    "ToolCall",
    "UnavailableError",
    "own_error",
    "register",
]

# Loaded on first use: the command line and Spark's workers import this package, and need none of them.
_MODULE_OF = {
    "Endpoint": "settings",
    "Settings": "settings",
    "Registration": "registration",
    "register": "registration",
    "ToolCall": "protocols.messages",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'aiquery' has no attribute '{name}'")
    return getattr(importlib.import_module(f"aiquery.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
