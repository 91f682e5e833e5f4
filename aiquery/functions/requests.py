"""From a row's arguments to a request. It holds what the user wrote, and nothing more."""

import base64
import datetime
import re
import uuid
from decimal import Decimal
from typing import Any

from aiquery.endpoints.target import Target
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.functions.declaration import Arguments
from aiquery.jsontext import Json, json_object, to_json, without_nulls
from aiquery.protocols.messages import Request
from aiquery.protocols.table import PROTOCOLS
from aiquery.protocols.writing import user_message
from aiquery.runtime.outcome import Row

_PROTOCOL_OPTIONS = frozenset().union(*(protocol.options for protocol in PROTOCOLS.values()))
_FILE_TYPES = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}


def check_options(arguments: Arguments, target: Target) -> None:
    """Refuse an option that the endpoint could only ignore."""
    carried = target.protocol.options | ({"responseFormat"} if target.loop_over else set())
    if unused := sorted(((arguments.columns | arguments.constants.keys()) & _PROTOCOL_OPTIONS) - carried):
        hint = f" For tools, call 'supervisor/{target.name}'." if "tools" in unused else ""
        raise SetupError(
            f"Endpoint '{target.name}' speaks {target.protocol.name}, which has no place for {', '.join(unused)}. "
            f"Leave that out.{hint}"
        )
    (target.loop_over or target).protocol.check(Request(parameters=arguments.parameters))


def build_request(arguments: Arguments, target: Target, row: Row, content: Any) -> Request:
    request = Request(parameters=arguments.parameters)
    if target.protocol.takes == "features":
        request.records = [content]
    elif target.protocol.takes == "texts":
        request.records = [as_text(content)]
    else:
        request.messages, request.extra_body = _messages(content, target)
    if len(row) > 1:
        _add_options(request, row, arguments)
    if request.extra_body:
        _check_extra_body(request.extra_body, arguments, target)
    return request


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | Decimal):
        return to_json(value).decode()
    if isinstance(value, int | float | datetime.date | uuid.UUID):
        return str(value)
    raise SetupError(
        f"Text is needed here, not {excerpt(value, 80)}. Convert it first, as with to_json or CAST."
    )


def _messages(content: Any, target: Target) -> tuple[list[Json], Json]:
    """The messages, and a STRUCT request's other fields."""
    if isinstance(content, dict):
        fields = without_nulls(content)
        for name in ("messages", "input", "prompt"):
            if name in content:
                if name not in fields:
                    raise RowError(f"The request's {name} is NULL.")
                return _messages(fields.pop(name), target)[0], fields
        if target.protocol.takes_any_struct:
            return [], fields
        raise SetupError(
            f"A STRUCT request to '{target.name}' needs a `messages` field. To send it as text, use to_json(...)."
        )
    if isinstance(content, list) and all(isinstance(message, dict) for message in content):
        if not content:
            raise RowError("The request has no messages.")
        return _without_null_keys(content), {}
    return [user_message(as_text(content))], {}


def _without_null_keys(value: Any) -> Any:
    """In an array of STRUCTs, each message and each part has the others' fields. A tool's input stays as it is."""
    if isinstance(value, list):
        return list(map(_without_null_keys, value))
    if not isinstance(value, dict):
        return value
    fields = without_nulls(value)
    return {k: v if k in ("input", "arguments") else _without_null_keys(v) for k, v in fields.items()}


def _add_options(request: Request, row: Row, arguments: Arguments) -> None:
    for option, field in (("instructions", "instructions"), ("sessionId", "session_id"), ("actor", "actor")):
        if option in row:
            setattr(request, field, as_text(row[option]))
    if "customInputs" in row:
        request.custom_inputs = json_object("customInputs", row["customInputs"], RowError)
    if "extraBody" in row:
        request.extra_body = request.extra_body | json_object("extraBody", row["extraBody"], RowError)
    if "tools" in row:
        request.tools = arguments.agents.declare(row["tools"])
    if "files" in row:
        files = row["files"] if isinstance(row["files"], list) else [row["files"]]
        request.files = [_data_url(file) for file in files if file is not None]


def _check_extra_body(extra: Json, arguments: Arguments, target: Target) -> None:
    if extra.get("stream") or extra.get("background"):
        raise SetupError("A request cannot set stream or background. Set the endpoint's `mode` instead.")
    temperature = extra.get("temperature")
    known = arguments.parameters.get("temperature") or target.kind == "agent" or "rowKey" in arguments.columns
    if temperature and not known and arguments.function == "ai_query":
        raise SetupError(
            "Put temperature in modelParameters. Here it is seen too late, and equal rows would share a sample."
        )


def _data_url(file: Any) -> str:
    if not isinstance(file, bytes):
        raise SetupError("The argument 'files' takes a file's bytes (BINARY or BLOB), or an array of them.")
    kind = next((name for name, start in _FILE_TYPES.items() if re.match(start, file)), None)
    if kind is None:
        raise RowError("A file is not a PDF, nor a JPEG, PNG, GIF or WebP image.")
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"
