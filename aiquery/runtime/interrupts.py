"""Hears Ctrl-C and Jupyter's interrupt, which otherwise reach only the main thread."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from aiquery import forks

_listeners: list[Callable[[], None]] = []


class _Handler:
    def __init__(self, previous: Callable[[int, FrameType | None], Any]) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for listener in list(_listeners):
            listener()
        _disarm_if_unused()  # the last listener may have left from another thread
        self.previous(number, frame)


def listen(listener: Callable[[], None]) -> None:
    """Call the listener on each interrupt, before the handler that was there."""
    if not _listeners and (shell := _ipython()):
        shell.events.register("pre_execute", arm)  # Jupyter puts its own handler back for each cell
    _listeners.append(listener)
    arm()


def stop_listening(listener: Callable[[], None]) -> None:
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)
    _disarm_if_unused()


def _disarm_if_unused() -> None:
    if _listeners:
        return
    if shell := _ipython():
        with contextlib.suppress(ValueError):
            shell.events.unregister("pre_execute", arm)
    handler = signal.getsignal(signal.SIGINT)
    if isinstance(handler, _Handler) and _on_main_thread():
        signal.signal(signal.SIGINT, handler.previous)


def arm() -> None:
    handler = signal.getsignal(signal.SIGINT)
    if _listeners and callable(handler) and not isinstance(handler, _Handler) and _on_main_thread():
        signal.signal(signal.SIGINT, _Handler(handler))


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _ipython() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _forget_the_parents() -> None:
    _listeners.clear()
    _disarm_if_unused()


forks.in_child(_forget_the_parents)
