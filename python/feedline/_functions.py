"""The user's functions and data, as datasets hold them."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from typing import Any


class UserFunction:
    """A function that the core calls. It pickles by value where it has to, so lambdas travel too."""

    __slots__ = ("__weakref__", "function", "indexes", "kept", "name")

    def __init__(self, function: Callable[..., Any], indexes: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"a function is needed here, not {function!r}.")
        self.function = function
        self.indexes = indexes
        # The generators and datasets that it returned and the core still reads, where the collector sees them.
        self.kept: dict[int, object] = {}
        named: Any = function.func if isinstance(function, functools.partial) else function
        self.name = str(getattr(named, "__name__", type(named).__name__))

    def fingerprint(self, cache_directory: str) -> str:
        if self.indexes:
            raise ValueError(
                "a cache on disk cannot tell whether a sequence's items have changed. Name the entry yourself, "
                'as in cache(directory, key="v1"), and change the key when the data does.'
            )
        from ._fingerprint import fingerprint

        return fingerprint(self.function, cache_directory)

    def __reduce__(self) -> tuple[Any, ...]:
        # Whatever `pickle` can find by name is left to it, so that it stays one object with its other uses.
        if _by_value.active or not _is_local(self.function):
            return UserFunction, (self.function, self.indexes)
        import cloudpickle

        _by_value.active = (
            True  # The function may refer to the dataset, and only one pickler sees that cycle.
        )
        try:
            return _unpickle, (cloudpickle.dumps(self.function), self.indexes)
        finally:
            _by_value.active = False


class _ByValue(threading.local):
    active = False


_by_value = _ByValue()


def _is_local(function: Any) -> bool:
    """Whether it is a lambda, or is defined in a function or in the main script, where a name will not find it."""
    if isinstance(function, functools.partial):
        return any(map(_is_local, [function.func, *function.args, *function.keywords.values()]))
    if isinstance(function, types.FunctionType):
        return "<" in function.__qualname__ or function.__module__ == "__main__"
    return "<" in type(getattr(function, "__self__", function)).__qualname__


def _unpickle(pickled: bytes, indexes: bool) -> UserFunction:
    import pickle

    return UserFunction(pickle.loads(pickled), indexes)
