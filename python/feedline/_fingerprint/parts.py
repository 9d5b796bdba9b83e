"""The one form in which every kind of value is described."""

import enum
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

ASK_FOR_KEY = "Name the entry with cache(..., key=...), and change the key whenever the results would change."


class Role(enum.Enum):
    """What a value's items are, which decides whether a string among them can name a directory."""

    DATA = enum.auto()
    CONSTANTS = enum.auto()
    SETTINGS = enum.auto()  # names, then as many values
    MEMBERS = enum.auto()  # in no order


class Parts(NamedTuple):
    """One level of a value. Values are equal if their facts, variables and items are."""

    facts: object  # plain data that `marshal` can write
    variables: Mapping[str, object] = {}  # keyed by how an error message calls them
    items: Collection[object] = ()
    role: Role = Role.DATA
    owner: str = ""  # the function or class at which an error message stops


# Documentation, source positions, and caches that fill with use.
_BOOKKEEPING = frozenset({
    "__doc__", "__module__", "__qualname__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__",
    "__annotations_cache__", "_abc_impl", "_clear_cache", "_method_cache", "_value2member_map_", "_inverted_",
    "__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__",
    "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__classdictcell__",
})  # fmt: skip


def attributes(namespace: Mapping[Any, object], without: Collection[str] = ()) -> dict[str, object]:
    """The entries of a `__dict__` that can affect a result, as variables."""
    return {
        f"attribute `{name}`": value
        for name, value in list(namespace.items())
        if name not in _BOOKKEEPING and name not in without
    }
