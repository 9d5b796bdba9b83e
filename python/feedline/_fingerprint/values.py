"""Describes one level of any value."""

import copyreg
import enum
import functools
import gc
import logging
import os
import pathlib
import struct
import sys
import threading
import types
import weakref
from contextvars import ContextVar
from typing import Any

import numpy as np

from .arrays import describe_array, describe_tensor
from .bytecode import describe_code
from .definitions import describe_class, describe_function, describe_module
from .libraries import library_name, library_version
from .parts import Parts, Role, attributes
from .paths import Paths

_INERT_TYPES = (
    logging.Logger,
    logging.LoggerAdapter,
    logging.Handler,
    type(os.environ),
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Semaphore,
)
# By package and class name, since these libraries must not be imported.
_INERT_NAMES = frozenset(
    {"tqdm.tqdm", "rich.Progress", "rich.Console", "loguru.Logger", "multiprocessing.SemLock"}
)
_SLOT_TYPES = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_NEW_OBJECT = vars(copyreg)["__newobj__"]
_describing_themselves: ContextVar[tuple[int, ...]] = ContextVar("describing_themselves", default=())


def describe(value: Any, paths: Paths, cache_directory: str) -> Parts:
    """Raises whatever keeps `value` from being described."""
    kind = type(value)
    if kind in (tuple, list) or kind in _DICT_VIEWS:
        return Parts(kind.__name__, items=value)
    if kind in (set, frozenset):
        return Parts(kind.__name__, items=value, role=Role.MEMBERS)
    if kind in (dict, types.MappingProxyType):
        role = Role.SETTINGS if {str}.issuperset(map(type, value)) else Role.DATA
        return Parts(kind.__name__, items=[*value, *value.values()], role=role)
    if kind is types.CodeType:
        return describe_code(value)
    if hasattr(kind, "_feedline_fingerprint"):
        return Parts(("described", _own_fingerprint(value, cache_directory)))
    if _is_inert(value):
        return Parts("inert")
    if issubclass(kind, types.ModuleType):
        return describe_module(value)
    if callable(value) and (name := library_name(value)):
        return Parts(("library", name))
    if kind is types.FunctionType:
        return describe_function(value, paths)
    if issubclass(kind, type):
        return describe_class(value)
    if issubclass(kind, os.PathLike):
        paths.add_variables([os.fspath(value)])
    return _describe_method(value) or _describe_special(value) or _describe_state(value)


def _own_fingerprint(value: Any, cache_directory: str) -> str:
    active = _describing_themselves.get()
    if id(value) in active:
        raise ValueError("one of its own functions refers to it")
    token = _describing_themselves.set((*active, id(value)))
    try:
        return str(value._feedline_fingerprint(cache_directory))
    finally:
        _describing_themselves.reset(token)


@functools.lru_cache(maxsize=256)
def _base_names(kind: type) -> frozenset[str]:
    return frozenset(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def _is_inert(value: Any) -> bool:
    """Whether `value` only reports or synchronises, or is the environment, which is left out on purpose."""
    kind: type = type(value)
    return (
        not _INERT_NAMES.isdisjoint(_base_names(kind))
        or issubclass(kind, _INERT_TYPES)
        or any(value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    )


def _describe_method(value: Any) -> Parts | None:
    kind = type(value)
    if kind in _SLOT_TYPES:
        return Parts(("slot", value.__name__), items=[value.__objclass__])
    if kind not in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return None
    name = getattr(value, "__name__", "")
    for module in ("random", "numpy.random"):
        # `from random import random` binds a global generator, which each process seeds anew.
        if getattr(sys.modules.get(module), name, None) is value:
            return Parts(("library", module, name, library_version(module)))
    if kind is types.MethodType:
        return Parts("method", {"`self`": value.__self__}, [value.__func__])
    if version := library_version(getattr(value, "__module__", None)):
        return Parts(("library", value.__module__, value.__qualname__, version))
    return Parts(("method", value.__qualname__), {"`self`": value.__self__})


def _describe_special(value: Any) -> Parts | None:
    """Values whose pickle is missing, incomplete, or different from run to run."""
    kind: type = type(value)
    bases = _base_names(kind)
    contents: Parts | list[object]
    without: tuple[str, ...] = ()
    if issubclass(kind, enum.Enum):
        contents = []
    elif issubclass(kind, np.ndarray | np.generic):
        contents = describe_array(np.asarray(value))
        without = ("_mmap", "filename", "offset", "mode") if issubclass(kind, np.memmap) else ()
    elif "torch.Tensor" in bases:
        contents = describe_tensor(value)
    elif "pandas.ArrowStringArray" in bases:  # as strings, which may name files
        return Parts(("strings", repr(value.dtype)), {"the class": kind}, value.tolist())
    elif "pandas.NDArrayBacked" in bases:
        return Parts("backed", items=[kind, value._ndarray, value.dtype, getattr(value, "freq", None)])
    elif "pydantic.Decorator" in bases:
        contents, without = [], ("cls_ref",)  # holds an address
    elif "numba.Dispatcher" in bases:
        return Parts("compiled", items=[kind, value.py_func, value.targetoptions, value.locals])
    elif issubclass(kind, np.vectorize):
        contents, without = [], ("_ufunc", "_doc")
    elif kind is np.ufunc and value.__name__.endswith("(vectorized)"):
        return Parts(("ufunc", value.nin, value.nout), items=gc.get_referents(value))  # its function
    elif issubclass(kind, functools.partial):
        arguments = {
            f"argument `{name}`": item for name, item in [*enumerate(value.args), *value.keywords.items()]
        }
        contents = Parts("partial", arguments, [value.func])
    elif issubclass(kind, property):
        contents = [value.fget, value.fset, value.fdel]
    elif issubclass(kind, staticmethod | classmethod):
        contents = [value.__func__]
    elif issubclass(kind, set | frozenset):
        contents = [frozenset(value)]
    elif issubclass(kind, weakref.ref):
        contents = [value()]
    elif issubclass(kind, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
        return Parts(("path", kind.__name__, str(value)))
    elif kind is struct.Struct:
        contents = [value.format]
    elif kind is memoryview:
        contents = [np.asarray(value)]
    else:
        return None
    parts = contents if isinstance(contents, Parts) else Parts("wrapper", items=contents)
    variables = {**parts.variables, **_own_attributes(value, without), "the class": kind}
    return parts._replace(variables=variables)


def _describe_state(value: Any) -> Parts:
    """Any other object counts as what pickle would rebuild it from."""
    kind: Any = type(value)
    reducer = copyreg.dispatch_table.get(kind)
    recipe: Any = reducer(value) if reducer else kind.__reduce_ex__(value, 4)
    if isinstance(recipe, str):  # pickled by name, as an `lru_cache` is: the name alone would hide edits
        version = library_version(getattr(value, "__module__", None))
        return Parts(("named", recipe, version), _own_attributes(value), [kind])
    build, arguments, state, list_items, dict_items, set_state = (*recipe, None, None, None, None)[:6]
    variables = {}
    if type(state) is dict and {str}.issuperset(map(type, state)):
        variables, state = attributes(state, _lazy_attributes(kind)), None
    elif type(state) is tuple and kind.__getstate__ is object.__getstate__ and build is _NEW_OBJECT:
        variables, state = _own_attributes(value), None
    contents = [list(list_items or ()), dict(dict_items or ())]
    return Parts("object", variables, [kind, build, arguments, state, set_state, *contents])


def _own_attributes(value: object, without: tuple[str, ...] = ()) -> dict[str, object]:
    state: Any = object.__getstate__(value)
    namespace, slots = state if type(state) is tuple else (state, {})
    kind: type = type(value)
    return attributes({**(namespace or {}), **slots}, (*without, *_lazy_attributes(kind)))


@functools.lru_cache(maxsize=256)
def _lazy_attributes(kind: type) -> list[str]:
    """A cached property's code counts, with the class; whether it has run yet does not."""
    if kind.__module__.partition(".")[0] == "pandas":
        return ["_cache", "_readonly"]
    members = {name: member for base in reversed(kind.__mro__[:-1]) for name, member in vars(base).items()}
    return [name for name, member in members.items() if type(member) is functools.cached_property]
