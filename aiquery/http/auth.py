"""Where a request's secret headers come from, and how they are renewed."""

import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, TypeVar

from aiquery.errors import SetupError, Unauthorized
from aiquery.settings import SignIn

T = TypeVar("T")


class Credentials(Protocol):
    description: str

    async def headers(self) -> Mapping[str, str]: ...

    async def refresh(self, refused: Mapping[str, str]) -> None:
        """Replace the headers that the server refused, unless another row already has."""


class Declared:
    """Declared headers, and a bearer token from the environment or from other credentials."""

    def __init__(self, sign_in: SignIn, inner: Credentials | None = None) -> None:
        self._fixed = {name: value.get_secret_value() for name, value in sign_in.headers.items()}
        self._variable = sign_in.api_key_env
        self._inner = None if self._variable else inner
        if self._variable:
            self.description = f"the bearer token in ${self._variable}"
        elif inner:
            self.description = inner.description
        else:
            self.description = "the declared headers" if self._fixed else "no credentials"

    async def headers(self) -> Mapping[str, str]:
        if self._inner:
            return {**self._fixed, **await self._inner.headers()}
        if not self._variable:
            return self._fixed
        token = os.environ.get(self._variable, "").strip()
        if not token or not token.isprintable():
            raise SetupError(
                "The environment variable that api_key_env names is not set to one line of text. "
                f"Set {self._shown_variable()} to the endpoint's key."
            )
        return {**self._fixed, "Authorization": f"Bearer {token}"}

    async def refresh(self, refused: Mapping[str, str]) -> None:
        if self._inner:
            await self._inner.refresh(refused)

    def _shown_variable(self) -> str:
        """People paste the key itself where its variable's name belongs."""
        return f"${self._variable}" if str(self._variable).isupper() else "it"


async def signed(credentials: Credentials, send: Callable[[Mapping[str, str]], Awaitable[T]]) -> T:
    """Send with the credentials' headers. If the server refuses those, send once more with new ones."""
    headers = await credentials.headers()
    try:
        return await send(headers)
    except Unauthorized:
        if (fresh := await renewed(credentials, headers)) is None:
            raise
    return await send(fresh)


async def renewed(credentials: Credentials, refused: Mapping[str, str]) -> Mapping[str, str] | None:
    """The headers to try after these were refused. None if there are no others."""
    await credentials.refresh(refused)
    fresh = await credentials.headers()
    return None if fresh == refused else fresh
