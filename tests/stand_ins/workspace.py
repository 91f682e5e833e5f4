"""Stand-ins for a Databricks workspace and for the proxy in front of its Apps."""

import asyncio
import base64
import contextlib
import dataclasses
import inspect
import math
import random
import secrets
import time

import aiohttp
from aiohttp import web

from tests.stand_ins.loopback import LoopbackServer

PERSONAL_TOKEN = "dapi-personal-0123456789"
CLIENT_ID, CLIENT_SECRET = "evaluator", "dose-secret-0123456789"

_REQUIRED_FIELD = {
    "agent/v1/responses": "input",
    "agent/v2/responses": "input",
    "agent/v1/chat": "messages",
    "agent/v2/chat": "messages",
    "llm/v1/chat": "messages",
    "llm/v1/completions": "prompt",
    "llm/v1/embeddings": "input",
}


def api_error(status, code, message):
    return web.json_response({"error_code": code, "message": message}, status=status)


@dataclasses.dataclass
class Served:
    task: str | None
    answer: object
    """The URL of a scoring server, or a function from the request's body to a reply."""
    readable: bool = True
    """Whether callers may read the endpoint's task."""
    queryable: bool = True


class Workspace(LoopbackServer):
    """Sign-in, the look-up of apps and serving endpoints, and Model Serving. Subclasses extend `api`.

    >>> with Workspace() as workspace:
    ...     workspace.sign_in(monkeypatch, "oauth-m2m")
    ...     workspace.serve("llama", "llm/v1/chat", lambda body: chat_reply("hi"))
    ...     workspace.deploy("agent-bricks-support", durable_server)
    """

    def __init__(self):
        self.token_seconds = math.inf
        """How long an OAuth token works. Each claims to last an hour."""
        self.expired_status = 403
        self.issued = {}
        """When each OAuth token was issued."""
        self.apps, self.served = {}, {}
        self.requests = []
        """The method and path of every request."""
        self.bodies = []
        """What the served endpoints were asked."""
        self.mishaps = {}
        """For a path, the responses that its next requests get."""

    def environment(self, auth_type="pat"):
        secret = {
            "pat": {"DATABRICKS_TOKEN": PERSONAL_TOKEN},
            "oauth-m2m": {"DATABRICKS_CLIENT_ID": CLIENT_ID, "DATABRICKS_CLIENT_SECRET": CLIENT_SECRET},
        }
        return {"DATABRICKS_HOST": self.url, "DATABRICKS_AUTH_TYPE": auth_type, **secret[auth_type]}

    def sign_in(self, monkeypatch, auth_type="pat"):
        for name in ("DATABRICKS_TOKEN", "DATABRICKS_CLIENT_ID", "DATABRICKS_CLIENT_SECRET"):
            monkeypatch.delenv(name, raising=False)
        for name, value in self.environment(auth_type).items():
            monkeypatch.setenv(name, value)

    def serve(self, name, task, answer, **rights):
        self.served[name] = Served(task, answer, **rights)

    def deploy(self, name, app, state="ACTIVE"):
        """`app` is an `App`, which from now on wants this workspace's OAuth tokens, or a URL."""
        if isinstance(app, App):
            app.check_token = self.check_app_token
        url = getattr(app, "url", app)
        self.apps[name] = {"name": name, "url": url, "compute_status": {"state": state}}

    def check_token(self, request):
        """The refusal, or None for a personal token or a live OAuth token."""
        token = _bearer(request)
        if token != PERSONAL_TOKEN and token not in self.issued:
            return api_error(401, "UNAUTHENTICATED", f"Credential {token} is not valid")
        if token in self.issued and time.monotonic() - self.issued[token] > self.token_seconds:
            return api_error(self.expired_status, "PERMISSION_DENIED", f"Token {token} is expired")
        return None

    def check_app_token(self, request):
        if _bearer(request) not in self.issued:
            return web.Response(status=302, headers={"Location": f"{self.url}/login.html"})
        return self.check_token(request)

    async def handle(self, request):
        self.requests.append((request.method, request.path))
        if self.mishaps.get(request.path):
            return self.mishaps[request.path].pop(0)
        match request.method, request.path:
            case "GET", "/.well-known/databricks-config":
                return web.json_response({"oidc_endpoint": f"{self.url}/oidc", "workspace_id": "1"})
            case "GET", "/oidc/.well-known/oauth-authorization-server":
                oidc = f"{self.url}/oidc/v1"
                return web.json_response(
                    {"authorization_endpoint": f"{oidc}/authorize", "token_endpoint": f"{oidc}/token"}
                )
            case "POST", "/oidc/v1/token":
                return await self._issue_token(request)
        refusal = self.check_token(request)
        return await self.api(request) if refusal is None else refusal

    async def api(self, request):
        """Answers a request whose token is good."""
        match request.method, request.rel_url.parts[1:]:
            case "GET", ("api", "2.0", "apps", name) if name in self.apps:
                return web.json_response(self.apps[name])
            case "GET", ("api", "2.0", "serving-endpoints", name) if name in self.served:
                if not self.served[name].readable:
                    return api_error(403, "PERMISSION_DENIED", "User does not have permission 'View'")
                task = self.served[name].task
                return web.json_response({"name": name} | ({"task": task} if task else {}))
            case "POST", ("serving-endpoints", name, "invocations") if name in self.served:
                return await self._invoke(self.served[name], request)
            case "POST", ("ai-gateway", "mlflow", "v1", *_):
                model = (await request.json()).get("model", "")
                if model.startswith("system.ai.") and model in self.served:
                    return await self._invoke(self.served[model], request)
        return api_error(404, "RESOURCE_DOES_NOT_EXIST", f"{request.path} does not exist")

    async def _issue_token(self, request):
        expected = "Basic " + base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        grant = (await request.post()).get("grant_type")
        if request.headers.get("Authorization") != expected or grant != "client_credentials":
            refusal = {"error": "invalid_client", "error_description": "Client authentication failed"}
            return web.json_response(refusal, status=401)
        token = f"oauth-{secrets.token_hex(12)}"
        self.issued[token] = time.monotonic()
        return web.json_response({"access_token": token, "token_type": "Bearer", "expires_in": 3600})

    async def _invoke(self, served, request):
        if not served.queryable:
            return api_error(403, "PERMISSION_DENIED", "User does not have permission 'Query'")
        if len(await request.read()) > (4 if served.task else 16) * 2**20:
            return api_error(413, "BAD_REQUEST", "The request is too large")
        body = await request.json()
        self.bodies.append(body)
        if problem := _problem(served.task, body):
            return api_error(400, "BAD_REQUEST", problem)
        if isinstance(served.answer, str):
            async with aiohttp.request("POST", served.answer, json=body) as reply:
                return web.Response(
                    status=reply.status, body=await reply.read(), content_type=reply.content_type
                )
        answer = served.answer(body)
        answer = await answer if inspect.isawaitable(answer) else answer
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)


def _bearer(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _problem(task, body):
    field = _REQUIRED_FIELD.get(task)
    if field is None:
        return None
    if field not in body:
        return f"Missing required parameter '{field}'"
    if task.startswith("llm/") and (
        unknown := body.keys() & {"databricks_options", "custom_inputs", "context"}
    ):
        return f"Unknown field {unknown.pop()}"
    if task.endswith(("chat", "responses")) and not isinstance(body[field], list):
        return f"'{field}' must be a list of messages"
    return "An input is empty" if task.endswith("embeddings") and "" in body[field] else None


class App(LoopbackServer):
    """An agent server behind an unreliable line. Subclasses answer in `route`.

    `cut_share` of the requests lose their connection: before the server sees them, before the reply, or at some
    byte of it. `time_limit` cuts every request that takes longer. `check_token` gives a refusal, or None.
    """

    def __init__(self, *, cut_share=0.0, seed=0, time_limit=None, check_token=None):
        self.cut_share, self.time_limit, self.check_token = cut_share, time_limit, check_token
        self.random = random.Random(seed)
        self.cuts = 0
        self.requests = []
        """The method, path and query of every request that passed the token check."""

    async def route(self, request):
        """A response, or an asynchronous generator of a stream's frames."""
        raise NotImplementedError

    async def handle(self, request):
        if self.check_token and (refusal := self.check_token(request)) is not None:
            return refusal
        self.requests.append((request.method, request.path_qs))
        is_cut = self.random.random() < self.cut_share
        point = self.random.choice(["request", "reply", "body", "body"]) if is_cut else None
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with self._limited():
                reply = None if point == "request" else await self.route(request)
                if point is None and isinstance(reply, web.Response):
                    return reply
                if point in (None, "body"):
                    sent = await self._send(request, reply, is_cut)
                    if not is_cut:
                        return sent
        self.cuts += 1
        if request.transport:
            request.transport.abort()
        return web.Response()

    @contextlib.asynccontextmanager
    async def _limited(self):
        """The limit passes in steps, so that a stall of a busy machine does not use it up."""

        async def expire(timeout):
            for _ in range(10):
                await asyncio.sleep(self.time_limit / 10)
            timeout.reschedule(0)

        async with asyncio.timeout(None) as timeout:
            clock = self.time_limit and asyncio.create_task(expire(timeout))
            try:
                yield
            finally:
                if clock:
                    clock.cancel()

    async def _send(self, request, reply, is_cut):
        if isinstance(reply, web.Response):
            sent = web.StreamResponse(status=reply.status, headers=reply.headers)
            sent.content_length = len(reply.body)
            await sent.prepare(request)
            await sent.write(reply.body[: self.random.randrange(len(reply.body))])
            return sent
        sent = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await sent.prepare(request)
        async with contextlib.aclosing(reply):
            async for frame in reply:
                data = frame.encode()
                if is_cut and self.random.random() < 0.4:
                    await sent.write(data[: self.random.randrange(len(data))])
                    break
                await sent.write(data)
        return sent


class Frames:
    """What a run has emitted so far. Any number of streams can follow it."""

    def __init__(self):
        self.stored, self.closed = [], False
        self._changed = asyncio.Event()

    def add(self, number, text, last=False):
        self.stored.append((number, text))
        self.closed = last
        self._changed.set()
        self._changed = asyncio.Event()

    async def after(self, number):
        position = 0
        while position < len(self.stored) or not self.closed:
            if position == len(self.stored):
                await self._changed.wait()
                continue
            if self.stored[position][0] > number:
                yield self.stored[position][1]
            position += 1
