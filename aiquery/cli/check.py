"""`aiquery check`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiquery.cli.session import ConfigOption, registered
from aiquery.errors import Refused, RowError, SetupError, TransientError, excerpt, sentence

if TYPE_CHECKING:
    from aiquery.endpoints.target import Target
    from aiquery.registration import Registration

_GREETING = "Reply with the word OK."
# A workspace answers a GET here with 404 even where the endpoint exists.
_WORKSPACE_PATHS = ("/serving-endpoints/", "/ai-gateway/")


def check(
    name: Annotated[str, typer.Argument(help="The endpoint's name, as in SQL.")],
    ask: Annotated[
        str | None,
        typer.Option(
            help="Make one real call with this request. A custom model takes its features as JSON.",
            metavar="TEXT",
        ),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Show where a name leads and whether it answers. An agent runs only with --ask."""
    from aiquery.endpoints.prices import dollars

    with registered("duckdb", config, outage_timeout=0) as ai:
        target = ai.runtime.resolve(name)
        called = target.loop_over or target
        _show("endpoint", name)
        _show("address", called.shown_url)
        _show("protocol", f"{target.protocol.name} ({target.mode})")
        _show("kind", target.kind)
        if target.model:
            _show("model", target.model)
        rates = called.price.rates()
        if rates.input is not None:
            output = "" if rates.output is None else f", and {dollars(rates.output)} for output"
            _show("price", f"{dollars(rates.input)} for a million input tokens{output}")
        try:
            ai.runtime.wait(called.credentials.headers())
        finally:
            _show("sign-in", called.credentials.description)

        takes_features = target.protocol.takes == "features"
        if ask is not None:
            _call(ai, name, _features(ask) if takes_features else ask)
        elif called.kind == "model" and not takes_features:
            _call(ai, name, _GREETING)
        else:
            _knock(ai, called)
            reason = "it needs features" if takes_features else "an agent may have side effects"
            _show("server", "reached, and it did not refuse the sign-in")
            _show("answer", f"not asked for, since {reason}. Use --ask to make one call.")


def _show(label: str, value: object) -> None:
    print(f"{label:<9} {excerpt(value, 400)}", flush=True)


def _features(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise SetupError(
            """A custom model takes its features as JSON, as in --ask '{"size": 70}'."""
        ) from None


def _call(ai: "Registration", name: str, request: Any) -> None:
    (call,) = ai.connection.execute(f"SELECT {ai.settings.prefix}ai_invoke(?, ?)", [name, request]).fetchone()
    if call is None:
        raise SetupError("The request is null, so no call was made.")
    if call["status"] == "failed":
        raise RowError(f"The call failed. {call['errorMessage']}")
    _show("answer", call["result"] or call["errorMessage"])
    _show("time", f"{call['latency_ms']:.0f} ms")


def _knock(ai: "Registration", target: "Target") -> None:
    """A GET starts nothing, and a server that takes calls at this address answers it with 405."""
    try:
        ai.runtime.wait(ai.runtime.services.client.catalog.get_json(target.url, target.credentials))
    except TransientError as error:
        raise SetupError(
            f"{sentence(error)} Check the endpoint's url, and that its server is running."
        ) from None
    except Refused as error:
        if error.status == 404 and not any(path in target.url for path in _WORKSPACE_PATHS):
            raise SetupError(
                "The server answers a GET of this address with 404. Check the endpoint's url and protocol. "
                "Some servers do so for a right address too: --ask tells for certain."
            ) from None
    except RowError as error:
        raise SetupError(f"{sentence(error)} Check the endpoint's url and protocol.") from None
