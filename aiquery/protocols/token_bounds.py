"""The fewest tokens that a text can have, whatever the tokenizer."""

import re
import zlib

CHARACTERS_A_TOKEN = 4
"""What a server without a tokenizer goes by."""

_MARGIN = 0.9
_PACKED_BYTES_A_TOKEN = 5
# Vowel signs are among these, so they must not part a word.
_FOREIGN_NON_LETTERS = re.compile(r"[^\x00-\x7f\w]+")
_WORD_SHAPES = bytes(ord("w" if chr(byte).isalnum() or byte > 127 else " ") for byte in range(256))
# A word, a number, or the punctuation after one, unless it can join the next word as in `.com`.
_PIECE = re.compile(r"[^\W\d_]+(?:['_][^\W\d_]+)*|\d+|(?<=[^\W_])[^\w\s'](?!\w)")


def by_words(text: str) -> int:
    """Quick, and low enough for a server that only counts words or characters."""
    shapes = b" " + _plain(text).encode().translate(_WORD_SHAPES, delete=b"'_")
    return min(int(shapes.count(b" w") * _MARGIN), len(text) // CHARACTERS_A_TOKEN)


def by_pieces(text: str) -> int:
    """Closer to the truth, for a server that has a tokenizer. No token spans two of these pieces."""
    return int(len(_PIECE.findall(_plain(text))) * _MARGIN)


def by_information(text: str) -> int:
    """For scripts without spaces: a token carries only so many bits. Repetition packs to nearly nothing."""
    if text.isascii():
        return 0
    return len(zlib.compress(text.encode(errors="replace"))) // _PACKED_BYTES_A_TOKEN


def _plain(text: str) -> str:
    return text if text.isascii() else _FOREIGN_NON_LETTERS.sub("", text)
