"""What a call leaves in the trace tables."""

import contextlib
import dataclasses
import logging
import os
import re
import sys
import time
from collections import Counter

from aiquery.endpoints.workspace import Workspace
from aiquery.errors import SetupError, disk_errors, require_extra
from aiquery.folders import make_private
from aiquery.http.auth import Declared
from aiquery.runtime.loop import BackgroundLoop
from aiquery.runtime.outcome import CallRecord, Outcome
from aiquery.runtime.spans import CallTrace
from aiquery.settings import Otlp, Settings
from tracing_tables import Metric, OtlpExporter, Record, TraceWriter

logger = logging.getLogger("aiquery")


class Tracer:
    """Records are spooled with each commit to the journal, and made readable before results are returned."""

    def __init__(self, settings: Settings, workspace: Workspace, loop: BackgroundLoop) -> None:
        self._settings = settings
        self._loop = loop
        self._records: list[Record] = []
        self._counts: Counter[tuple[str, str, str, str]] = Counter()
        self._counted_since = time.time_ns()
        destination = settings.trace_destination
        self.enabled = destination is not None
        self.forwarded_destination = (
            dataclasses.asdict(destination) if destination and settings.trace_content else None
        )
        """For an endpoint that traces by itself. Its spans would hold prompts and answers."""
        self.writer: TraceWriter | None = None
        if destination:
            exporter = _exporter(settings.otlp, str(destination), workspace, loop) if settings.otlp else None
            try:
                make_private(settings.warehouse)
                self.writer = TraceWriter(settings.warehouse, destination, exporter, logger.warning)
            except OSError as error:
                raise SetupError(
                    f"Cannot write the warehouse {settings.warehouse}: {error.strerror}."
                ) from None

    def begin(self, parent: tuple[str, str] | None) -> CallTrace | None:
        return CallTrace(parent, self._settings.trace_content) if self.enabled else None

    def finish(self, trace: CallTrace | None, call: CallRecord, outcome: Outcome | None) -> None:
        if trace is None or call.started_ns is None:
            return
        self._records += trace.finish(call, outcome)
        labels = call.target.name, call.run_name
        self._counts["aiquery.calls", *labels, outcome.status if outcome else "cancelled"] += 1
        self._counts["aiquery.tokens", *labels, "input"] += call.input_tokens or 0
        self._counts["aiquery.tokens", *labels, "output"] += call.output_tokens or 0

    def spool(self) -> None:
        if self.writer is None or not self._records:
            return
        now = time.time_ns()
        for (name, endpoint, run, kind), count in (+self._counts).items():
            unit, label = ("{call}", "status") if name == "aiquery.calls" else ("{token}", "type")
            attributes = {"aiquery.endpoint": endpoint, "aiquery.run": run, f"aiquery.{label}": kind}
            self._records.append(Metric(name, unit, count, self._counted_since, now, attributes))
        records, self._records, self._counts, self._counted_since = self._records, [], Counter(), now
        with self._disk_errors():
            make_private(self._settings.warehouse)  # it may have been deleted
            self.writer.append(records)

    def flush(self) -> None:
        if self.writer and not self._loop.is_inherited:
            with self._disk_errors():
                self.writer.flush()

    def close(self) -> None:
        if self.writer:
            with self._disk_errors():
                self.writer.close()

    def _disk_errors(self) -> contextlib.AbstractContextManager[None]:
        doing = f"write spans to the warehouse {self._settings.warehouse}"
        return disk_errors(doing, "Free space on its disk, or set another.")


def active_span() -> tuple[str, str] | None:
    """The calling thread's trace and span: MLflow's, OpenTelemetry's, or those in $TRACEPARENT."""
    if "mlflow" in sys.modules and (span := sys.modules["mlflow"].get_current_active_span()):
        ids = f"00-{span.trace_id[-32:]}-{span.span_id}"
    elif (otel := sys.modules.get("opentelemetry.trace")) and (
        context := otel.get_current_span().get_span_context()
    ).is_valid:
        ids = f"00-{context.trace_id:032x}-{context.span_id:016x}"
    else:
        ids = os.environ.get("TRACEPARENT", "")
    found = re.match(r"00-([0-9a-f]{32})-([0-9a-f]{16})", ids)
    return (found[1], found[2]) if found else None


def _exporter(otlp: Otlp, destination: str, workspace: Workspace, loop: BackgroundLoop) -> OtlpExporter:
    require_extra("otlp", "opentelemetry.proto")
    credentials = Declared(otlp, workspace if otlp.auth else None)
    table = {"X-Databricks-UC-Table-Name": f"{destination}_otel_spans"} if otlp.auth else {}
    url = otlp.url or loop.wait(workspace.host()) + "/api/2.0/otel/v1/traces"
    return OtlpExporter(url, lambda: {**table, **loop.wait(credentials.headers())})
