"""Resolves the names that SQL uses."""

import contextlib
import dataclasses
from typing import Any, TypeGuard
from urllib.parse import quote

from yarl import URL

from aiquery.endpoints.local import LocalModel
from aiquery.endpoints.providers import PROVIDERS, Provider, provider_at
from aiquery.endpoints.target import Target, call_url, default_kind
from aiquery.endpoints.workspace import NOT_CONFIGURED, Workspace
from aiquery.errors import Refused, RowError, SetupError, Unauthorized, excerpt
from aiquery.http.auth import Credentials, Declared, signed
from aiquery.http.retrying import backing_off, retrying
from aiquery.http.transport import Transport
from aiquery.jsontext import decode, json_text
from aiquery.protocols import failures, schemas
from aiquery.protocols.base import Protocol
from aiquery.protocols.quirks import Quirks
from aiquery.protocols.table import PROTOCOLS
from aiquery.settings import Endpoint, Kind, Mode, Settings
from aiquery.sharing import SharedLookUps

_GET_SECONDS = 30
_DURABLE_APPS = "apps/agent-bricks-"
_SERVING_TASKS: dict[str | None, tuple[str, Kind]] = {
    "agent/v1/responses": ("responses", "agent"),
    "agent/v2/responses": ("responses", "agent"),
    "agent/v1/chat": ("chat", "agent"),
    "agent/v2/chat": ("chat", "agent"),
    "llm/v1/chat": ("chat", "model"),
    "llm/v1/completions": ("completions", "model"),
    "llm/v1/embeddings": ("embeddings", "model"),
    None: ("dataframe", "model"),
}


class Catalog:
    """Lives on the runtime's event loop. A name is looked up once; a failed look-up is not kept."""

    def __init__(self, settings: Settings, transport: Transport) -> None:
        for name, declared in settings.endpoints.items():
            if declared.protocol not in (None, *PROTOCOLS):
                raise SetupError(
                    f"Bad settings: endpoints.{name}.protocol: must be one of {', '.join(PROTOCOLS)}."
                )
        self.workspace = Workspace(settings)
        self.resolved: dict[str, Target] = {}
        self._settings = settings
        self._transport = transport
        self._local = LocalModel(settings)
        self._targets = SharedLookUps[Target]()

    async def resolve(self, name: str) -> Target:
        self.resolved[name] = await self._targets.get(lambda: self._find(name), name)
        return self.resolved[name]

    async def get_json(self, url: str, credentials: Credentials) -> Any:
        """One GET that is no part of a call."""
        address = URL(url, encoded=True)
        response = await signed(
            credentials,
            lambda headers: self._transport.open(address, None, headers, _GET_SECONDS, failures.of_status),
        )
        with contextlib.closing(response):
            return decode(await response.read())

    async def describe(self, path: str) -> dict[str, Any]:
        """GET an object from the workspace's API, which may be busy."""
        url, settings = await self.workspace.host() + path, self._settings
        recover = backing_off(settings.retry_delay, settings.max_attempts, settings.timeout)
        found = await retrying(lambda: self.get_json(url, self.workspace), recover)
        if not isinstance(found, dict):
            raise RowError(f"Its reply is not an object: {excerpt(json_text(found))}")
        return found

    def close(self) -> None:
        self._local.close()

    async def _find(self, name: str) -> Target:
        declared = self._settings.endpoints.get(name) or Endpoint()
        if declared.url and declared.protocol:
            return self._declared(name, declared, declared.url, PROTOCOLS[declared.protocol])
        if "://" in name:
            raise SetupError("SQL takes an endpoint's name, not its URL. Declare the URL under `endpoints`.")
        prefix, _, model = name.partition("/")
        if prefix in PROVIDERS and "/" in name:
            return self._of_provider(name, declared, PROVIDERS[prefix], declared.model or model)
        if name == "local":
            return self._local.target(declared)
        if name.startswith("supervisor/"):
            return self._loop(name, await self.resolve(name.removeprefix("supervisor/")))
        if not name.removeprefix("apps/").strip(" ."):
            raise self._unknown(name, "An app is named apps/<name>.")
        if not self.workspace.is_configured:
            raise self._unknown(name, f"No Databricks workspace is configured. {NOT_CONFIGURED}")
        try:
            return await (self._app if name.startswith("apps/") else self._served)(name, declared)
        except RowError as error:
            if isinstance(error, Refused) and error.status == 404:
                hint = ""
                if name.startswith("apps/") and not name.startswith(_DURABLE_APPS):
                    hint = (
                        f" A durable agent is named '{_DURABLE_APPS}{excerpt(name.removeprefix('apps/'))}'."
                    )
                raise self._unknown(name, f"The Databricks workspace has none of that name.{hint}") from None
            raise SetupError(
                f"Cannot look up '{excerpt(name)}' in the Databricks workspace. {error}"
            ) from None

    def _declared(self, name: str, declared: Endpoint, url: str, protocol: Protocol) -> Target:
        credentials = Declared(declared, self.workspace if declared.auth else None)
        target = Target(
            name,
            call_url(url, protocol),
            protocol,
            default_kind(protocol, declared.model),
            credentials,
            declared,
        )
        if (provider := provider_at(url)) is None:
            return target
        quirks = provider.quirks_for(declared.model or "")
        return dataclasses.replace(target, kind="model", quirks=quirks, price_list=provider.price_list)

    def _of_provider(self, name: str, declared: Endpoint, provider: Provider, model: str) -> Target:
        if not model.strip():
            raise self._unknown(name, "The model's name is missing.")
        if declared.protocol == "embeddings":
            protocol = PROTOCOLS[provider.embeddings]
        else:
            protocol = PROTOCOLS[declared.protocol or provider.protocol_for(model)]
        return Target(
            name,
            call_url(provider.address(), protocol),
            protocol,
            "model",
            Declared(declared, None, provider.key_variables, provider.needs_key),
            declared,
            model,
            slots=provider.slots,
            quirks=provider.quirks_for(model),
            price_list=provider.price_list,
        )

    def _loop(self, name: str, model: Target) -> Target:
        if model.protocol.dialect is None:
            raise SetupError(
                f"'{name}' needs a chat or responses model, but '{model.name}' speaks {model.protocol.name}."
            )
        return dataclasses.replace(
            model,
            name=name,
            protocol=PROTOCOLS["supervisor"],
            kind="agent",
            settings=Endpoint(),
            loop_over=model,
            url=f"loop over {model.identity}",
        )

    async def _app(self, name: str, declared: Endpoint) -> Target:
        app = name.removeprefix("apps/")
        described = await self.describe("/api/2.0/apps/" + quote(app, safe=""))
        url, compute = described.get("url"), described.get("compute_status")
        if isinstance(compute, dict) and compute.get("state") in ("STOPPED", "STOPPING"):
            raise SetupError(f"The app '{app}' is {compute['state']}. Start it.")
        if not _is_address(url) or not url.startswith(("https://", (await self.workspace.host())[:7])):
            raise SetupError(f"The app '{app}' has no secure address yet. Deploy and start it.")
        protocol = PROTOCOLS[
            declared.protocol or ("invocations" if name.startswith(_DURABLE_APPS) else "responses")
        ]
        # Apps cut a request after about two minutes. A stream can be taken up again where it was cut.
        mode: Mode | None = "stream" if protocol.name in ("invocations", "responses") else None
        credentials = Declared(declared, self.workspace)
        return Target(
            name, call_url(url, protocol), protocol, "agent", credentials, declared, default_mode=mode
        )

    async def _served(self, name: str, declared: Endpoint) -> Target:
        host, credentials = await self.workspace.host(), Declared(declared, self.workspace)
        protocol = PROTOCOLS[declared.protocol or "chat"]
        if name.startswith("system.ai.") or protocol.hosts_tools:
            url = call_url(host + "/ai-gateway/mlflow/v1", protocol)
            kind: Kind = "agent" if protocol.hosts_tools else "model"
            return _on_databricks(Target(name, url, protocol, kind, credentials, declared, model=name))
        if declared.protocol:
            kind = default_kind(protocol, declared.model)
        else:
            spoken, kind = await self._task(name)
            protocol = PROTOCOLS[spoken]
        url = f"{host}/serving-endpoints/{quote(name, safe='')}/invocations"
        return _on_databricks(Target(name, url, protocol, kind, credentials, declared))

    async def _task(self, name: str) -> tuple[str, Kind]:
        declare = f'Declare its protocol, as in endpoints={{"{excerpt(name)}": {{"protocol": "responses"}}}}.'
        try:
            task = (await self.describe("/api/2.0/serving-endpoints/" + quote(name, safe=""))).get("task")
        except Unauthorized as error:
            raise SetupError(
                f"Cannot read the serving endpoint's task. {error} If you may only query it: {declare}"
            ) from None
        if (task := json_text(task) if task else None) not in _SERVING_TASKS:
            raise SetupError(f"The serving endpoint has the unknown task '{excerpt(task)}'. {declare}")
        return _SERVING_TASKS[task]

    def _unknown(self, name: str, reason: str) -> SetupError:
        known = ", ".join(sorted({*self._settings.endpoints, "local"}))
        prefixes = f" The providers are: {', '.join(PROVIDERS)}." if "/" in name else ""
        return SetupError(
            f"Unknown endpoint '{excerpt(name)}'. The known names are: {known}, and <provider>/<model>, "
            f"such as openai/gpt-4o-mini.{prefixes} {reason}"
        )


def _on_databricks(target: Target) -> Target:
    """Only a foundation model has a listed price. Any other name is the user's own choice."""
    quirks = Quirks(schema_forms=(schemas.for_databricks,), tool_form=schemas.for_databricks)
    is_listed = target.name.startswith(("databricks-", "system.ai.")) and target.kind == "model"
    return dataclasses.replace(target, quirks=quirks, price_list="databricks" if is_listed else None)


def _is_address(url: Any) -> TypeGuard[str]:
    """Whether a user could have declared it."""
    try:
        return Endpoint(url=url, protocol="responses").url is not None
    except ValueError:
        return False
