"""The endpoint `local`: the embedded model, started by the first call that needs it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiquery.endpoints.embedded import DEFAULT_MODEL, EmbeddedModel
from aiquery.endpoints.target import Target, call_url
from aiquery.protocols.quirks import Quirks
from aiquery.protocols.table import PROTOCOLS
from aiquery.settings import Endpoint, Settings
from aiquery.sharing import SharedLookUps

_CHAT = PROTOCOLS["chat"]


class LocalModel:
    description = "a random key of this process"

    def __init__(self, settings: Settings) -> None:
        self._name = settings.local_model or DEFAULT_MODEL
        options: dict[str, Any] = {
            "threads": settings.local_threads,
            "context_tokens": settings.local_context_tokens,
        }
        given = {name: value for name, value in options.items() if value is not None}
        self._model = EmbeddedModel(self._name, show_progress=settings.progress, **given)
        self._started = SharedLookUps[tuple[str, str]]()

    def target(self, declared: Endpoint) -> Target:
        # The port differs each time, so a call's key gets the model's name in place of an address.
        url = f"embedded:{self._name}"
        return Target(
            "local",
            url,
            _CHAT,
            "model",
            self,
            declared,
            start=self._address,
            slots=self._model.slots,
            quirks=Quirks(keeps_to_schemas=True),
        )

    async def headers(self) -> Mapping[str, str]:
        return {"Authorization": f"Bearer {(await self._start())[1]}"}

    async def refresh(self, refused: Mapping[str, str]) -> None:
        """The key never changes."""

    def close(self) -> None:
        self._model.close()

    async def _address(self) -> str:
        return call_url((await self._start())[0], _CHAT)

    async def _start(self) -> tuple[str, str]:
        return await self._started.get(lambda: asyncio.to_thread(self._model.start))
