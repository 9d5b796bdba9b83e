"""feedline: a fast, exactly resumable data loader for machine learning."""

import atexit
import contextlib
import os
import threading
import warnings

from . import _core, ops
from ._base import AUTOTUNE, INFINITE, UNKNOWN
from ._core import Iterator
from ._dataset import BatchDataset, CacheDataset, Dataset, RepeatDataset, ShardDataset, ThreadPoolDataset
from ._errors import CacheError, DataError, FeedlineError, StateError
from ._pool import ThreadPool
from ._spec import Spec

__version__: str = _core.VERSION
__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "BatchDataset",
    "CacheDataset",
    "CacheError",
    "DataError",
    "Dataset",
    "FeedlineError",
    "Iterator",
    "RepeatDataset",
    "ShardDataset",
    "Spec",
    "StateError",
    "ThreadPool",
    "ThreadPoolDataset",
    "ops",
]

atexit.register(_core.shut_down)
with contextlib.suppress(RuntimeError):  # Imported during exit.
    # A child of `multiprocessing` skips `atexit`, and runs only these.
    threading._register_atexit(_core.flush_caches)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_core.after_fork)

if _core.DEBUG_BUILD:
    warnings.warn(
        "this is a debug build of feedline, which is many times slower. Build it with --release.",
        RuntimeWarning,
        stacklevel=2,
    )
