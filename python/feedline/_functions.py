"""The user's functions and data, as datasets hold them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class UserFunction:
    """A function that the core calls. It pickles by value where it has to, so lambdas travel too."""

    __slots__ = ("__weakref__", "function", "indexes", "name")

    def __init__(self, function: Callable[..., Any], indexes: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"a function is needed here, not {function!r}.")
        self.function = function
        self.indexes = indexes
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
        import cloudpickle

        return _unpickle, (cloudpickle.dumps(self.function), self.indexes)


def _unpickle(pickled: bytes, indexes: bool) -> UserFunction:
    import pickle

    return UserFunction(pickle.loads(pickled), indexes)
