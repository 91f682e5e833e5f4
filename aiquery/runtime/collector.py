"""Makes Python's cycle collector run less often while calls are under way.

A call's objects live for as long as its request, so the collector would walk them again and again, and
find nothing: they are freed by their reference counts. That took a third of the client's time.
"""

import gc
import threading

from aiquery import forks

_ALLOCATIONS_BETWEEN_RUNS = 200_000

_lock = threading.Lock()
_holders = 0
_before = gc.get_threshold()


def relax() -> None:
    global _holders, _before
    with _lock:
        _holders += 1
        if _holders == 1:
            _before = gc.get_threshold()
            if _before[0]:  # 0 means that the user has turned it off
                gc.set_threshold(max(_before[0], _ALLOCATIONS_BETWEEN_RUNS), *_before[1:])


def restore() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if not _holders:
            gc.set_threshold(*_before)


def _forget_the_parents_calls() -> None:
    global _lock, _holders
    if _holders:
        gc.set_threshold(*_before)
    _lock, _holders = threading.Lock(), 0


forks.in_child(_forget_the_parents_calls)
