"""Turning patterns into paths."""

import errno
import glob
import os
from collections.abc import Sequence

from ._arguments import PathLike


def matches(patterns: PathLike | Sequence[PathLike]) -> list[str]:
    """Each pattern's matches, sorted. A path that exists is never a pattern."""
    found: list[str] = []
    for given in [patterns] if isinstance(patterns, str | bytes | os.PathLike) else patterns:
        pattern = os.fsdecode(given)
        paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not paths:
            raise FileNotFoundError(errno.ENOENT, "no file matches", pattern)
        found += paths
    if not found:
        raise ValueError("at least one path or pattern is needed.")
    return found
