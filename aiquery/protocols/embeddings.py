"""Embeddings. A prediction is a vector's bytes, as little-endian 32-bit floats."""

import base64
import re
import struct
from typing import Any

import numpy as np

from aiquery.errors import AiQueryError, Refused, RowError
from aiquery.jsontext import Json
from aiquery.protocols import cut_prompts, failures, reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request

_TOO_LARGE = re.compile(r"too (large|long|many)|exceed|context.(length|size)", re.IGNORECASE)


def build(request: Request, model: str | None) -> Json:
    return writing.body(request, model, input=request.records)


@reading.reader
def parse(body: Any, count: int) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    vectors = {item.get("index", position): item["embedding"] for position, item in enumerate(body["data"])}
    if len(body["data"]) != count or vectors.keys() != set(range(count)):
        raise RowError(f"The reply does not have one embedding for each of the {count} texts.")
    raw = {key: value for key, value in body.items() if key != "data"}
    reply = Reply(raw, predictions=[_packed(vectors[index]) for index in range(count)])
    return reading.with_usage(reply, body.get("usage"))


def _packed(vector: Any) -> bytes:
    try:
        packed = _from_base64(vector) if isinstance(vector, str) else struct.pack(f"<{len(vector)}f", *vector)
    except (struct.error, OverflowError):
        packed = b""
    if not packed:
        raise RowError("The reply holds an embedding that is not a list of numbers.")
    return packed


def _from_base64(text: str) -> bytes:
    """Unlike JSON, these bytes can hold NaN and infinity."""
    packed = base64.b64decode(text, validate=True)
    return packed if np.isfinite(np.frombuffer(packed, "<f4")).all() else b""


def floats_of(prediction: bytes | RowError) -> list[float]:
    if isinstance(prediction, RowError):
        raise prediction
    return list(struct.unpack(f"<{len(prediction) // 4}f", prediction))


async def attempt(exchange: Exchange, request: Request) -> Reply:
    reply = parse(await exchange.fetch(body=build(request, exchange.model)), len(request.records))
    cut_prompts.mark_cut_texts(reply, request)
    return reply


def failure_of(status: int, text: str, retry_after: str | None) -> AiQueryError:
    """llama.cpp answers 500 to a text or a batch that is too large, and would do so again."""
    error = failures.of_call(status, text, retry_after)
    return Refused(str(error), status) if status == 500 and _TOO_LARGE.search(text) else error


PROTOCOL = Protocol(
    "embeddings",
    "/embeddings",
    attempt,
    takes="texts",
    kind="model",
    span_type="EMBEDDING",
    failure_of=failure_of,
)
