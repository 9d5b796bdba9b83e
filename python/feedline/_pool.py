"""Thread pools that datasets can share."""

import threading
from typing import Any

from . import _core
from ._arguments import integer


class ThreadPool:
    """Threads for `Dataset.with_thread_pool`. They start on first use, and end with the pool.

    Args:
        num_threads: How many there are.
        name: What they are called, with a number appended, in `threading` and in profilers.
    """

    __module__ = "feedline"

    def __init__(self, num_threads: int, name: str | None = None) -> None:
        self.num_threads = integer("num_threads", num_threads)
        self.name = "feedline-pool" if name is None else name
        self._pool = _core.Pool(self.num_threads, self.name)

    def _native(self) -> _core.Pool:
        return self._pool

    def __repr__(self) -> str:
        return f"ThreadPool({self.num_threads}, name={self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, (self.num_threads, self.name)


def enter_thread(name: str) -> None:
    """Called on a pool thread before its first function."""
    threading.current_thread().name = name


def leave_thread() -> None:
    """Before 3.13, `threading` would list a thread that it did not start for ever."""
    getattr(threading, "_active", {}).pop(threading.get_ident(), None)
