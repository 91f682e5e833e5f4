"""Starts and stops the server. It runs on one event loop, so nothing in it needs a lock."""

import contextlib
import logging
import socket
from collections.abc import Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from aiquery.agents.conversation import Agents
from aiquery.errors import SetupError
from aiquery.runtime.services import Services
from aiquery.server.guard import Guard
from aiquery.server.requests import Offer
from aiquery.server.routes import BASE_PATH, application
from aiquery.server.runs import Runs
from aiquery.settings import Settings

_BACKLOG = 2048
_OUTAGE_SECONDS = 20
# Longer than clients keep an idle connection, so that none posts to one which we have just dropped.
_KEEP_ALIVE_SECONDS = 75
# Once the runs have ended, clients have this long to take their responses.
_LAST_WRITE_SECONDS = 10
# A token or a cookie that a proxy passes on may be longer than aiohttp's 8 KB.
_HEADER_BYTES = 64 * 1024


@contextlib.contextmanager
def serving(settings: Settings, host: str, port: int) -> Iterator[str]:
    """Serve for the length of the block, which gets the base URL. Leaving it waits for the calls in flight."""
    guard, offer = Guard.of(host, settings.server), Offer.of(settings)
    # A journal of its own keeps the server's steps out of `aiquery runs`.
    settings = settings.model_copy(update={"state_dir": settings.state_dir / "server", "progress": False})
    # A client is waiting, and has retries of its own.
    settings = settings.model_copy(update={"outage_timeout": min(settings.outage_timeout, _OUTAGE_SECONDS)})
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        services = stack.enter_context(contextlib.closing(Services(settings)))
        loop = services.loop
        runs = loop.call(Runs, Agents(services, {}, None), offer)
        stack.callback(lambda: loop.wait(runs.close()))
        for model in settings.server.models:
            services.resolve(f"supervisor/{model}")  # a wrong name shows now
        loop.wait(runs.check_required_names())
        loop.wait(runs.resume())

        runner = loop.wait(_serve(application(runs, guard, settings.max_request_bytes), listener))
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}{BASE_PATH}"
        finally:
            loop.wait(runs.wind_down())
            loop.wait(runner.cleanup())


async def _serve(app: web.Application, listener: socket.socket) -> web.AppRunner:
    logger = logging.getLogger("aiquery.http")
    logger.addFilter(_is_our_fault)
    runner = web.AppRunner(
        app,
        logger=logger,
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,
        keepalive_timeout=_KEEP_ALIVE_SECONDS,
        max_field_size=_HEADER_BYTES,
        shutdown_timeout=_LAST_WRITE_SECONDS,
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    return runner


def _is_our_fault(record: logging.LogRecord) -> bool:
    """The report of a malformed request quotes it, and so may hold the API key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --port or --host."
        ) from None
