"""Installs a host's functions in a Spark session."""

import contextlib
import os
import secrets
import sys
import threading
from typing import Any

from ..contract import Binding, Host, Signature, Usage
from ..engine import Functions, Options
from .analyzer import Analyzer, latest_execution
from .arrow_udfs import plain_udf, typed_udf
from .calls import Calls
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


class SparkFunctions(Functions):
    def __init__(self, spark: Any, host: Host, options: Options) -> None:
        self._spark, self.host, self.prefix = spark, host, options.prefix
        self._undo = contextlib.ExitStack()
        self._relay: Relay | None = None
        self._calls: Calls | None = None
        try:
            make_host = options.executor_host
            self._placement = OnExecutors(make_host) if make_host else self._start_relay(options.relay_port)
            signatures = {self.prefix + name: signature for name, signature in host.signatures.items()}
            self._register(signatures)
            for name in signatures:
                self._undo.callback(spark.sql, f"DROP TEMPORARY FUNCTION IF EXISTS `{name}`")
        except BaseException:
            self.close()
            raise
        for key, value in _PROMPT_STOP.items():
            # A managed service may refuse a setting. Its workers then stop later, and nothing else changes.
            with contextlib.suppress(Exception):
                before = spark.conf.get(key, None)
                spark.conf.set(key, value)
                self._undo.callback(self._restore, key, before)

    def building(self, result: str) -> contextlib.AbstractContextManager[None]:
        return self._calls.building(result) if self._calls else contextlib.nullcontext()

    def cancel(self) -> None:
        def quietly() -> None:
            with contextlib.suppress(Exception):  # the session may be stopped already
                self._cancel()

        # A signal may arrive while this thread is in the middle of a call to the JVM.
        thread = threading.Thread(target=quietly, name="aiquery-cancel", daemon=True)
        thread.start()
        thread.join(5)

    def _cancel(self) -> None:
        if self._relay:
            self._relay.cancelled_up_to = latest_execution(self._spark)
        else:
            self._spark.sparkContext.cancelAllJobs()

    def needs_keeping(self) -> bool:
        """PySpark tells nobody that a session has stopped. This asks neither the JVM nor a server."""
        return self._spark.sparkContext._jsc is not None

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the session may be stopped already
            self._undo.close()

    def _register(self, signatures: dict[str, Signature]) -> None:
        self._use_this_python()
        analyzer = Analyzer(self._spark, self.udf, self._calls)
        for name, signature in signatures.items():
            analyzer.register(name, signature)

    def _use_this_python(self) -> None:
        """Local workers would start whichever `python3` is on the PATH, which may lack our packages."""
        context = self._spark.sparkContext
        if context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
            self._undo.callback(setattr, context, "pythonExec", context.pythonExec)
            context.pythonExec = sys.executable

    def udf(self, usage: Usage, columns: str, in_view: bool) -> tuple[Any, Binding]:
        """No two are equal, or Spark's cache would take one for another. But it has to recognise a view."""
        binding = self.host.bind(usage)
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
        relay = self._relay = Relay(self.host, calls, bind, advertise, port, encrypted)
        self._undo.callback(relay.close)
        return OnDriver(relay.address)

    def _restore(self, key: str, value: str | None) -> None:
        if value is None:
            self._spark.conf.unset(key)
        else:
            self._spark.conf.set(key, value)


class ConnectFunctions(SparkFunctions):
    def needs_keeping(self) -> bool:
        return not self._spark.is_stopped

    def _cancel(self) -> None:
        self._spark.interruptAll()

    def _register(self, signatures: dict[str, Signature]) -> None:
        assert isinstance(self._placement, OnExecutors), "the only one of `ConnectEngine.placements`"
        for name, signature in signatures.items():
            self._spark.udf.register(name, plain_udf(self._placement, signature))
