"""`aiquery serve`."""

import contextlib
import signal
import sys
import time
from typing import Annotated

import typer

from aiquery.cli.session import ConfigOption, TraceOption


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs $AIQUERY_API_KEY.")] = "127.0.0.1",
    model: Annotated[
        list[str] | None,
        typer.Option(help="An endpoint that requests may name. By default, all declared ones."),
    ] = None,
    config: ConfigOption = None,
    trace: TraceOption = None,
) -> None:
    """Serve the Supervisor API: the agent loop over your models and tools."""
    from aiquery.server.lifecycle import serving
    from aiquery.settings import load_settings

    settings = load_settings(config, {} if trace is None else {"trace_destination": trace})
    if model:
        settings = settings.model_copy(
            update={"server": settings.server.model_copy(update={"models": model})}
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving(settings, host, port) as url:
        with contextlib.suppress(KeyboardInterrupt):
            print(f"Serving the Supervisor API at {url}", flush=True)
            while True:
                time.sleep(1)  # the signal may have gone to another thread
        print(
            "Stopping, once the calls in flight are done. Interrupt again to abandon them.", file=sys.stderr
        )
