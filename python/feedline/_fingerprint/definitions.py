"""Describes functions, classes and modules: the user's by their code, a library's by name and version."""

import argparse
import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .bytecode import Import, Names
from .libraries import library_version, namespace_version
from .parts import Parts, attributes
from .paths import Paths

_ABSENT = object()
_DYNAMIC_BUILTINS = frozenset({"eval", "exec", "globals", "__import__"})
_DISPATCH_CACHES = ("dispatch_cache", "cache_token")  # of `functools.singledispatch`
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def describe_function(function: FunctionType, paths: Paths) -> Parts:
    # `functools.wraps` overwrites `__module__`, so only the globals tell who wrote the code.
    home = function.__globals__.get("__name__")
    version = namespace_version(function.__globals__)
    code = function.__code__
    names = Names(code)
    variables = attributes(vars(function))
    for name, value in zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    ):
        variables[f"default `{name}`"] = value
    for name, value in (function.__kwdefaults__ or {}).items():
        variables[f"default `{name}`"] = value
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # Lazy annotations capture their class's raw namespace, docstring and line number included.
        if name != "__classdict__" and (home != "functools" or name not in _DISPATCH_CACHES):
            variables.update(_used_parts("captured", name, _contents(cell), names))
    if version is not None:
        # A library's closure or wrapper: its version stands for its globals, but not for what it holds.
        return Parts(("function", home, version), variables, [code])
    for statement in names.imports:
        variables.update(_imported(statement, function, names))
    for name in sorted(names.globals):
        if name == "__file__" and name in function.__globals__:
            # The place counts, since files may be read from there. The source's own time does not.
            paths.add_base(os.path.dirname(function.__globals__[name]))
            variables[f"global `{name}` ({function.__globals__[name]})"] = None
        elif name in function.__globals__:
            variables.update(_used_parts("global", name, function.__globals__[name], names))
        elif name in _DYNAMIC_BUILTINS:
            raise ValueError(f"`{code.co_name}` calls {name}(), which can reach any code or value")
    return Parts(("function", function.__name__), variables, [code], owner=code.co_name)


def describe_class(cls: type) -> Parts:
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:  # written in C
        return Parts(("class", cls.__module__, cls.__qualname__, library_version(cls.__module__)))
    # Reading a class's annotations creates an empty dict of them.
    members = attributes(vars(cls), () if vars(cls).get("__annotations__") else ["__annotations__"])
    facts = "class", cls.__name__, library_version(cls.__module__)
    return Parts(facts, members, [type(cls), *cls.__bases__], owner=cls.__name__)


def describe_module(module: ModuleType) -> Parts:
    if version := namespace_version(vars(module)):
        return Parts(("module", module.__name__, version))
    special = [name for name in vars(module) if name.startswith("__") and name.endswith("__")]
    members = attributes(vars(module), set(special) - {"__getattr__", "__all__", "__version__"})
    return Parts("module", members, owner=module.__name__)


def _contents(cell: Any) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _ABSENT


def _used_parts(scope: str, name: str, whole: object, names: Names) -> Iterator[tuple[str, object]]:
    """Narrows a module or a plain object to the attributes that the code takes from it."""
    if whole is _ABSENT:
        return
    for chain in names.chains(name):
        value, route = whole, name
        for attribute in chain:
            member = _member(value, attribute)
            if member is _ABSENT:
                break
            value, route = member, f"{route}.{attribute}"
        if value is importlib.import_module or value is sys.modules:
            raise ValueError(f"it uses `{route}`, which can reach any module")
        yield f"{scope} `{route}`", value


def _member(value: object, attribute: str) -> object:
    """`value.attribute`, if nothing else of `value` can affect it."""
    if value is sys and attribute == "argv":
        return sys.argv[1:]
    if (value is sys and attribute == "modules") or (value is importlib and attribute == "import_module"):
        return getattr(value, attribute)
    kind: Any = type(value)
    if issubclass(kind, ModuleType):
        return _ABSENT if namespace_version(vars(value)) else getattr(value, attribute, _ABSENT)
    is_plain = kind in (SimpleNamespace, argparse.Namespace) or (
        kind.__getattribute__ is object.__getattribute__
        and not hasattr(kind, "_feedline_fingerprint")
        and not any(library_version(base.__module__) for base in kind.__mro__[:-1])
    )
    if is_plain and inspect.getattr_static(kind, attribute, _ABSENT) is _ABSENT:
        return getattr(value, "__dict__", {}).get(attribute, _ABSENT)
    return _ABSENT


def _imported(statement: Import, function: FunctionType, names: Names) -> Iterator[tuple[str, object]]:
    """What an import in a function's body brings in. The user's modules are imported now, libraries not."""
    try:
        name = importlib.util.resolve_name(statement.module, function.__globals__.get("__package__"))
        top = name.partition(".")[0]
        if top not in ("sys", "importlib") and (version := library_version(top)):
            yield f"import `{name}` ({version})", None
            return
        value: object = importlib.import_module(name)
        if statement.binds_top_package:
            value = sys.modules[top]
        elif statement.member is not None:
            value = getattr(__import__(name, fromlist=[statement.member]), statement.member, _ABSENT)
    except ImportError:
        if any(chain[:1] == ("path",) for chain in names.chains("sys")):
            raise  # the function would find the module, and edits to it would go unseen
        return  # an optional dependency
    yield from _used_parts(f"`{name}`'s import", statement.variable, value, names)
