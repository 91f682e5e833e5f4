"""Where a request's secret headers come from, and how they are renewed."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from aiquery.errors import SetupError, Unauthorized
from aiquery.settings import SignIn

T = TypeVar("T")


class Credentials(Protocol):
    @property
    def description(self) -> str: ...

    async def headers(self) -> Mapping[str, str]: ...

    async def refresh(self, refused: Mapping[str, str]) -> None:
        """Replace the headers that the server refused, unless another row already has."""


class Declared:
    """Declared headers, and a key from the environment or from other credentials.

    `usual` names a provider's variables, which stand in where no sign-in is declared.
    """

    def __init__(
        self,
        sign_in: SignIn,
        inner: Credentials | None = None,
        usual: Sequence[str] = (),
        needs_key: bool = True,
    ) -> None:
        self._fixed = {name: value.get_secret_value() for name, value in sign_in.headers.items()}
        self._header = sign_in.api_key_header or "Authorization"
        self._inner = None if sign_in.api_key_env else inner
        has_its_key = self._header.lower() in map(str.lower, self._fixed)
        self._variables = [sign_in.api_key_env] if sign_in.api_key_env else [] if has_its_key else usual
        self._needs_key = needs_key or bool(sign_in.api_key_env)

    @property
    def description(self) -> str:
        if self._inner:
            return self._inner.description
        if self._variables and (self._needs_key or self._key()):
            variable = next(filter(os.environ.get, self._variables), self._variables[0])
            return f"the {'bearer token' if self._is_bearer else 'key'} in ${variable}"
        return "the declared headers" if self._fixed else "no credentials"

    async def headers(self) -> Mapping[str, str]:
        if self._inner:
            return {**self._fixed, **await self._inner.headers()}
        if not self._variables or not ((key := self._key()) or self._needs_key):
            return self._fixed
        if not key or not key.isprintable():
            # People paste the key itself where its variable's name belongs.
            names = " or ".join(f"${name}" for name in self._variables if name.isupper())
            raise SetupError(
                f"The key is missing, or is not one line of text. Set {names or 'the variable that api_key_env names'}."
            )
        return {**self._fixed, self._header: f"Bearer {key}" if self._is_bearer else key}

    async def refresh(self, refused: Mapping[str, str]) -> None:
        if self._inner:
            await self._inner.refresh(refused)

    @property
    def _is_bearer(self) -> bool:
        return self._header.lower() == "authorization"

    def _key(self) -> str:
        return next(filter(None, (os.environ.get(name, "").strip() for name in self._variables)), "")


async def signed(credentials: Credentials, send: Callable[[Mapping[str, str]], Awaitable[T]]) -> T:
    """Send with the credentials' headers. If the server refuses those, send again with new ones."""
    headers = await credentials.headers()
    for is_first in (True, False):
        try:
            return await send(headers)
        except Unauthorized as error:
            # Another row may have got the second token a while ago, so it can expire too.
            may_help = is_first or "expired" in str(error).lower()
            if not may_help or (fresh := await renewed(credentials, headers)) is None:
                raise
            headers = fresh
    return await send(headers)


async def renewed(credentials: Credentials, refused: Mapping[str, str]) -> Mapping[str, str] | None:
    """The headers to try after these were refused. None if there are no others."""
    await credentials.refresh(refused)
    fresh = await credentials.headers()
    return None if fresh == refused else fresh
