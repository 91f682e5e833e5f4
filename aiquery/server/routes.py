"""The Supervisor API's routes."""

import asyncio
from collections.abc import Mapping
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from aiquery.errors import AiQueryError, SetupError, excerpt
from aiquery.jsontext import Json
from aiquery.server.events import events
from aiquery.server.guard import Guard, HttpError
from aiquery.server.run import CANCELLED, ServedRun
from aiquery.server.runs import Runs

BASE_PATH = "/mlflow/v1"

_SILENT_SECONDS = 60
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


def application(runs: Runs, guard: Guard, max_body_bytes: int) -> web.Application:
    """Serve it with `handler_cancellation`, which is how a handler learns that its client has left."""

    async def create(request: web.Request) -> web.StreamResponse:
        run = await runs.start(await _body(request, max_body_bytes), request.headers.get("traceparent", ""))
        if run.request.body.background:
            return _json(run.response)
        try:
            return await (_streamed(run, request) if run.request.body.stream else _whole(run))
        finally:
            run.stop(CANCELLED)  # nobody could fetch the answer of a client that has left

    async def retrieve(request: web.Request) -> web.Response:
        if request.query.get("stream") == "true":
            raise HttpError(400, "A background response cannot be streamed. Poll it.")
        return _found(runs.get(request.match_info["id"]), request)

    async def cancel(request: web.Request) -> web.Response:
        return _found(runs.cancel(request.match_info["id"]), request)

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            guard.check(request.headers)
            return await handler(request)
        except HttpError as error:
            return _error(error.status, str(error), error.headers)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            return _error(
                error.status,
                f"There is no route {request.method} {excerpt(request.path)}. "
                f"To start a response, use POST {BASE_PATH}/responses.",
            )
        except AiQueryError as error:
            return _error(400 if isinstance(error, SetupError) else 503, str(error))

    app = web.Application(middlewares=[guarded])
    for prefix in ("", "/ai-gateway"):
        path = f"{prefix}{BASE_PATH}/responses"
        app.router.add_post(path, create)
        app.router.add_get(path + "/{id}", retrieve)
        app.router.add_post(path + "/{id}/cancel", cancel)
    return app


async def _body(request: web.Request, limit: int) -> Any:
    body = bytearray()
    while max(len(body), request.content_length or 0) <= limit:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                chunk = await request.content.readany()
        except (TimeoutError, web.RequestPayloadError):
            raise HttpError(400, "The body stopped before its end, or its chunks are malformed.") from None
        if not chunk:
            return _decoded(body)
        body += chunk
    raise HttpError(413, f"The body is larger than max_request_bytes={limit}.")


def _decoded(body: bytearray) -> Any:
    try:
        value = orjson.loads(body)
        orjson.dumps([[[[value]]]])  # it reads deeper nesting than it writes, and we write it inside our own
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
        raise HttpError(400, f"The body is not usable JSON: {error}.") from None
    return value


async def _whole(run: ServedRun) -> web.Response:
    """Under 200 a failure would read as an empty answer. Under 5xx, clients would run the tools again."""
    await asyncio.wait([run.task])
    response = run.response
    is_ok = response["status"] == "completed" or (response["error"] or {}).get("code") == "oauth"
    return _json(response, 200 if is_ok else 424)


async def _streamed(run: ServedRun, request: web.Request) -> web.StreamResponse:
    stream = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        await stream.prepare(request)
        async for frames in events(run):
            await stream.write(frames)
    except ConnectionError:
        stream.force_close()
    return stream


def _found(response: Json | None, request: web.Request) -> web.Response:
    if response is None:
        raise HttpError(
            404,
            f"There is no response '{excerpt(request.match_info['id'])}'. "
            "Only background responses are kept, for 30 days.",
        )
    return _json(response)


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> web.Response:
    """No run was started."""
    kind = "invalid_request_error" if status < 429 else "server_error"
    return _json({"error": {"type": kind, "message": message, "code": None, "param": None}}, status, headers)


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(
        body=orjson.dumps(body), status=status, headers=headers, content_type="application/json"
    )
