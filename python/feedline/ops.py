"""Native steps for `Dataset.map`. They run in Rust, on the pool, and never hold the GIL.

Example:
    >>> pixels = fl.Dataset.from_tensor_slices(np.full((4, 2, 3), 255, np.uint8))
    >>> steps = [fl.ops.normalize(0.5, 0.5, scale=1 / 255), fl.ops.transpose((1, 0))]
    >>> pixels.map(steps).element_spec
    Spec((3, 2), float32)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _core
from ._arguments import integer, integers, numbers

__all__ = ["Step", "cast", "decode_raw", "normalize", "one_hot", "reshape", "transpose"]


class Step:
    """A native step, made by one of this module's functions. Pass it, or a list of them, to `Dataset.map`."""

    def __init__(self, constructor: str, *arguments: Any) -> None:
        self._recipe = constructor, *arguments
        self._step: _core.NativeStep = getattr(_core.NativeStep, constructor)(*arguments)

    def _native(self) -> _core.NativeStep:
        return self._step

    def __repr__(self) -> str:
        return str(self._step)

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, self._recipe


def cast(dtype: Any) -> Step:
    """Converts bools, integers and floats as `astype` does. A float beyond an integer type's range saturates."""
    return Step("cast", dtype)


def decode_raw(dtype: Any) -> Step:
    """Reads `bytes` as a vector of little-endian values."""
    if isinstance(dtype, str | np.dtype) and dtype != "bfloat16" and not np.dtype(dtype).isnative:
        raise ValueError(f"decode_raw reads little-endian values, not {dtype}. Use np.frombuffer in a map.")
    return Step("decode_raw", dtype)


def one_hot(depth: int, dtype: Any = np.float32) -> Step:
    """Adds a last axis of `depth`, which is 1 at each label. A label outside `range(depth)` is a `DataError`."""
    return Step("one_hot", integer("depth", depth), dtype)


def reshape(shape: int | Sequence[int]) -> Step:
    """Gives the values another shape, in which one dimension may be -1."""
    return Step("reshape", integers("shape", shape if np.iterable(shape) else [shape]))


def transpose(axes: Sequence[int]) -> Step:
    """Reorders the axes: `(2, 0, 1)` puts an image's channels first."""
    return Step("transpose", integers("axes", axes))


def normalize(mean: float | Sequence[float], std: float | Sequence[float], *, scale: float = 1.0) -> Step:
    """`(x * scale - mean) / std` in float32, with one `mean` and `std` for all or for each of the last axis."""
    return Step("normalize", numbers("mean", np.atleast_1d(mean)), numbers("std", np.atleast_1d(std)), scale)
