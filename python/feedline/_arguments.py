"""Checks on the types of arguments. Their ranges are checked in the core."""

import operator
import os
from typing import Any

import numpy as np

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def integer(name: str, value: Any) -> int:
    """`value` as an int that fits in 64 bits."""
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, unlike {number}.")
    return number


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def integers(name: str, values: Any) -> list[int]:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}.")
    return [integer(f"each of {name}", value) for value in values]


def numbers(name: str, values: Any) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or any(isinstance(v, str | bytes) for v in values):
        raise TypeError(f"{name} must be a list of numbers, not {type(values).__name__}.")
    return [float(value) for value in values]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def optional_flag(name: str, value: Any, default: bool) -> bool:
    return default if value is None else flag(name, value)


def seed(value: Any) -> int:
    """Any integer, as 64 bits; `None` is 0."""
    if value is not None and not hasattr(value, "__index__"):
        raise TypeError(f"seed must be an integer, not {value!r}.")
    return operator.index(value or 0) % 2**64


def epoch(value: Any) -> int:
    number = integer("epoch", value)
    if number < 0:
        raise ValueError(f"epoch must be 0 or more, not {number}.")
    return number


def local_path(name: str, value: Any) -> str:
    """An absolute path, so that it means the same after a `chdir` and in another process."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    path = os.fsdecode(value)
    if "://" in path:
        raise ValueError(f"{name} must be on a local or mounted file system, unlike {path!r}.")
    return os.path.abspath(os.path.expanduser(path))
