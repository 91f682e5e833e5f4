"""Who may use the server. It spends the user's money with the user's credentials."""

import hmac
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from aiquery.errors import SetupError
from aiquery.settings import Server
from tracing_tables import is_loopback

DEFAULT_KEY_VARIABLE = "AIQUERY_API_KEY"


class HttpError(Exception):
    """A request that starts no run, and the HTTP status that says why."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


@dataclass(frozen=True)
class Guard:
    is_local: bool
    key: str = field(repr=False)

    @classmethod
    def of(cls, host: str, server: Server) -> "Guard":
        """Raises a SetupError for an address that would be open to others."""
        key = os.environ.get(server.api_key_env or DEFAULT_KEY_VARIABLE, "").strip()
        if not key and server.api_key_env:
            raise SetupError(
                "The environment variable that api_key_env names under [server] is not set. Set it."
            )
        if not key and not is_loopback(host):
            raise SetupError(
                f"Other machines can reach '{host}', so the server needs an API key. Set {DEFAULT_KEY_VARIABLE}."
            )
        return cls(is_loopback(host), key)

    def check(self, headers: Mapping[str, str]) -> None:
        """A web page can reach loopback under a name of its own, or with a form. It cannot hide either."""
        host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
        if self.is_local and not is_loopback(host):
            raise HttpError(403, "This server answers only as localhost. Use that in its URL.")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(os.fsencode(key), os.fsencode(self.key))
        ):
            raise HttpError(
                401, "Send the server's API key as a bearer token.", {"WWW-Authenticate": "Bearer"}
            )
        has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
        content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if has_body and content_type != "application/json":
            raise HttpError(415, "Send the body as application/json.")
