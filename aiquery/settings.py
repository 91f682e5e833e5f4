"""Every setting that is plain data, from arguments and from `aiquery.toml`."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from aiquery.errors import SetupError
from tracing_tables import Destination

CONFIG_FILE = Path("aiquery.toml")
ONLY_ON_THE_DRIVER = 'Use placement="driver" (the default) on classic Spark, or DuckDB.'

_ADDRESS_AND_KEY = (
    " A provider needs no settings: set its variable, such as OPENAI_API_KEY, and write 'openai/<model>' in SQL. "
    'For another server, pass endpoints={"mine": {"url": "https://host/v1", "protocol": "chat", "model": "<model>", '
    '"api_key_env": "MY_KEY"}}, where MY_KEY is the variable that holds the key.'
)

Kind = Literal["model", "agent"]
Mode = Literal["sync", "stream", "background"]


def web_address(url: str) -> str:
    parts = urlsplit(url)
    has_host = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    if not has_host or re.search(r"\s", url):
        raise ValueError("must be an address that starts with http:// or https://")
    if parts.username or parts.password:
        raise ValueError("must not hold credentials: use api_key_env or headers")
    return url


def _header_value(value: SecretStr) -> SecretStr:
    if not value.get_secret_value().isprintable():
        raise ValueError("must not hold line breaks or control characters")
    return value


Url = Annotated[str, AfterValidator(web_address)]
HeaderName = Annotated[str, Field(pattern=r"^[\w!#$%&'*+.^`|~-]+$")]
Headers = dict[HeaderName, Annotated[SecretStr, AfterValidator(_header_value)]]


class Model(BaseModel):
    """Refuses unknown keys, and never repeats a value in an error, since it may be a secret."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, allow_inf_nan=False)


class SignIn(Model):
    """How requests to an address are signed."""

    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    """The environment variable that holds a bearer token. It is read for each request."""
    api_key_header: HeaderName | None = None
    """The header that gets that key as it is, such as `api-key`."""
    auth: Literal["databricks"] | None = None
    """Sign in with the configured Databricks workspace's credentials."""
    headers: Headers = {}
    """Sent with every request. Their values are treated as secrets."""

    @model_validator(mode="after")
    def _one_sign_in(self) -> Self:
        if self.api_key_env and self.auth:
            raise ValueError("set api_key_env or auth, not both")
        return self


class Endpoint(SignIn):
    """An agent or model that SQL calls by name.

    Without a `url`, it adjusts a name that resolves by itself, such as `local` or `apps/support`.

    >>> Endpoint(url="http://127.0.0.1:8000", protocol="responses", max_concurrency=8).protocol
    'responses'
    """

    url: Url | None = Field(default=None, repr=False)
    """The base address. The protocol's path is appended, unless the address already ends in it."""
    protocol: str | None = None
    """The name of the wire format. Required with `url`."""
    kind: Kind | None = None
    """An agent gets a call for every row and is never retried blindly. A model's equal calls are shared."""
    model: str | None = None
    """Sent as the request's `model`."""
    model_parameters: dict[str, JsonValue] = {}
    """Defaults for each call's `modelParameters`."""
    mode: Mode | None = None
    """How the answer is awaited."""
    idempotent: bool = False
    """Whether this agent may safely run twice, so that a call with an unknown outcome is sent again."""
    max_concurrency: PositiveInt | None = None
    """Calls in flight at once. The default is the registration's."""
    requests_per_minute: PositiveFloat | None = None
    """Requests are spaced evenly to stay under this."""
    tokens_per_minute: PositiveFloat | None = None
    """Requests are spaced by their estimated tokens, corrected by the usage that comes back."""
    timeout: PositiveFloat | None = None
    """Seconds an attempt may take. The default is the registration's."""
    batch_size: PositiveInt = 128
    """Rows in one request to an embedding endpoint or a custom model."""
    input_price: NonNegativeFloat | None = None
    """The price of a million input tokens, in US dollars. It wins over the provider's listed one."""
    cached_input_price: NonNegativeFloat | None = None
    """The price of a million that come from the server's prompt cache."""
    output_price: NonNegativeFloat | None = None
    """The price of a million output tokens."""

    @model_validator(mode="after")
    def _protocol_with_url(self) -> Self:
        if self.url and not self.protocol:
            raise ValueError('needs a protocol, such as "chat" or "responses"')
        return self

    @field_validator("model_parameters")
    @classmethod
    def _only_parameters(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if parameters.keys() & {"stream", "background"}:
            raise ValueError("cannot set stream or background: set `mode` instead")
        if not isinstance(parameters.get("temperature", 0), int | float):
            raise ValueError("temperature must be a number")
        return parameters


class Otlp(SignIn):
    """Where spans are exported, besides the warehouse."""

    url: Url | None = Field(default=None, repr=False)
    """The collector's full address. Leave it out, with `auth = "databricks"`, for the workspace's tables."""

    @model_validator(mode="after")
    def _somewhere(self) -> Self:
        if not self.url and not self.auth:
            raise ValueError('needs a url, or auth = "databricks"')
        return self


class McpServer(SignIn):
    """An MCP server, which a `uc_connection` tool names. It has either a `url` or a `command`."""

    url: Url | None = Field(default=None, repr=False)
    """Its streamable HTTP address."""
    command: Annotated[list[str], Field(min_length=1)] | None = Field(default=None, repr=False)
    """The program that serves it over stdio, and its arguments. No shell reads them."""
    pass_env: list[str] = []
    """The environment variables that the program gets, besides basic ones such as PATH and HOME."""
    max_concurrency: PositiveInt | None = None
    """Tool calls in flight at once. The default is the registration's."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("needs a url or a command, and not both")
        if self.command and (self.api_key_env or self.auth or self.headers):
            raise ValueError("a command gets its secrets through pass_env")
        return self


class Server(Model):
    """What `aiquery serve` offers, and to whom."""

    models: list[str] = []
    """The endpoints that a request may name as its `model`. By default, all that are declared."""
    tools: list[Annotated[str, Field(pattern=r"^\w+:.")]] = []
    """The hosted tools that a request may name besides `mcp_servers`, such as `uc_function:main.shop.refund`."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    """The environment variable that holds the key which clients send. By default AIQUERY_API_KEY, if it is set."""
    max_runs: PositiveInt = 256
    """Runs at once. One more is refused with HTTP 429."""


class Settings(Model):
    """What `aiquery.register` takes as keywords, and `aiquery.toml` as keys."""

    endpoints: dict[str, Endpoint] = {}
    """Endpoints by the name that SQL uses."""
    default_endpoint: str | None = None
    """The endpoint of `ai_classify` and the other task functions."""
    default_embedding_endpoint: str | None = None
    """The endpoint of `ai_similarity`."""
    prefix: Annotated[str, Field(pattern=r"^([A-Za-z_][A-Za-z0-9_]*)?$")] = ""
    """Put before the name of every SQL function."""
    approve: list[str] = []
    """Tools whose requests for approval are granted."""
    require_approval: list[str] = []
    """Tools that do not run until a call of theirs is approved."""
    mcp_servers: dict[str, McpServer] = {}
    """MCP servers by the name that a `uc_connection` tool uses."""
    server: Server = Server()
    """The settings of `aiquery serve`."""
    progress: bool = True
    """Whether progress shows in a terminal or a notebook."""

    max_concurrency: PositiveInt = 64
    """Calls in flight at once, for each endpoint, over the whole job."""
    max_calls: NonNegativeInt | None = None
    """The most calls that this registration makes."""
    max_tokens: NonNegativeInt | None = None
    """No new call starts once this registration has used this many tokens."""

    max_cost: NonNegativeFloat | None = None
    """The most US dollars that this registration spends."""
    state_dir: Path = Path(".aiquery/state")
    """The journal's folder, on a local disk."""
    warehouse: Path = Path(".aiquery/warehouse")
    """The trace tables' folder. On a cluster, a path that every node mounts."""
    trace_destination: Destination | None = None
    """`catalog.schema.prefix` of the trace tables. Without it nothing is traced."""
    trace_content: bool = True
    """Whether spans hold prompts and answers."""
    otlp: Otlp | None = None
    """Also export the spans over OTLP."""

    placement: Literal["driver", "executors"] = "driver"
    """Where Spark's calls are made."""
    task_slots: PositiveInt | None = None
    """With `placement="executors"`, the most tasks that the cluster runs at once."""
    relay_port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The driver's port for Spark's workers. 0 takes a free one."""

    databricks_profile: str | None = None
    """The profile in `~/.databrickscfg` that names the workspace."""
    local_model: str | None = None
    """The GGUF file or Hugging Face repository behind the endpoint `local`."""
    local_threads: PositiveInt | None = None
    """CPU threads of the local model."""
    local_context_tokens: PositiveInt | None = None
    """The most tokens in a prompt and its answer, for the local model."""

    timeout: PositiveFloat = 600
    """Seconds an attempt may take."""
    background_timeout: PositiveFloat = 1800
    """Seconds that a durable or background run is followed."""
    outage_timeout: NonNegativeFloat = 1800
    """Seconds that a statement waits for an endpoint that serves nothing any more."""
    max_attempts: PositiveInt = 6
    """Attempts for one call."""
    retry_delay: PositiveFloat = 0.5
    """Seconds before the first retry. It doubles with each attempt, with jitter."""
    max_turns: PositiveInt = 25
    """Turns of one row's tool calls and approvals."""
    max_request_bytes: PositiveInt = 16 * 2**20
    """A larger request is a row error, and is not sent."""
    max_reply_bytes: PositiveInt = 64 * 2**20
    """A larger reply is a row error."""
    max_type_nesting: PositiveInt = 32
    """How deep a `returnType` may nest."""
    tool_timeout: PositiveFloat = 120
    """Seconds that one tool call may take."""
    max_tool_output_chars: PositiveInt = 100_000
    """A tool's longer output is cut, and the model is told so."""

    @field_validator("trace_destination", mode="before")
    @classmethod
    def _parse_destination(cls, value: Any) -> Any:
        return Destination.parse(value) if isinstance(value, str) else value

    @field_validator("state_dir", "warehouse")
    @classmethod
    def _local_folder(cls, folder: Path) -> Path:
        if re.match(r"\w\w+:/", folder.as_posix()):
            raise ValueError("must be a path on a mounted disk, not a URL")
        return folder.expanduser().absolute()

    @model_validator(mode="after")
    def _export_needs_traces(self) -> Self:
        if self.otlp and not self.trace_destination:
            raise ValueError("otlp exports traces, so it needs a trace_destination")
        return self


def load_settings(config: str | Path | None, overrides: Mapping[str, Any]) -> Settings:
    """The file's settings (by default `./aiquery.toml`, if it exists), under the overrides."""
    path = Path(config) if config is not None else CONFIG_FILE if CONFIG_FILE.exists() else None
    stored = _read(path) if path else {}
    folders = {name: Settings.model_fields[name].default for name in ("state_dir", "warehouse")}
    values = folders | stored | dict(overrides)
    if isinstance(stored.get("endpoints"), dict) and isinstance(overrides.get("endpoints"), Mapping):
        values["endpoints"] = {**stored["endpoints"], **overrides["endpoints"]}
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        where = f" (settings from {path} are included)" if path else ""
        keys = {str(key) for problem in error.errors() for key in problem["loc"][-1:]}
        advice = _ADDRESS_AND_KEY if keys & {"base_url", "api_base", "api_key"} else ""
        raise SetupError(f"Bad settings{where}: {describe(error)}.{advice}") from None


def describe(error: ValidationError) -> str:
    """Every problem on one line, without the values."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or 'settings'}: "
        + (
            "unknown key"
            if problem["type"] == "extra_forbidden"
            else problem["msg"].removeprefix("Value error, ")
        )
        for problem in error.errors()
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from None


def _read(path: Path) -> dict[str, Any]:
    """A folder in the file is relative to the file."""
    stored = read_toml(path)
    for name in ("state_dir", "warehouse"):
        if isinstance(stored.get(name), str) and "://" not in stored[name]:
            stored[name] = path.parent / Path(stored[name]).expanduser()
    return stored
