"""`Dataset.save`: a cache entry under a fresh key, which replaces earlier ones only once it is complete."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator

from . import _core

_PREFIX = "saved-by-feedline-"


def _saves(directory: str) -> dict[str, str]:
    """The name of each saved entry, by its key."""
    entries = json.loads(_core.list_entries(directory)) if os.path.isdir(directory) else []
    return {entry["key"]: entry["name"] for entry in entries if (entry["key"] or "").startswith(_PREFIX)}


@contextlib.contextmanager
def replacing_earlier_saves(directory: str) -> Iterator[str]:
    """Yields the key to build under. After a failure, the earlier save is still the one that loads."""
    key, earlier = _PREFIX + uuid.uuid4().hex[:8], _saves(directory)
    try:
        yield key
    except BaseException:
        if unfinished := _saves(directory).get(key):
            _core.remove_entry(directory, unfinished)
        raise
    for name in earlier.values():
        _core.remove_entry(directory, name)
