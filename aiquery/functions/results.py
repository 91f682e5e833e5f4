"""How a function's values are stored in the journal, and how they come back as Arrow."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa

from aiquery.datatypes import ResultType
from aiquery.jsontext import optional_text
from aiquery.protocols.messages import Reply
from aiquery.runtime.job import Job
from aiquery.runtime.journal import Entry
from aiquery.runtime.outcome import Outcome


@dataclass(frozen=True)
class Codec:
    type: pa.DataType
    encode: Callable[[Any], bytes]
    decode: Callable[[list[bytes | None]], pa.Array]


def _vectors(stored: list[bytes | None]) -> pa.Array:
    offsets = pa.array([0, *itertools.accumulate(len(vector or b"") // 4 for vector in stored)], pa.int32())
    data = b"".join(filter(None, stored))
    floats = pa.Array.from_buffers(pa.float32(), len(data) // 4, [None, pa.py_buffer(data)])
    return pa.ListArray.from_arrays(offsets, floats, mask=_nulls(stored))


def _nulls(values: Sequence[object]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


TEXT = Codec(pa.string(), str.encode, lambda stored: pa.array(stored, pa.string()))
VECTOR = Codec(pa.list_(pa.float32()), bytes, _vectors)


def codec_of(result_type: ResultType) -> Codec:
    if result_type.is_text:
        return TEXT
    return Codec(
        result_type.arrow,
        orjson.dumps,
        lambda stored: result_type.to_arrow([value and orjson.loads(value) for value in stored]),
    )


class Values:
    """The values themselves, or `STRUCT<result, errorMessage>` where errors are data."""

    def __init__(self, codec: Codec, fail_on_error: bool) -> None:
        self._codec = codec
        self.fail_on_error = fail_on_error
        with_error = pa.struct({"result": codec.type, "errorMessage": pa.string()})
        self.type = codec.type if fail_on_error else with_error

    def pack(self, outcome: Outcome, job: Job) -> bytes:
        if outcome.error is None:
            return self._codec.encode(outcome.value)
        return outcome.error.encode(errors="replace")

    def unpack(self, entries: Sequence[Entry | None]) -> pa.Array:
        values = self._codec.decode([e.value if e and e.status == "completed" else None for e in entries])
        if self.fail_on_error:
            return values
        errors = pa.array([e.value if e and e.status != "completed" else None for e in entries], pa.string())
        return pa.StructArray.from_arrays([values, errors], fields=list(self.type), mask=_nulls(entries))


def _texts(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, pa.string())


class Invocation:
    """All that is known of a call: `ai_invoke`'s result."""

    fail_on_error = False
    type = pa.struct(
        {
            **_texts("result", "errorMessage", "status", "trace_id", "agent_trace_id", "session_id"),
            "tool_calls": pa.list_(pa.struct(_texts("name", "arguments", "output"))),
            "custom_outputs": pa.string(),
            "input_tokens": pa.int64(),
            "output_tokens": pa.int64(),
            "latency_ms": pa.float64(),
            "attempts": pa.int32(),
            "raw": pa.string(),
            "cost": pa.float64(),
        }
    )

    def pack(self, outcome: Outcome, job: Job) -> bytes:
        reply, session = job.reply or Reply(None), job.row.get("sessionId")
        shown = [(call.name, call.arguments) for call in reply.tool_calls if call.output is None]
        calls = reply.tool_calls + [
            call for call in reply.approvals if (call.name, call.arguments) not in shown
        ]
        return orjson.dumps(
            {
                "result": outcome.value,
                "errorMessage": outcome.error,
                "status": outcome.shown_status,
                "trace_id": job.trace and job.trace.trace_id,
                "agent_trace_id": reply.agent_trace_id,
                "session_id": reply.session_id or (None if session is None else str(session)),
                "tool_calls": calls,
                "custom_outputs": optional_text(reply.custom_outputs),
                "input_tokens": job.input_tokens,
                "output_tokens": job.output_tokens,
                "latency_ms": job.started_ns and (time.time_ns() - job.started_ns) / 1e6,
                "attempts": job.attempts,
                "raw": optional_text(reply.raw),
                "cost": job.cost,
            }
        )

    def unpack(self, entries: Sequence[Entry | None]) -> pa.Array:
        return pa.array([entry and orjson.loads(entry.value) for entry in entries], self.type)
