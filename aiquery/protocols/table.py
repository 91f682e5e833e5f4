"""Every protocol, by the name that an endpoint declares."""

from aiquery.protocols import chat, completions, dataframe, embeddings, invocations, responses, supervisor
from aiquery.protocols.checking import checked

_MODULES = (chat, completions, embeddings, responses, supervisor, invocations, dataframe)

PROTOCOLS = {module.PROTOCOL.name: checked(module.PROTOCOL) for module in _MODULES}
