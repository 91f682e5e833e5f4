"""Joins Arrow arrays as they come. `concat_arrays` needs them all first, and so twice the memory."""

import itertools
from collections.abc import Iterable

import pyarrow as pa


def joined(pieces: Iterable[pa.Array]) -> pa.Array:
    """One array from at least one piece, all of one type."""
    pieces = iter(pieces)
    start = list(itertools.islice(pieces, 2))
    if len(start) == 1:
        return start[0]
    growing = _Growing(start[0].type)
    while start:
        growing.add(start.pop(0))
    for piece in pieces:
        growing.add(piece)
    return growing.finish()


class _Growing:
    """Text goes into a bytearray, which grows in place. Other values are small, and are joined at the end."""

    def __init__(self, kind: pa.DataType) -> None:
        self._kind = kind
        self._fields = [_Growing(field.type) for field in kind] if pa.types.is_struct(kind) else []
        self._pieces: list[pa.Array] = []
        self._text = bytearray()
        self._offsets = [0]

    def add(self, piece: pa.Array) -> None:
        if self._fields:
            for index, field in enumerate(self._fields):
                field.add(piece.field(index))
            piece = piece.is_null()
        elif self._kind == pa.string():
            _, offsets, text = piece.buffers()
            first, *ends = memoryview(offsets).cast("i")[piece.offset : piece.offset + len(piece) + 1]
            self._offsets += [len(self._text) + end - first for end in ends]
            self._text += memoryview(text or b"")[first : first + self._offsets[-1] - len(self._text)]
            piece = piece.is_valid()
        self._pieces.append(piece)

    def finish(self) -> pa.Array:
        whole = pa.concat_arrays(self._pieces)
        if self._fields:
            fields = [field.finish() for field in self._fields]
            return pa.StructArray.from_arrays(fields, fields=list(self._kind), mask=whole)
        if self._kind == pa.string():
            offsets = pa.array(self._offsets, pa.int32()).buffers()[1]
            buffers = [whole.buffers()[1], offsets, pa.py_buffer(self._text)]
            return pa.Array.from_buffers(self._kind, len(whole), buffers)
        return whole
