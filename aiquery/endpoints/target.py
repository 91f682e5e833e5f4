"""A resolved endpoint."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiquery.errors import SetupError
from aiquery.http.auth import Credentials
from aiquery.http.redaction import CREDENTIAL_NAME
from aiquery.protocols.base import Protocol
from aiquery.settings import Endpoint, Kind, Mode


@dataclass(eq=False)
class Target:
    """Everything that a call needs to know about its endpoint."""

    name: str
    url: str = field(repr=False)
    """Where calls are posted."""
    protocol: Protocol = field(repr=False)
    kind: Kind
    credentials: Credentials = field(repr=False)
    settings: Endpoint
    """What the user declared for this name."""
    model: str | None = None
    default_mode: Mode | None = None
    start: Callable[[], Awaitable[str]] | None = None
    """For an endpoint that has an address only once it runs: starts it and gives the address."""
    slots: int | None = None
    """How many calls the endpoint can serve at once, where that is known."""
    loop_over: "Target | None" = None
    """For `supervisor/<endpoint>`, the model that our own agent loop calls."""

    def __post_init__(self) -> None:
        self.kind = self.settings.kind or self.kind
        self.model = self.settings.model or self.model
        self.mode: Mode = self.settings.mode or self.default_mode or self.protocol.modes[0]
        self.runs_once = self.kind == "agent" and not self.settings.idempotent
        """Whether a request with an unknown outcome must not be sent again."""
        self.batches = self.protocol.takes != "messages" and not self.runs_once
        """Whether one request carries many rows. A failed batch is sent again in halves, so an agent gets none."""
        routing = sorted(
            (name.lower(), value.get_secret_value())
            for name, value in self.settings.headers.items()
            if not CREDENTIAL_NAME.search(name)
        )
        self.identity = hashlib.sha256(
            json.dumps([self.name, self.protocol.name, self.url, self.model, routing]).encode()
        ).hexdigest()[:32]
        """What a call's key knows of the endpoint. A header may choose the agent, but a new key changes nothing."""
        if self.mode not in self.protocol.modes:
            raise SetupError(
                f"Endpoint '{self.name}': the {self.protocol.name} protocol has no mode '{self.mode}'. "
                f"Use {' or '.join(self.protocol.modes)}."
            )

    @property
    def shown_url(self) -> str:
        """A query string may hold a key."""
        return self.url.partition("?")[0]

    def require_messages(self, user: str) -> None:
        if self.protocol.takes != "messages":
            raise SetupError(
                f"{user} needs a language model or an agent, but '{self.name}' speaks {self.protocol.name}."
            )

    def cost(self, input_tokens: int | None, output_tokens: int | None) -> float | None:
        prices = self.settings.input_price, self.settings.output_price
        if prices == (None, None) or (input_tokens, output_tokens) == (None, None):
            return None
        return ((input_tokens or 0) * (prices[0] or 0) + (output_tokens or 0) * (prices[1] or 0)) / 1e6


def call_url(base: str, protocol: Protocol) -> str:
    """`/invocations` is where MLflow serves every protocol, so an address that ends in it is whole."""
    parts = urlsplit(base)
    path = parts.path.rstrip("/")
    whole = path.endswith((protocol.path, "/invocations"))
    return parts._replace(path=path if whole else path + protocol.path, fragment="").geturl()


def default_kind(protocol: Protocol, model: str | None) -> Kind:
    return protocol.kind or ("model" if model else "agent")
