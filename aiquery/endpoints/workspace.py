"""Signs in to a Databricks workspace."""

import asyncio
import configparser
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiquery.errors import NotTaken, SetupError, excerpt, require_extra
from aiquery.http.retrying import backing_off, retrying
from aiquery.settings import Settings
from aiquery.sharing import SharedLookUps
from tracing_tables import seconds_until

NOT_CONFIGURED = "Set DATABRICKS_HOST and its credentials, or databricks_profile."
# The SDK caches a token and renews it well before it expires. Asking it may block, so we ask rarely.
_ASK_AGAIN_SECONDS = 20


class Workspace:
    """The credentials of the configured workspace. The SDK is loaded when they are first needed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._profile = settings.databricks_profile
        self._config: Any = None
        self._headers: Mapping[str, str] = {}
        self._asked_at = -float("inf")
        self._signing_in = SharedLookUps[bool](keeps_results=False)
        self.description = "Databricks sign-in"

    @property
    def is_configured(self) -> bool:
        """With nothing set, the SDK would walk all of its providers, cloud metadata addresses among them."""
        named = ("DATABRICKS_HOST", "DATABRICKS_CONFIG_PROFILE", "DATABRICKS_RUNTIME_VERSION")
        if self._profile or any(os.environ.get(name) for name in named):
            return True
        file = Path(os.environ.get("DATABRICKS_CONFIG_FILE") or "~/.databrickscfg").expanduser()
        profiles = configparser.ConfigParser(interpolation=None)
        try:
            profiles.read(file)
        except (configparser.Error, UnicodeDecodeError):
            # The error would quote a line, which may hold a secret.
            raise SetupError(
                f"{file} is not a valid file of Databricks profiles. Mend or remove it."
            ) from None
        default = profiles.get("__settings__", "default_profile", fallback="") or "DEFAULT"
        return profiles.has_option(default, "host")

    async def host(self) -> str:
        await self.headers()
        return str(self._config.host).rstrip("/")

    async def headers(self) -> Mapping[str, str]:
        if time.monotonic() - self._asked_at > _ASK_AGAIN_SECONDS:
            await self._share_sign_in(anew=False)
        return self._headers

    async def refresh(self, refused: Mapping[str, str]) -> None:
        # The SDK still trusts the refused token, and only a new Config forgets it.
        while refused.get("Authorization") == self._headers.get("Authorization"):
            if await self._share_sign_in(anew=True):
                return

    async def _share_sign_in(self, anew: bool) -> bool:
        """Rows that wait together share one sign-in, and its failure. Returns whether it made a new Config."""
        settings = self._settings
        recover = backing_off(settings.retry_delay, settings.max_attempts, settings.timeout)
        try:
            return await self._signing_in.get(
                lambda: retrying(lambda: asyncio.to_thread(self._sign_in, anew), recover)
            )
        except NotTaken as error:
            raise SetupError(f"Databricks sign-in failed: {error}") from None

    def _sign_in(self, anew: bool) -> bool:
        if not self.is_configured:
            raise SetupError(f"No Databricks workspace is configured. {NOT_CONFIGURED}")
        require_extra("databricks", "databricks.sdk")
        from databricks.sdk.config import Config

        config = self._config
        try:
            if anew or config is None:
                config = Config(profile=self._profile, retry_timeout_seconds=5, http_timeout_seconds=30)
            headers = config.authenticate()
        except Exception as error:
            _raise_if_busy(error)
            # After "Config:", the SDK lists the settings that it saw. A parser's error quotes the file.
            said = str(error).partition(" Config: ")[0]
            reason = "the file of profiles is not valid" if isinstance(error, configparser.Error) else said
            raise SetupError(
                f"Databricks sign-in failed: {excerpt(reason, 300).rstrip('.')}. {NOT_CONFIGURED}"
            ) from None
        if self._config is not None and config.host != self._config.host:
            # The addresses that are already resolved must not get another workspace's token.
            raise SetupError(f"The configured workspace is no longer {self._config.host}. Register again.")
        self._config, self._headers, self._asked_at = config, headers, time.monotonic()
        self.description = f"Databricks sign-in ({config.auth_type})"
        return anew


def _raise_if_busy(error: Exception) -> None:
    """The SDK asks for a token only once, and leaves the status on its error."""
    status = getattr(error, "status_code", None) or 0
    if status == 429 or status >= 500:
        raise NotTaken(
            f"HTTP {status}", status, retry_after=seconds_until(getattr(error, "retry_after", None))
        ) from None
