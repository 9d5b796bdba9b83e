"""Fingerprints of the user's functions, which decide whether a disk cache is reused.

A stale hit is the worst outcome, a needless miss the second, and a needless refusal the third.
"""

import hashlib

from .graph import Graph
from .paths import Paths


def fingerprint(function: object, cache_directory: str) -> str:
    """A hex digest of `function`, and of the code, values and files that it refers to.

    Raises:
        ValueError: If it refers to something that cannot be fingerprinted.
    """
    paths = Paths(cache_directory)
    graph = Graph(function, paths, cache_directory)
    return hashlib.sha256(graph.digest() + paths.digest()).hexdigest()
