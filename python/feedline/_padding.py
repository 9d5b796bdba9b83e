"""`padded_shapes` and `padding_values`, matched to the leaves of an element."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._arguments import integer
from ._spec import Spec


class PaddingArguments:
    def __init__(self, shapes: Any, values: Any) -> None:
        self.shapes, self.values = shapes, values

    @classmethod
    def unless_default(cls, shapes: Any, values: Any) -> PaddingArguments | None:
        return None if shapes is None and values is None else cls(shapes, values)

    def __str__(self) -> str:
        given = {"padded_shapes": self.shapes, "padding_values": self.values}
        return ", ".join(f"{name}={_plain(value)!r}" for name, value in given.items() if value is not None)

    def resolve(self, leaves: Any) -> list[tuple[list[int | None], bytes]]:
        """Takes an element's nest with a `[number, spec]` list for each leaf. Gives each leaf's shape and value."""
        shapes = {n: _shape(given, spec) for n, spec, given in _match(leaves, self.shapes, "padded_shapes")}
        values = {n: _value(given, spec) for n, spec, given in _match(leaves, self.values, "padding_values")}
        return [(shapes[number], values[number]) for number in range(len(shapes))]


def _plain(value: Any) -> Any:
    """Without NumPy's types, whose `repr` depends on its version."""
    if isinstance(value, dict):
        return {key: _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _match(leaves: Any, given: Any, name: str) -> Iterator[tuple[int, Spec, Any]]:
    """`None`, a missing key or a single padding value stands for every leaf below it."""
    if isinstance(leaves, list):
        yield leaves[0], leaves[1], given
        return
    items = leaves if isinstance(leaves, dict) else dict(enumerate(leaves))
    if given is None or (name == "padding_values" and not isinstance(given, dict | tuple | list)):
        given = dict.fromkeys(items, given)
    elif isinstance(leaves, tuple) and isinstance(given, tuple | list) and len(given) == len(leaves):
        given = dict(enumerate(given))
    if not isinstance(given, dict) or not given.keys() <= items.keys():
        raise TypeError(
            f"{name} must be nested like the elements, which have {list(items)} where it has {given!r}."
        )
    for key, item in items.items():
        yield from _match(item, given.get(key), name)


def _shape(given: Any, spec: Spec) -> list[int | None]:
    if given is None:
        return []
    dims = [None if dim is None else integer("a padded dimension", dim) for dim in np.ravel(given).tolist()]
    shape = [None if dim == -1 else dim for dim in dims]
    fits = len(shape) == len(spec.shape) and all(
        padded is None or padded >= (known or 0) for padded, known in zip(shape, spec.shape, strict=True)
    )
    if not fits:
        raise ValueError(f"elements of shape {spec.shape} cannot be padded to {tuple(dims)}.")
    return shape


def _value(given: Any, spec: Spec) -> bytes:
    """The value's bytes, or none for zero. It must keep its value in the leaf's dtype, up to a float's rounding."""
    if given is None or not spec.shape:
        return b""
    refusal = TypeError(
        f"{given!r} cannot pad {spec}. Give a single value of that type, or one for each field."
    )
    if isinstance(spec.dtype, type):
        if not isinstance(given, str | bytes):
            raise refusal
        return given.encode() if isinstance(given, str) else given
    value = np.asarray(given)
    if value.ndim or value.dtype.kind in "SUO" or (value.dtype.kind == "c" and spec.dtype.kind != "c"):
        raise refusal
    with np.errstate(all="ignore"):
        cast = value.astype(spec.dtype)
    if spec.dtype.kind in "biu" and cast.item() != value.item():
        raise refusal
    return cast.tobytes() if any(cast.tobytes()) else b""
