"""The spans of one call. docs/tracing.md lists their attributes."""

import contextvars
import time
from types import TracebackType
from typing import Any

from aiquery.endpoints.target import Target
from aiquery.errors import TransientError
from aiquery.jsontext import Json, to_json
from aiquery.protocols.messages import Reply
from aiquery.runtime.outcome import CallRecord, Outcome
from tracing_tables import Annotation, Log, Record, Span, new_span_id, new_trace_id, spans_from_mlflow

_OPERATIONS = {
    "AGENT": "invoke_agent",
    "CHAT_MODEL": "chat",
    "LLM": "text_completion",
    "EMBEDDING": "embeddings",
    "TOOL": "execute_tool",
}
_TOKEN_USAGE = "mlflow.chat.tokenUsage"
# All that an agent's own spans keep where content is left out. Any other attribute may quote a prompt.
_WITHOUT_CONTENT = (
    "mlflow.spanType",
    _TOKEN_USAGE,
    "mlflow.llm.model",
    "gen_ai.operation.name",
    "gen_ai.usage.",
)

# The span that the running code is in. Tools that run side by side each have their own.
_open_span: contextvars.ContextVar[str | None] = contextvars.ContextVar("open_span", default=None)


class CallTrace:
    def __init__(self, parent: tuple[str, str] | None, content: bool) -> None:
        self.trace_id = parent[0] if parent else new_trace_id()
        self._parent_id = parent[1] if parent else None
        self.span_id = new_span_id()
        self._content = content
        self._spans: list[Span] = []
        self._logs: list[Log] = []
        self._tokens_in_children = False

    def begin_request(self, method: str, target: Target) -> Span:
        attributes = {"aiquery.request": True, "http.request.method": method, "url.full": target.shown_url}
        return self.open(method, attributes, "CLIENT")

    def end_request(self, span: Span, status: int | None, error: BaseException | None) -> None:
        if status is not None:
            span.attributes["http.response.status_code"] = status
        self.end(span, error)

    def log_retry(self, span_id: str | None, error: TransientError, delay: float) -> None:
        event = "throttled" if error.status == 429 else "retry"
        attributes = {"http.response.status_code": error.status, "aiquery.delay_seconds": delay}
        self._logs.append(
            Log(self.trace_id, span_id, time.time_ns(), event, "WARN", self._message(error), attributes)
        )

    def graft(self, agent_trace: Json, parent_id: str | None) -> None:
        """Put an agent's own trace under the request that returned it."""
        for span in spans_from_mlflow(agent_trace, self.trace_id, parent_id or self.span_id):
            if not self._content:
                span.attributes = {k: v for k, v in span.attributes.items() if k.startswith(_WITHOUT_CONTENT)}
                span.error, span.events = span.error and "failed", ()
            self._tokens_in_children |= _TOKEN_USAGE in span.attributes
            self._spans.append(span)

    def open(self, name: str, attributes: Json, kind: Any = "INTERNAL") -> Span:
        now = time.time_ns()
        span = Span(
            self.trace_id, new_span_id(), _open_span.get() or self.span_id, name, now, now, attributes, kind
        )
        self._spans.append(span)
        return span

    def end(self, span: Span, error: BaseException | str | None) -> None:
        span.end_ns = time.time_ns()
        if error is not None:
            span.error = self._message(error)
            span.error_type = "RowError" if isinstance(error, str) else type(error).__name__

    def described(self, span_type: str, inputs: Any, outputs: Any) -> Json:
        attributes = {"mlflow.spanType": span_type}
        if span_type in _OPERATIONS:
            attributes["gen_ai.operation.name"] = _OPERATIONS[span_type]
        if self._content:
            attributes["mlflow.spanInputs"] = inputs
            if outputs is not None:
                attributes["mlflow.spanOutputs"] = outputs
        return attributes

    def add_tokens(self, attributes: Json, input_tokens: int | None, output_tokens: int | None) -> None:
        """Tokens stand on one span only, so that a sum over a trace is right."""
        if input_tokens is not None or output_tokens is not None:
            used = {"input_tokens": input_tokens or 0, "output_tokens": output_tokens or 0}
            attributes[_TOKEN_USAGE] = used | {"total_tokens": sum(used.values())}
            attributes["gen_ai.usage.input_tokens"] = used["input_tokens"]
            attributes["gen_ai.usage.output_tokens"] = used["output_tokens"]
            self._tokens_in_children = True

    def finish(self, call: CallRecord, outcome: Outcome | None) -> list[Record]:
        """All of the call's records. Without an outcome, its statement was stopped first."""
        target, row = call.target, call.row
        outcome = outcome or Outcome("unfinished", error="The statement was stopped before the answer came.")
        if call.reply and call.reply.tool_calls:
            self._add_reported_tools(call.reply)

        span_type = "AGENT" if target.kind == "agent" else target.protocol.span_type
        inputs = {name: value for name, value in row.items() if name not in ("rowKey", "files")}
        value = {"dimensions": len(outcome.value) // 4} if isinstance(outcome.value, bytes) else outcome.value
        attributes = self.described(span_type, inputs, value)
        session = (call.reply and call.reply.session_id) or row.get("sessionId")
        known = {
            "aiquery.run": call.run_name,
            "aiquery.endpoint": target.name,
            "aiquery.status": outcome.shown_status,
            "aiquery.attempts": call.attempts,
            "aiquery.row_key": _key_text(row["rowKey"]) if "rowKey" in row else None,
            "aiquery.cost": call.cost,
            "aiquery.input_tokens": call.input_tokens,
            "aiquery.output_tokens": call.output_tokens,
            "aiquery.cached_tokens": call.cached_tokens or None,
            "aiquery.agent_trace_id": call.reply and call.reply.agent_trace_id,
            "mlflow.llm.model": target.model,
            "gen_ai.request.model": target.model,
            "session.id": session,
            "gen_ai.conversation.id": session,
            "user.id": row.get("actor"),
        }
        attributes.update((name, value) for name, value in known.items() if value is not None)
        if not self._tokens_in_children:
            self.add_tokens(attributes, call.input_tokens, call.output_tokens)
        began = call.started_ns or 0
        root = Span(self.trace_id, self.span_id, self._parent_id, call.function, began, 0, attributes)
        self.end(root, outcome.error)

        metadata = {"aiquery.function": call.function} | (
            {"mlflow.trace.session": session} if session else {}
        )
        return [
            root,
            *self._spans,
            *self._logs,
            Annotation(self.trace_id, "METADATA", "metadata", metadata),
            Annotation(self.trace_id, "TAG", "aiquery.run", call.run_name),
            Annotation(self.trace_id, "TAG", "aiquery.endpoint", target.name),
        ]

    def _add_reported_tools(self, reply: Reply) -> None:
        """A reply says which tools ran but not when, so these spans take no time."""
        traced = [span.name for span in self._spans if span.attributes.get("mlflow.spanType") == "TOOL"]
        for call in reply.tool_calls:
            if call.name in traced:
                traced.remove(call.name)
            else:
                self.open(
                    call.name,
                    self.described("TOOL", call.arguments, call.output) | {"gen_ai.tool.name": call.name},
                )

    def _message(self, error: BaseException | str) -> str:
        """An error may quote the prompt or the answer."""
        if self._content:
            return str(error) or type(error).__name__
        status = getattr(error, "status", None)
        return f"HTTP {status}" if status else "failed"


def _key_text(key: Any) -> str:
    return to_json(key).decode() if isinstance(key, dict | list) else str(key)


class OpenSpan:
    """A span around part of a call, such as a model's turn or a tool. Without a trace it records nothing."""

    outputs: Any = None
    error: str | None = None
    reply: Reply | None = None
    """Its tokens go on this span."""

    def __init__(
        self, trace: CallTrace | None, call: CallRecord, name: str, span_type: str, inputs: Any
    ) -> None:
        self._trace, self._call = trace, call
        self._name, self._span_type, self._inputs = name, span_type, inputs

    def __enter__(self) -> "OpenSpan":
        if self._trace:
            self._span = self._trace.open(self._name, {})
            self._token = _open_span.set(self._span.span_id)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._trace:
            return
        _open_span.reset(self._token)
        # The wait for the row's first slot is no part of the call.
        self._span.start_ns = max(self._span.start_ns, self._call.started_ns or 0)
        attributes = self._span.attributes = self._trace.described(
            self._span_type, self._inputs, self.outputs
        )
        if self._span_type == "TOOL":
            attributes["gen_ai.tool.name"] = self._name
        if self.reply:
            self._trace.add_tokens(attributes, self.reply.input_tokens, self.reply.output_tokens)
        self._trace.end(self._span, error or self.error)
