"""A resolved endpoint."""

import dataclasses
import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiquery.endpoints.prices import Price
from aiquery.errors import SetupError
from aiquery.http.auth import Credentials
from aiquery.http.redaction import CREDENTIAL_NAME
from aiquery.protocols import schemas
from aiquery.protocols.base import Protocol
from aiquery.protocols.messages import Request
from aiquery.protocols.quirks import CAPS, Quirks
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
    quirks: Quirks = field(default_factory=Quirks, repr=False)
    price_list: str | None = None
    """The provider whose listed prices hold."""

    def __post_init__(self) -> None:
        self.kind = self.settings.kind or self.kind
        self.model = self.settings.model or self.model
        self.mode: Mode = self.settings.mode or self.default_mode or self.protocol.modes[0]
        self.runs_once = self.kind == "agent" and not self.settings.idempotent
        """Whether a request with an unknown outcome must not be sent again."""
        self.batches = self.protocol.takes != "messages" and not self.runs_once
        """Whether one request carries many rows. A failed batch is sent again in halves, so an agent gets none."""
        self.price = Price(self.settings, self.price_list, self.model or self.name)
        self.quirks = dataclasses.replace(self.quirks, **self.protocol.quirks)
        if "claude" in (self.model or self.name) and schemas.for_claude not in self.quirks.schema_forms:
            self.quirks.schema_forms += (schemas.for_claude,)
        is_declared = "batch_size" in self.settings.model_fields_set
        self.quirks.batch_size = min(
            self.settings.batch_size, 2**31 if is_declared else self.quirks.batch_size
        )
        self.protocol.check(Request(parameters=self.settings.model_parameters))
        defaults = [sorted(self.settings.model_parameters.items())] if self.settings.model_parameters else []
        routing = sorted(
            (name.lower(), value.get_secret_value())
            for name, value in self.settings.headers.items()
            if not CREDENTIAL_NAME.search(name)
        )
        self.identity = hashlib.sha256(
            json.dumps([self.name, self.protocol.name, self.url, self.model, routing, *defaults]).encode()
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

    def with_defaults(self, request: Request) -> Request:
        """With the endpoint's own parameters under the call's."""
        if not (defaults := self.settings.model_parameters):
            return request
        replaced = CAPS if request.parameters.keys() & CAPS else ()
        kept = {name: value for name, value in defaults.items() if name not in replaced}
        return dataclasses.replace(request, parameters=kept | request.parameters)


def call_url(base: str, protocol: Protocol) -> str:
    """`/invocations` is where MLflow serves every protocol, so an address that ends in it is whole."""
    parts = urlsplit(base)
    path = parts.path.rstrip("/")
    whole = path.endswith((protocol.path, "/invocations"))
    if not whole:
        path = (path.removesuffix("/v1") if protocol.path.startswith("/v1/") else path) + protocol.path
    return parts._replace(path=path, fragment="").geturl()


def default_kind(protocol: Protocol, model: str | None) -> Kind:
    return protocol.kind or ("model" if model else "agent")
