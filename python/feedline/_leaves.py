"""Conversions that the extension asks for, when a value is not already a plain array or scalar."""

from __future__ import annotations

import collections
import functools
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            bfloat16: type[np.generic] = importlib.import_module("ml_dtypes").bfloat16
            return np.dtype(bfloat16)
        except ImportError as error:
            raise ImportError("NumPy needs the ml_dtypes package for bfloat16. Install it.") from error
    return np.dtype(object if name in ("bytes", "str") else name)


def tuple_class(module: str, name: str, fields: Sequence[str]) -> type:
    """The named tuple that a cache was written with, if it has been imported, or else one like it."""
    found = functools.reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    if isinstance(found, type) and list(getattr(found, "_fields", ())) == list(fields):
        return found
    return _stand_in(name.rpartition(".")[2], tuple(fields))


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the module."""
    found = getattr(sys.modules.get(module), name, None)
    return isinstance(found, type) and isinstance(value, found)


def to_array(value: Any) -> np.ndarray[Any, Any] | dict[Any, Any]:
    """A C-contiguous array in native byte order, with strings as objects; or the dict that `value` is like."""
    if isinstance(value, Mapping):
        return dict(value)
    # One array would cast the columns to one type.
    if _is_instance(value, "pandas", "DataFrame") and len(set(value.dtypes)) > 1:
        return {name: value[name] for name in value.columns}
    array = _view(value)
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in "SUT":
        # NumPy's own string types would drop trailing NULs, and turn numbers among strings into text.
        array = np.array(value, dtype=object)
    if array.dtype.kind == "O":
        return _strings(array)
    return np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def _view(value: Any) -> np.ndarray[Any, Any]:
    if _is_instance(value, "torch", "Tensor"):
        tensor, torch = value.detach().resolve_conj(), sys.modules["torch"]
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16)).view(dtype_named("bfloat16"))
        return np.asarray(tensor)
    if _is_instance(value, "numpy.ma", "MaskedArray") and value.mask.any():
        raise TypeError(
            "a masked array would lose its mask. Pass its .filled(value), and its .mask if needed."
        )
    if isinstance(value, bytearray):
        return np.array(bytes(value), dtype=object)
    if isinstance(value, list) and value and isinstance(value[0], str | bytes):
        # Left to itself, NumPy would first pad every string to the longest.
        return np.array(value, dtype=object)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"a list must be rectangular to become an array ({error}) For separate leaves, use a tuple; "
            "for a dataset of rows of different lengths, use Dataset.from_sequence(rows)."
        ) from None


def _strings(objects: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    first = objects.flat[0] if objects.size else ""
    if isinstance(first, str | bytes):
        return objects
    if isinstance(first, os.PathLike):
        return np.array([os.fspath(path) for path in objects.flat], dtype=object).reshape(objects.shape)
    if objects.ndim and isinstance(first, int | float) and abs(first) < 2**63:
        raise TypeError(
            "an array or list mixes types, or holds its numbers as objects. Give it one dtype with astype."
        )
    hint = (
        "For a list of rows, use Dataset.from_sequence(rows)."
        if objects.ndim and isinstance(first, Mapping | list | np.ndarray)
        else "Use arrays, numbers of up to 64 bits, bytes or str, in tuples and dicts."
    )
    raise TypeError(f"a value of type {type(first).__name__} cannot be part of an element. {hint}")
