"""The providers that SQL can name as `<prefix>/<model>`. A new one is an entry in `PROVIDERS`."""

import dataclasses
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiquery.errors import SetupError
from aiquery.protocols.quirks import Quirks
from aiquery.settings import web_address

_EMBEDDING_MODELS = re.compile(r"embed|minilm|mpnet|(^|[/_-])(bge|e5|gte)-", re.IGNORECASE)
_REGION = re.compile(r"[a-z]+(-[a-z0-9]+)+")
_HOSTED = Quirks(caching="automatic", keeps_to_schemas=True)


@dataclass(frozen=True)
class Provider:
    url: str | None
    """Its own address. None where each customer has another."""
    address_variable: str
    """Holds an address to use instead."""
    key_variables: tuple[str, ...]
    """The first that is set holds the key."""
    price_list: str | None = None
    """Its id in genai-prices."""
    path: str = ""
    """Follows the address, unless that ends in it."""
    known_by: str | None = None
    """Matches a declared URL that is surely this provider's, besides those at the host of `url`."""
    needs_key: bool = True
    port: int | None = None
    """With one, the address variable may hold a bare host."""
    chat: str = "chat"
    embeddings: str = "embeddings"
    """These two name its protocols."""
    slots: int | None = None
    quirks: Quirks = _HOSTED
    marks_cache_for: str | None = None
    """Matches the models whose prompt cache has to be told what to keep."""

    def address(self) -> str:
        given = os.environ.get(self.address_variable, "").strip()
        if self.port and given and "://" not in given:
            has_port = re.search(r":\d+(/|$)", given)
            given = re.sub(r"^(0\.0\.0\.0|(?=:\d))", "127.0.0.1", given, count=1)
            given = f"http://{given}" if has_port else f"http://{given}:{self.port}"
        try:
            parts = urlsplit(web_address(given or self._own_address()))
        except ValueError as error:
            raise SetupError(f"{self.address_variable} {error}.") from None
        return parts._replace(path=parts.path.rstrip("/").removesuffix(self.path) + self.path).geturl()

    def protocol_for(self, model: str) -> str:
        return self.embeddings if _EMBEDDING_MODELS.search(model) else self.chat

    def quirks_for(self, model: str) -> Quirks:
        """A copy, to which its endpoint adds what it learns."""
        has_marks = self.marks_cache_for and re.match(self.marks_cache_for, model)
        return dataclasses.replace(self.quirks, caching="marks" if has_marks else self.quirks.caching)

    def _own_address(self) -> str:
        if self.url is None:
            raise SetupError(f"Set {self.address_variable} to the address of your resource.")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or ""
        if "{region}" in self.url and not _REGION.fullmatch(region):
            raise SetupError(f"Set AWS_REGION to a region such as us-east-1, or set {self.address_variable}.")
        return self.url.format(region=region)


_GPT_5_6_AND_LATER = r"gpt-(5\.([6-9]|\d\d)|[6-9])"
PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        "openai",
        marks_cache_for=_GPT_5_6_AND_LATER,
    ),
    "azure": Provider(
        None,
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        "azure",
        path="/openai/v1",
        known_by=r"https://[^/]+\.openai\.azure\.com/|https?://[^/]+/openai/deployments/",
        marks_cache_for=_GPT_5_6_AND_LATER,
    ),
    "anthropic": Provider(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "anthropic",
        chat="messages",
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "google",
        path="/v1beta/openai",
        quirks=dataclasses.replace(_HOSTED, batch_size=100, pdf_part="image_url"),
    ),
    "bedrock": Provider(
        "https://bedrock-mantle.{region}.api.aws/openai/v1",
        "AWS_BEDROCK_BASE_URL",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "aws",
        known_by=r"https://bedrock-(mantle\.[\w-]+\.api\.aws|runtime\.[\w-]+\.amazonaws\.com)/",
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_BASE",
        ("OPENROUTER_API_KEY",),
        "openrouter",
        quirks=dataclasses.replace(_HOSTED, beside_a_schema={"provider": {"require_parameters": True}}),
    ),
    "groq": Provider("https://api.groq.com", "GROQ_BASE_URL", ("GROQ_API_KEY",), "groq", path="/openai/v1"),
    "mistral": Provider(
        "https://api.mistral.ai/v1",
        "MISTRAL_API_BASE",
        ("MISTRAL_API_KEY",),
        "mistral",
        quirks=dataclasses.replace(
            _HOSTED,
            cap="max_tokens",
            renamed={"seed": "random_seed"},
            left_out=frozenset({"user", "stream_options"}),
            pdf_part="document_url",
            caching="key",
        ),
    ),
    "deepseek": Provider(
        "https://api.deepseek.com",
        "DEEPSEEK_API_BASE",
        ("DEEPSEEK_API_KEY",),
        "deepseek",
        quirks=dataclasses.replace(_HOSTED, format="json_object", cap="max_tokens"),
    ),
    # Only its own protocols can be told not to cut a prompt. It queues what it cannot serve at once.
    "ollama": Provider(
        "http://127.0.0.1:11434",
        "OLLAMA_HOST",
        (),
        needs_key=False,
        port=11434,
        chat="ollama",
        embeddings="ollama_embeddings",
        slots=8,
        quirks=Quirks(keeps_to_schemas=True),
    ),
    "vllm": Provider(
        "http://127.0.0.1:8000/v1",
        "VLLM_BASE_URL",
        ("VLLM_API_KEY",),
        needs_key=False,
        quirks=Quirks(keeps_to_schemas=True),
    ),
}


def provider_at(url: str) -> Provider | None:
    """The provider that a declared address shows. Its key is not for that endpoint unless it is declared too."""
    for provider in PROVIDERS.values():
        is_its_host = provider.needs_key and urlsplit(provider.url or "").netloc == urlsplit(url).netloc
        if is_its_host or (provider.known_by and re.match(provider.known_by, url + "/")):
            return provider
    return None
