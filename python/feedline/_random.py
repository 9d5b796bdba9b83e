"""The generator that `random_map` passes, which the extension seeds in place for each element."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from ._errors import FeedlineError

_STATE_WORDS = 5  # SFC64's four words, then its flag and value for a spare 32 bits


class _SeededInPlace(ISpawnableSeedSequence):
    """Spawns from the element's own state, so that `rng.spawn` is as reproducible as `rng`."""

    bits: np.random.SFC64

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray[Any, Any]:
        return np.arange(1, n_words + 1, dtype=dtype)

    def spawn(self, n_children: int) -> list[Any]:
        return np.random.SeedSequence(self.bits.random_raw(4).tolist()).spawn(n_children)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.random.SeedSequence, (self.bits.state["state"]["state"].tolist(),)


def reseedable() -> tuple[list[Any], np.ndarray[Any, Any]]:
    """A generator with the objects behind it, and a view of its state that is valid for as long as they live."""
    seeds = _SeededInPlace()
    bits = seeds.bits = np.random.SFC64(seeds)  # type: ignore[arg-type]
    address = _capsule_pointer(bits.capsule, b"BitGenerator")
    words = (ctypes.c_uint64 * _STATE_WORDS).from_address(ctypes.c_size_t.from_address(address).value)
    if words[:] != [*bits.state["state"]["state"].tolist(), 0]:
        raise FeedlineError(f"NumPy {np.__version__} lays out its generators in a new way. Upgrade feedline.")
    return [np.random.Generator(bits), bits, seeds], np.asarray(words)


# The capsule holds a `bitgen_t`, whose first member points to the state.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
