"""A forked process has a copy of its parent's objects, but none of its threads, and shares its open files."""

import ctypes
import os
import sys
from collections.abc import Callable


def around(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call these in the parent, at each fork."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after)


def in_child(reset: Callable[[], object]) -> None:
    """Call this first in each forked process."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)


def never_free(inherited: object) -> None:
    """Not even at exit. Its destructors would flush the parent's files, and hang up the parent's connections."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
