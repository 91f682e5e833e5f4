"""Installs a host's functions in a Spark session."""

import contextlib
import json
import os
import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pyspark.sql import Column, functions

from ..contract import Binding, Host, Usage, UsageError
from ..engines import engine_kind
from .analyzer import Analyzer, latest_execution
from .calls import Calls
from .functions import plain_udf, typed_udf
from .relay import Relay
from .worker import OnDriver, OnExecutors

# With Spark's defaults, a worker goes on for thousands of rows after a LIMIT is met or its job is
# cancelled, because its output sits in buffers and no write fails.
_PROMPT_STOP = {
    "spark.sql.execution.pandas.udf.buffer.size": "4",
    "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled": "false",
}
_ENCRYPTION = (
    "spark.network.crypto.enabled",
    "spark.ssl.rpc.enabled",
    "spark.authenticate.enableSaslEncryption",
)


class SparkEngine:
    def __init__(
        self,
        spark: Any,
        host: Host,
        prefix: str,
        executor_host: Callable[[Path], Host] | None,
        relay_port: int,
    ) -> None:
        self._spark = spark
        self._host = host
        self._prefix = prefix
        self._undo = contextlib.ExitStack()
        self._relay: Relay | None = None
        self._calls: Calls | None = None
        try:
            self._placement = OnExecutors(executor_host) if executor_host else self._start_relay(relay_port)
            self._install(prefix)
        except BaseException:
            self.close()
            raise
        for key, value in _PROMPT_STOP.items():
            # A managed service may refuse a setting. Its workers then stop later, and nothing else changes.
            with contextlib.suppress(Exception):
                before = spark.conf.get(key, None)
                spark.conf.set(key, value)
                self._undo.callback(self._restore, key, before)

    def column(self, function: str, arguments: Mapping[str, Any]) -> Column:
        """A call as a Column. Constants are plain Python values, and the other arguments Columns."""
        signature = self._host.signatures[function]
        matched = signature.match((), arguments.items())
        constants = {p.name: value for p, value in matched.items() if p.constant}
        columns = {p.name: value for p, value in matched.items() if not p.constant}
        if engine_kind(self._spark) == "spark":  # the analyzer knows the columns, and not only their names
            given = columns | {name: _literal(value) for name, value in constants.items()}
            ordered = (given.get(parameter.name, functions.lit(None)) for parameter in signature.parameters)
            return functions.call_function(self._prefix + function, *ordered)
        for name, value in constants.items():
            if isinstance(value, Column):
                raise UsageError(f"On Spark Connect, pass '{name}' of {function} as a plain Python value.")
        row = functions.struct(*(value.alias(name) for name, value in columns.items()))
        udf, _ = self._udf(Usage(function, json.dumps(constants), tuple(columns)), repr(row), in_view=False)
        call: Column = udf(row)
        return call

    def building(self, result: str) -> contextlib.AbstractContextManager[None]:
        """The calls that this thread analyses meanwhile belong to this result, those in views too."""
        return self._calls.building(result) if self._calls else contextlib.nullcontext()

    def cancel(self) -> None:
        # A signal may arrive while this thread is in the middle of a call to the JVM.
        thread = threading.Thread(target=self._cancel, name="aiquery-cancel", daemon=True)
        thread.start()
        thread.join(5)

    def _cancel(self) -> None:
        with contextlib.suppress(Exception):  # the session may be stopped already
            if self._relay:
                self._relay.cancelled_up_to = latest_execution(self._spark)
            elif engine_kind(self._spark) == "connect":
                self._spark.interruptAll()
            else:
                self._spark.sparkContext.cancelAllJobs()

    def is_stopped(self) -> bool:
        """It asks neither the JVM nor a server."""
        if engine_kind(self._spark) == "connect":
            return bool(self._spark.is_stopped)
        return self._spark.sparkContext._jsc is None

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the session may be stopped already
            self._undo.close()

    def _install(self, prefix: str) -> None:
        signatures = {prefix + name: signature for name, signature in self._host.signatures.items()}
        if isinstance(self._placement, OnExecutors) and engine_kind(self._spark) == "connect":
            for name, signature in signatures.items():
                self._spark.udf.register(name, plain_udf(self._placement, signature))
        else:
            self._use_this_python()
            analyzer = Analyzer(self._spark, self._udf, self._calls)
            for name, signature in signatures.items():
                analyzer.register(name, signature)
        for name in signatures:
            self._undo.callback(self._spark.sql, f"DROP TEMPORARY FUNCTION IF EXISTS `{name}`")

    def _use_this_python(self) -> None:
        """Local workers would start whichever `python3` is on the PATH, which may lack our packages."""
        context = self._spark.sparkContext
        if context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
            self._undo.callback(setattr, context, "pythonExec", context.pythonExec)
            context.pythonExec = sys.executable

    def _udf(self, usage: Usage, columns: str, in_view: bool) -> tuple[Any, Binding]:
        """No two are equal, or Spark's cache would take one for another. But it has to recognise a view."""
        binding = self._host.bind(usage)
        site = "" if in_view and self._calls else f"{columns} {secrets.token_hex(8)}"
        return typed_udf(self._placement, usage, binding, site), binding

    def _start_relay(self, port: int) -> OnDriver:
        conf = self._spark.sparkContext.getConf()
        advertise = conf.get("spark.driver.host")
        # In local mode the workers are on this machine, so nothing else needs to reach the relay.
        if self._spark.sparkContext.master.partition("[")[0] == "local":
            bind = advertise = "127.0.0.1"
        else:
            bind = conf.get("spark.driver.bindAddress", advertise)
        encrypted = any(conf.get(key, "false").lower() == "true" for key in _ENCRYPTION)
        calls = self._calls = Calls(self._spark)
        self._undo.callback(calls.close)
        relay = self._relay = Relay(self._host, calls, bind, advertise, port, encrypted)
        self._undo.callback(relay.close)
        return OnDriver(relay.address)

    def _restore(self, key: str, value: str | None) -> None:
        if value is None:
            self._spark.conf.unset(key)
        else:
            self._spark.conf.set(key, value)


def _literal(value: Any) -> Column:
    return functions.lit(json.dumps(value) if isinstance(value, dict) else value)
