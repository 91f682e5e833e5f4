"""Takes the secrets that we sent out of what a server sends back."""

import functools
import re
from collections.abc import Mapping

# Shorter values are placeholders or plain headers. Hiding them would only garble messages.
_SHORTEST_SECRET = 6
CREDENTIAL_NAME = re.compile("auth|key|token|secret|cookie|signature|password", re.IGNORECASE)
_OTHER_CREDENTIAL_NAMES = ("code", "sig")  # in the URLs of Azure's functions and storage
# No word or placeholder, such as `ollama` or `not-needed`, looks like this.
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*[A-Za-z])((?=.*\d).{12,}|.{24,})")


def redact(text: str, *sent: Mapping[str, str]) -> str:
    """Servers quote refused credentials in their errors. They may be headers, or the URL's query."""
    for value in (value for values in sent for value in values.values()):
        secret = value.rpartition(" ")[2]
        if len(secret) >= _SHORTEST_SECRET:
            text = _without_start(_spellings(secret).sub("***", text), secret)
    return text


def hide_keys(text: str, *sent: Mapping[str, str]) -> str:
    """Like `redact`, for an answer: it leaves alone whatever could be there by right."""
    for values in sent:
        for name, value in values.items():
            for plain_part, key in _keys(name, value):
                if plain_part in text:
                    text = _spellings(key).sub("***", text)
    return text


@functools.lru_cache(maxsize=256)
def _keys(name: str, value: str) -> list[tuple[str, str]]:
    """The keys in a header or a URL's parameter, each after its longest part that has one spelling only."""
    if not CREDENTIAL_NAME.search(name) and name not in _OTHER_CREDENTIAL_NAMES:
        return []
    words = re.findall(r"=([^\s;]+)" if name.lower() == "cookie" else r"\S+", value)
    keys = [word for word in words if _LOOKS_LIKE_A_KEY.fullmatch(word)]
    if not keys and re.fullmatch(r"(Bearer|Basic) \S*\d\S*", value):
        keys = [value]  # a short key is unmistakable after its scheme
    return [(max(re.findall("[A-Za-z0-9]+", key), key=len), key) for key in keys]


@functools.lru_cache(maxsize=32)
def _spellings(secret: str) -> re.Pattern[str]:
    """JSON, URLs and HTML may each escape a key's punctuation, such as the `/`, `+` and `=` of base64."""

    def spelled(char: str) -> str:
        code = ord(char)
        return rf"(?i:\\{{0,7}}{re.escape(char)}|\\{{1,4}}u{code:04x}|%{code:02x}|&#x0*{code:x};|&#0*{code};)"

    return re.compile("".join(char if char.isalnum() else spelled(char) for char in secret))


def _without_start(text: str, secret: str) -> str:
    """An excerpt may end in the middle of a secret."""
    head, cut, tail = text.rpartition("...")
    start = head.rfind(secret[:_SHORTEST_SECRET])
    return f"{head[:start]}***{cut}{tail}" if start >= 0 and secret.startswith(head[start:]) else text
