"""What every dataset can do, apart from making other datasets: be read, measured, saved and pickled."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from . import _arguments, _core, _elsewhere
from ._functions import UserFunction

AUTOTUNE = -1
"""Lets feedline choose a number, wherever tf.data takes its own `AUTOTUNE`."""
INFINITE = -1
"""The cardinality of an endless dataset."""
UNKNOWN = -2
"""The cardinality of a dataset whose length shows only when it is read."""

State = TypeVar("State")


class Options:
    """An operator's `name=` and `element_spec=`."""

    __slots__ = ("element_spec", "name")

    def __init__(self, name: str | None, element_spec: Any = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not {name!r}.")
        self.name, self.element_spec = name, element_spec

    def _native(self) -> _core.Options:
        return _core.Options(self.name, self.element_spec)


def _to_native(argument: Any) -> Any:
    if isinstance(argument, Inputs):
        return [dataset._native() for dataset in argument]
    return argument._native() if hasattr(type(argument), "_native") else argument


def _snapshot(value: Any) -> Any:
    """New dicts and lists around the same arrays, so that the caller may reuse theirs."""
    if type(value) is tuple:
        return tuple(map(_snapshot, value))
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return list(value) if type(value) is list else value


class Inputs(list[Any]):
    """Several datasets or steps, as one argument."""


class _Explaining(type):
    if not TYPE_CHECKING:

        def __getattr__(cls, name):
            raise _elsewhere.missing(name)


class DatasetBase(metaclass=_Explaining):
    """A node of the core, and the call that made it, which is also how it is pickled."""

    _node: _core.Node
    _recipe: tuple[str, tuple[Any, ...]]

    def _make(self, constructor: str, *arguments: Any) -> Self:
        self._node = getattr(_core, constructor)(*map(_to_native, arguments))
        self._recipe = constructor, _snapshot(arguments)
        return self

    def _native(self) -> _core.Node:
        return self._node

    def __getstate__(self) -> tuple[Any, ...]:
        return self._recipe, self._node.epochs, self._node.loaded_state()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (constructor, arguments), epochs, loaded = state
        self._make(constructor, *arguments)._node.restore_epochs(epochs)
        if loaded is not None:
            self.load_state_dict(loaded)

    def _feedline_fingerprint(self, cache_directory: str) -> str:
        return self._node.fingerprint(cache_directory)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "element_spec":  # Let through the AttributeError of a function that it called.
                return object.__getattribute__(self, name)
            raise _elsewhere.missing(name)

    def __iter__(self) -> _core.Iterator:
        """Starts the next epoch."""
        return self._node.iterator(self, None)

    def iterator(self, epoch: int | None = None) -> _core.Iterator:
        """`iter(self)`; or with `epoch`, an iterator over that epoch which leaves the epoch counters alone."""
        return self._node.iterator(self, None if epoch is None else _arguments.epoch(epoch))

    def as_numpy_iterator(self) -> _core.Iterator:
        """The same as `iter(self)`: elements are always NumPy values."""
        return iter(self)

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next one, for every random operator upstream."""
        self._node.set_epoch(_arguments.epoch(epoch))

    def cardinality(self) -> int:
        """The number of elements, `INFINITE` or `UNKNOWN`."""
        return self._node.cardinality()

    def __len__(self) -> int:
        length = self.cardinality()
        if length == INFINITE:
            raise TypeError("an endless dataset has no length. Use take(steps) to give it one.")
        if length == UNKNOWN:
            raise TypeError(
                "this dataset's length is unknown until it has been read. A finished cache() has one."
            )
        return length

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a dataset is not an array, and cannot be an element. Read it with batch(), or join datasets with "
            "flat_map, interleave, concatenate or sample_from_datasets."
        )

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        """One element of the next epoch, where access is random."""
        if isinstance(index, slice):
            raise TypeError("a dataset cannot be sliced. Use skip(), take() or shard().")
        return self._node.element(_arguments.integer("an index", index))

    @property
    def element_spec(self) -> Any:
        """The elements' nest, with a `Spec` for each leaf. Learning it may call a function once."""
        return self._node.element_spec(True)

    def state_dict(self) -> dict[str, Any]:
        """The state of the iterator that was last made or read; before any, that of the next."""
        return self._node.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iterator go on from `state`.

        Raises:
            StateError: If it is from other operators, seeds or lengths.
        """
        self._node.load_state_dict(state)

    def build(self) -> Self:
        """Fills the pipeline's cache now, together with any other process that does, and returns this dataset."""
        self._node.build()
        return self

    def save(self, path: _arguments.PathLike) -> None:
        """Writes the first epoch's elements for `Dataset.load(path)`, in place of those of an earlier `save`."""
        self._node.save(_arguments.local_path("path", path))

    def explain(self) -> str:
        """The plan: a line for each stage, with its length and whether access is random."""
        return self._node.explain()

    def reduce(
        self, initial_state: State, reduce_func: Callable[[State, Any], State], name: str | None = None
    ) -> State:
        """Folds the elements into one value.

        Example:
            >>> int(fl.Dataset.range(5).reduce(0, lambda total, x: total + x))
            10
        """
        if self.cardinality() == INFINITE:
            raise ValueError("an endless dataset cannot be reduced. Use take() first.")
        return functools.reduce(UserFunction(reduce_func).function, self, initial_state)

    def get_single_element(self, name: str | None = None) -> Any:
        """The dataset's only element. Raises `ValueError` if it has none, or more."""
        elements = list(itertools.islice(self, 2))
        if len(elements) != 1:
            raise ValueError(f"the dataset must have one element, but has {'more' if elements else 'none'}.")
        return elements[0]

    def __repr__(self) -> str:
        known = self._node.element_spec(False)
        return self._summary("learnt from the first element" if known is None else repr(known))

    def _summary(self, spec: str) -> str:
        plan = self.explain().replace("\n", "\n  ")
        return f"{type(self).__name__}\n  {plan}\n  element_spec: {spec}"

    def _repr_html_(self) -> str:
        """In a notebook, the spec is worth one call of a function; starting a generator or a build is not."""
        import html

        try:
            text = self._summary(repr(self.element_spec)) if self._node.is_cheap_to_probe() else repr(self)
        except Exception as error:
            text = self._summary(f"unknown ({type(error).__name__}: {error})")
        return f"<pre>{html.escape(text)}</pre>"
