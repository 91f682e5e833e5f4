"""Notices that a server dropped part of its input without saying so, as Ollama does.

The only sign is the usage: fewer tokens than the text can have with any tokenizer.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from aiquery.errors import RowError
from aiquery.jsontext import Json
from aiquery.protocols.messages import Reply, Request

_SMALLEST_CONTEXT = 128
# Where Ollama cuts: at a context of a usual size or at half of it, give or take the template's tokens.
_USUAL_CUTS = frozenset(2**power + offset for power in range(7, 21) for offset in range(-2, 4))
# Any other count below this is made up, or leaves out a cached prefix without saying so.
_SMALLEST_ODD_CUT = 1000
# With one of these, the user has asked for the cut, or has replaced the prompt.
_OWN_CHOICES = frozenset(
    {"truncate", "truncation", "truncate_prompt_tokens", "transforms", "context_management", "messages", "input",
     "prompt"}
)  # fmt: skip

CHARACTERS_A_TOKEN = 4
"""What a server without a tokenizer goes by."""

_MARGIN = 0.9
_PACKED_BYTES_A_TOKEN = 5
# Vowel signs are among these, so they must not part a word.
_FOREIGN_NON_LETTERS = re.compile(r"[^\x00-\x7f\w]+")
_WORD_SHAPES = bytes(ord("w" if chr(byte).isalnum() or byte > 127 else " ") for byte in range(256))
# A word, a number, or the punctuation after one, unless it can join the next word as in `.com`.
_PIECE = re.compile(r"[^\W\d_]+(?:['_][^\W\d_]+)*|\d+|(?<=[^\W_])[^\w\s'](?!\w)")


def prompt_problem(reply: Reply, request: Request) -> str | None:
    read = reply.input_tokens or 0
    if (read < _SMALLEST_ODD_CUT and read not in _USUAL_CUTS) or _is_own_choice(request):
        return None
    text = "\n".join(prompt_texts(request))
    if read in _USUAL_CUTS:
        least = max(_least_by_pieces(text), _least_by_information(text))
    elif (estimate := len(text) // CHARACTERS_A_TOKEN) > read:
        # Packing is slow, and prose with a few accents has no need of it.
        packed = _least_by_information(text) if len(text) > 6 * read else 0
        least = max(_least_by_words(text), min(estimate, packed))
    else:
        return None
    is_cut = read < least and read + _cached_tokens(reply.raw) < least
    return _problem(f"only {read}", least) if is_cut else None


def mark_cut_texts(reply: Reply, request: Request) -> None:
    """Put an error in place of each embedding whose text was cut. The batch's other rows keep theirs."""
    read, texts = reply.input_tokens or 0, request.records
    if read < _SMALLEST_CONTEXT or sum(map(len, texts)) <= read * CHARACTERS_A_TOKEN:
        return
    # An embedding model may read a long run of unknown characters as one token, so only words count.
    least = list(map(_least_by_words, texts))
    if sum(least) <= read or _is_own_choice(request) or reply.predictions is None:
        return
    context = _largest_share(least, read)
    if context >= _SMALLEST_CONTEXT:  # otherwise the usage is made up
        for index, tokens in enumerate(least):
            if tokens > context:
                reply.predictions[index] = RowError(_problem(f"at most {context}", tokens))


def prompt_texts(request: Request) -> Iterator[str]:
    """What is sure to reach the model as text."""
    if request.instructions:
        yield request.instructions
    for message in request.messages:
        content = message.get("content") or message.get("output")
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str) and message.get("type") != "reasoning":
                # Chat templates drop the reasoning of earlier turns.
                yield text.rpartition("</think>")[2] if message.get("role") == "assistant" else text


def _is_own_choice(request: Request) -> bool:
    fields = request.parameters | request.extra_body
    return any(fields[name] not in (None, False, "disabled", []) for name in _OWN_CHOICES & fields.keys())


def _cached_tokens(body: Json) -> int:
    """Some servers count these beside the prompt's tokens, and not within them."""

    def within(fields: Any) -> int:
        return sum(
            value if isinstance(value, int) and "cache" in name and "miss" not in name else within(value)
            for name, value in (fields.items() if isinstance(fields, dict) else ())
        )

    return within(body.get("usage")) + within(body.get("timings"))


def _largest_share(least: list[int], total: int) -> int:
    """The most that any text can have had of `total` tokens, if the server cut all at one length."""
    left = len(least)
    for tokens in sorted(least):
        if tokens * left > total:
            break
        total, left = total - tokens, left - 1
    return total // left


def _problem(read: str, least: int) -> str:
    return (
        f"The server cut the input to fit its context size: it read {read} tokens of {least} or more. "
        "Shorten the input, or raise the server's context size (on Ollama, OLLAMA_CONTEXT_LENGTH)."
    )


def _least_by_words(text: str) -> int:
    """Quick, and low enough for a server that only counts words or characters."""
    shapes = b" " + _plain(text).encode().translate(_WORD_SHAPES, delete=b"'_")
    return min(int(shapes.count(b" w") * _MARGIN), len(text) // CHARACTERS_A_TOKEN)


def _least_by_pieces(text: str) -> int:
    """Closer to the truth, for a server that has a tokenizer. No token spans two of these pieces."""
    return int(len(_PIECE.findall(_plain(text))) * _MARGIN)


def _least_by_information(text: str) -> int:
    """For scripts without spaces: a token carries only so many bits. Repetition packs to nearly nothing."""
    if text.isascii():
        return 0
    return len(zlib.compress(text.encode(errors="replace"))) // _PACKED_BYTES_A_TOKEN


def _plain(text: str) -> str:
    return text if text.isascii() else _FOREIGN_NON_LETTERS.sub("", text)
