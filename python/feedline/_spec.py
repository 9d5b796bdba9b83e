"""The description of one leaf of an element."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._arguments import integer
from ._leaves import dtype_named


def as_dtype(dtype: Any) -> np.dtype[Any] | type[bytes] | type[str]:
    """`bytes`, `str`, or a NumPy dtype in native byte order."""
    if dtype is None:
        raise TypeError("a dtype is needed, such as np.float32, bytes or str.")
    dtype = getattr(dtype, "as_numpy_dtype", dtype)  # TensorFlow's dtypes
    found = dtype_named(dtype) if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    if found.kind in "SUT":
        return bytes if found.kind == "S" else str
    if found.kind == "O":
        raise TypeError("the object dtype does not say what it holds. Use bytes or str.")
    return found if found.isnative else found.newbyteorder("=")


class Spec:
    """The shape and dtype of one leaf.

    Args:
        shape: Its dimensions, with `None` for one that varies.
        dtype: A NumPy dtype, `bytes` or `str`.

    Example:
        >>> fl.Dataset.range(10).batch(4).element_spec
        Spec((None,), int64)
    """

    __module__ = "feedline"
    __slots__ = ("dtype", "shape")
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any] | type[bytes] | type[str]

    def __init__(self, shape: Iterable[int | None], dtype: Any) -> None:
        if isinstance(shape, str) or not np.iterable(shape):
            raise TypeError(f"a shape must be a tuple, such as () or (None, 3), not {shape!r}.")
        self.shape = tuple(None if dim is None else integer("a dimension", dim) for dim in shape)
        if any(dim is not None and dim < 0 for dim in self.shape):
            raise ValueError(f"a dimension must be 0 or more, or None if it varies, unlike in {self.shape}.")
        self.dtype = as_dtype(dtype)

    def _facts(self) -> tuple[tuple[int | None, ...], str]:
        return self.shape, self.dtype.__name__ if isinstance(self.dtype, type) else self.dtype.name

    def __eq__(self, other: object) -> bool:
        return self._facts() == other._facts() if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._facts())

    def __repr__(self) -> str:
        return "Spec({}, {})".format(*self._facts())


def specs_of(dtypes: Any, shapes: Any) -> Any:
    """A nest of specs, from a nest of dtypes and the same nest of shapes."""
    if dtypes is None or shapes is None:
        raise TypeError(
            "output_types and output_shapes go together. Give both, or element_spec=, or none of them."
        )
    if isinstance(dtypes, dict):
        return {key: specs_of(dtype, shapes[key]) for key, dtype in dtypes.items()}
    if isinstance(dtypes, tuple):
        return getattr(dtypes, "_make", tuple)(specs_of(*pair) for pair in zip(dtypes, shapes, strict=True))
    return Spec(shapes, dtypes)
