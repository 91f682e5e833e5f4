"""Every protocol, by the name that an endpoint declares."""

from aiquery.protocols import (
    anthropic,
    chat,
    completions,
    dataframe,
    embeddings,
    invocations,
    ollama,
    responses,
    supervisor,
)
from aiquery.protocols.checking import checked

_MODULES = (chat, completions, embeddings, responses, anthropic, supervisor, invocations, dataframe, ollama)
_ALL = (*(module.PROTOCOL for module in _MODULES), ollama.EMBEDDINGS)
PROTOCOLS = {protocol.name: checked(protocol) for protocol in _ALL}
