"""What goes into the tables. Times are nanoseconds since the epoch, and ids are lower-case hex."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

SpanKind = Literal["INTERNAL", "CLIENT", "SERVER", "PRODUCER", "CONSUMER"]
Severity = Literal["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"]
AnnotationType = Literal["METADATA", "TAG", "FEEDBACK", "EXPECTATION"]

SERVICE_NAME = "aiquery"

# Our own generator, so that neither `random.seed` nor a fork can repeat an id.
_ids = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)


def new_trace_id() -> str:
    """32 random hex digits, such as `4bf92f3577b34da6a3ce929d0e0e4736`."""
    return _ids.getrandbits(128).to_bytes(16).hex()


def new_span_id() -> str:
    """16 random hex digits, such as `00f067aa0ba902b7`."""
    return _ids.getrandbits(64).to_bytes(8).hex()


# No record has slots: orjson writes a dataclass without them four times as fast.
@dataclass
class Event:
    """A moment within a span.

    >>> event = Event("first_token", time.time_ns(), {"index": 0})
    """

    name: str
    time_ns: int
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Span:
    """A timed step of a trace. An `error` gives it the error status and an `exception` event.

    >>> span = Span(new_trace_id(), new_span_id(), None, "ask", 0, 5000, {"mlflow.spanType": "AGENT"})
    """

    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]
    kind: SpanKind = "INTERNAL"
    error: str | None = None
    error_type: str = "Error"
    events: Sequence[Event] = ()

    def exception_event(self) -> Event:
        """The event that stands for `error`."""
        attributes = {"exception.type": self.error_type, "exception.message": self.error}
        return Event("exception", self.end_ns, attributes)

    def all_events(self) -> Sequence[Event]:
        """The events as they are stored: a failed span has an `exception` among them."""
        if self.error is None or any(event.name == "exception" for event in self.events):
            return self.events
        return (*self.events, self.exception_event())


@dataclass
class Log:
    """A line in the logs table.

    >>> log = Log(new_trace_id(), None, time.time_ns(), "retry", "WARN", "HTTP 503", {"attempt": 2})
    """

    trace_id: str | None
    span_id: str | None
    time_ns: int
    event_name: str
    severity: Severity
    body: Any
    attributes: Mapping[str, Any]


@dataclass
class Metric:
    """How much a counter grew between `start_ns` and `time_ns`.

    >>> metric = Metric("calls", "{call}", 200, 0, time.time_ns(), {"endpoint": "bot"})
    """

    name: str
    unit: str
    value: float
    start_ns: int
    time_ns: int
    attributes: Mapping[str, Any]


@dataclass
class Annotation:
    """A tag, a score, an expected answer or the metadata of a trace, or of one span if `span_id` is set.

    The newest annotation with an `annotation_id` supersedes the others. Without an id, a TAG or METADATA
    supersedes that of the same name, and a FEEDBACK or EXPECTATION stands beside the earlier ones.
    `comment` is a score's rationale, and `error` says why a FEEDBACK has no value.

    >>> score = Annotation(new_trace_id(), "FEEDBACK", "correct", True, annotation_id="row-7-correct")
    """

    trace_id: str
    annotation_type: AnnotationType
    name: str
    value: Any
    comment: str | None = None
    metadata: Mapping[str, Any] | None = None
    annotation_id: str | None = None
    span_id: str | None = None
    error: str | None = None
    error_code: str | None = None
    source_id: str = SERVICE_NAME
    source_type: Literal["CODE", "LLM_JUDGE", "HUMAN"] = "CODE"
    time_ns: int = field(default_factory=time.time_ns)


Record = Span | Log | Metric | Annotation


def exception_type(events: Sequence[Event]) -> str:
    """The `error_type` of a failed span that has these events."""
    types = (event.attributes.get("exception.type") for event in events if event.name == "exception")
    return next((name for name in types if isinstance(name, str)), "Error")
