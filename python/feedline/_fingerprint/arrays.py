"""Describes arrays and tensors by their contents, whatever their layout in memory."""

import hashlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .parts import Parts

_CHUNK_BYTES = 1 << 22


def describe_array(array: NDArray[Any]) -> Parts:
    facts = "array", repr(array.dtype), array.shape
    if array.dtype.names:  # the padding between fields holds arbitrary bytes
        return Parts(facts, items=[array[name] for name in array.dtype.names])
    if array.dtype.hasobject or array.dtype.kind in "SU":  # strings may name files
        return Parts(facts, items=array.ravel().tolist())
    digest = hashlib.sha256()
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, _CHUNK_BYTES // max(1, array.itemsize))
    for start in range(0, array.size, step):
        digest.update(flat[start : start + step].view(np.uint8).data)
    return Parts((facts, digest.digest()))


def describe_tensor(tensor: Any) -> Parts:
    """Leaves out the device's number, so that every rank agrees."""
    torch = sys.modules["torch"]
    facts = "tensor", str(tensor.dtype), str(tensor.layout), tensor.device.type, tuple(tensor.shape)
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        return Parts(facts, items=[tensor.int_repr(), tensor.dequantize()])
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce()
        return Parts(facts, items=[tensor.indices(), tensor.values()])
    # As bytes, since NumPy lacks some of torch's types. A last axis of its own makes any stride viewable.
    raw = tensor.resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8)
    return Parts((facts, describe_array(raw.numpy()).facts))
