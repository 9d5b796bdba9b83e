"""Tells installed libraries, which count by version, from the user's code."""

import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import sysconfig
from pathlib import Path
from types import FunctionType
from typing import Any

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))
_OWN_PACKAGE = __name__.partition(".")[0]


def library_version(module_name: object) -> str | None:
    """What stands for the code of this module, or None if it is the user's."""
    if not isinstance(module_name, str) or module_name in ("", "__main__", "__mp_main__"):
        return None
    top = module_name.partition(".")[0]
    if top == _OWN_PACKAGE:  # a library even in an editable install
        return f"{top} {getattr(sys.modules[top], '__version__', '')}"
    version = _installed_version(top, _locations(top))
    if version is None:
        file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""
        if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
            return _binary_digest(file)
    return version


def namespace_version(namespace: dict[str, Any]) -> str | None:
    """The same for a module's globals: a file that was loaded by path may bear a library's name."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    version = library_version(name)
    if version is None or getattr(sys.modules.get(str(name)), "__dict__", None) is namespace:
        return version
    inside = file and (_is_standard(file) or file.startswith(_locations(str(name).partition(".")[0])))
    return version if inside else None


def library_name(value: object) -> tuple[str, str, str] | None:
    """The module, name and version under which a library exports `value`, if one does."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str) and (version := library_version(module))):
        return None
    if isinstance(value, FunctionType) and not namespace_version(value.__globals__):
        return None  # the user's wrapper, patched into the library
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    return (module, name, version) if found is value else None


def _locations(top: str) -> tuple[str, ...]:
    """A top-level module's file or directories, found without importing it."""
    if top in sys.modules:
        namespace = getattr(sys.modules[top], "__dict__", {})
        directories, file = namespace.get("__path__"), namespace.get("__file__")
    elif spec := importlib.util.find_spec(top):
        directories, file = spec.submodule_search_locations, spec.origin if spec.has_location else None
    else:
        return ()
    if file:
        return (os.path.dirname(file) if directories is not None else file,)
    return tuple(directories or ())


@functools.cache
def _installed_version(top: str, locations: tuple[str, ...]) -> str | None:
    if top in sys.stdlib_module_names and all(map(_is_standard, locations)):
        return _PYTHON
    owners = [_owners(top, os.path.dirname(location)) for location in locations]
    return " ".join(sorted(owners)) if owners and all(owners) else None


def _is_standard(location: str) -> bool:
    path = Path(os.path.realpath(location))
    return path.is_relative_to(_STANDARD_LIBRARY) or path.parent.name in ("lib-dynload", "DLLs")


def _owners(top: str, directory: str) -> str:
    """The distributions that put `top` into `directory`. An editable install puts none of its code there."""
    is_site = os.path.basename(directory) in ("site-packages", "dist-packages")
    owners = []
    for distribution in importlib.metadata.distributions(path=[directory]):
        record = "\n" + (distribution.read_text("RECORD") or "")
        is_recorded = f"\n{top}/" in record or f"\n{top}." in record
        # System package managers drop the record.
        if is_recorded or (is_site and top in (distribution.read_text("top_level.txt") or "").split()):
            owners.append(f"{distribution.name} {distribution.version}")
            if distribution.read_text("direct_url.json"):
                # Installed from a folder or a repository, where code changes under one version.
                files = sorted(line for line in record.splitlines() if line.startswith(top) and "=" in line)
                owners.append(hashlib.sha256(repr(files).encode()).hexdigest())
    return " ".join(sorted(owners))


@functools.cache  # an extension module is never loaded twice
def _binary_digest(file: str) -> str:
    with open(file, "rb") as binary:
        return hashlib.file_digest(binary, "sha256").hexdigest()
