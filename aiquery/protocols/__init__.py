"""Wire formats, one a file. Building a request and reading a reply are pure functions."""

from aiquery.protocols import (
    chat,
    completions,
    dataframe,
    embeddings,
    invocations,
    responses,
    supervisor,
)
from aiquery.protocols.base import Protocol
from aiquery.protocols.checking import checked

PROTOCOLS: dict[str, Protocol] = {
    "chat": checked(chat.PROTOCOL),
    "completions": checked(completions.PROTOCOL),
    "embeddings": embeddings.PROTOCOL,
    "responses": checked(responses.PROTOCOL),
    "supervisor": checked(supervisor.PROTOCOL),
    "invocations": checked(invocations.PROTOCOL),
    "dataframe": dataframe.PROTOCOL,
}
