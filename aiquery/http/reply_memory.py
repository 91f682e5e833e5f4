"""Bounds the bytes of all the replies that are being read at once."""

import asyncio

_LARGEST_REPLIES_AT_ONCE = 4
# This much of a reply is never held up, so that ordinary ones do not wait behind a huge one.
_FREE_PART_OF_THE_LARGEST = 1 / 64


class ReplyMemory:
    """When it is full, one reader at a time goes on to its end. So readers never wait for each other in a ring."""

    def __init__(self, max_reply_bytes: int) -> None:
        self.max_reply_bytes = max_reply_bytes
        self._free_part = int(max_reply_bytes * _FREE_PART_OF_THE_LARGEST)
        self._left = _LARGEST_REPLIES_AT_ONCE * max_reply_bytes
        self._held: dict[object, int] = {}
        self._overdrawn_by: object = None
        self._released = asyncio.Event()

    async def grow(self, reader: object, size: int) -> None:
        """Count that the reader now has `size` bytes, and return when it may read more."""
        if size <= self._free_part:
            return
        self._left -= size - self._held.get(reader, 0)
        self._held[reader] = size
        while self._left < 0 and self._overdrawn_by not in (None, reader):
            self._released.clear()
            await self._released.wait()
        if self._left < 0:
            self._overdrawn_by = reader

    def release(self, reader: object) -> None:
        if reader in self._held:
            self._left += self._held.pop(reader)
            if self._overdrawn_by is reader:
                self._overdrawn_by = None
            self._released.set()
