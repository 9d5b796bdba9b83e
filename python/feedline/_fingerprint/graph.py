"""Walks everything that a value refers to, without recursion, and reduces it to one digest."""

import marshal
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from .parts import ASK_FOR_KEY, Role
from .paths import Paths
from .values import describe

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAX_INLINE_ROW = 16
_MAX_DEPTH = 1_000_000  # stops a `__reduce__` that makes up new objects for ever
_MAX_ROUNDS = 12


@dataclass(slots=True, eq=False)
class _Node:
    value: object  # held, so that no other object takes its id
    parent: "_Node | None"
    reached_as: str
    children: list["_Node"]
    owner: str = ""
    ordered: bool = True
    digest: bytes = b""
    settled: bool = False  # no cycle can be reached from it, and its digest is final

    def digest_with_children(self) -> bytes:
        digests = [child.digest for child in self.children]
        return sha256(self.digest + b"".join(digests if self.ordered else sorted(digests))).digest()


class Graph:
    """The objects that `root` refers to. Tells `paths` of each string that it meets."""

    def __init__(self, root: object, paths: Paths, cache_directory: str) -> None:
        self._paths = paths
        self._cache_directory = cache_directory
        self._sentinels = 0
        self._root = _Node(root, None, "the function", [])
        self._nodes = {id(root): self._root}
        stack = [self._visit(self._root)]
        while stack:
            child = next(stack[-1], None)
            if child is None:
                stack.pop()
            elif len(stack) < _MAX_DEPTH:
                stack.append(self._visit(child))
            else:
                raise _refusal(child, f"it is nested more than {_MAX_DEPTH:,} levels deep")

    def digest(self) -> bytes:
        """Depends neither on which equal objects are identical, nor on the order of the walk."""
        # A cycle has no bottom to start from. Its nodes take in their children's digests in rounds, until
        # a round tells no more of them apart: the set of digests then describes the whole graph.
        cyclic = [node for node in self._nodes.values() if not node.settled]
        distinct = {node.digest for node in cyclic}
        for _ in range(_MAX_ROUNDS):
            digests = [node.digest_with_children() for node in cyclic]
            for node, digest in zip(cyclic, digests, strict=True):
                node.digest = digest
            count, distinct = len(distinct), set(digests)
            if len(distinct) == count:
                return self._root.digest + b"".join(sorted(distinct))
        # A long chain of alike nodes would need a round per link, so spell its edges out.
        numbers = {node: number for number, node in enumerate(cyclic)}
        return _encode([(node.digest, [numbers.get(child) for child in node.children]) for node in cyclic])

    def _visit(self, node: _Node) -> Iterator[_Node]:
        """Yields each child that is new, to be visited before this one goes on."""
        try:
            children = self._expand(node)
        except MemoryError:
            raise
        except Exception as error:
            raise _refusal(node, str(error) or type(error).__name__) from error
        for reached_as, value in children:
            child = self._nodes.get(id(value))
            if child is None:
                child = self._nodes[id(value)] = _Node(value, node, reached_as, [])
                yield child
            node.children.append(child)
        if all(child.settled for child in node.children):
            node.digest, node.settled = node.digest_with_children(), True

    def _expand(self, node: _Node) -> list[tuple[str, object]]:
        """Digests the node's own plain data, and returns the rest."""
        if type(node.value) is object:  # a sentinel is nothing but its identity
            self._sentinels += 1
            node.digest = sha256(_encode(self._sentinels)).digest()
            return []
        parts = describe(node.value, self._paths, self._cache_directory)
        node.owner, node.ordered = parts.owner, parts.role is not Role.MEMBERS
        children: list[tuple[str, object]] = []
        variables = [self._inline(value, name, children) for name, value in parts.variables.items()]
        self._paths.add_variables(variables)
        items: list[Any] = list(parts.items)
        if not _ATOMS.issuperset(map(type, items)):
            items = [self._inline(item, "an item", children) for item in items]
        self._paths.add_data(items)
        if parts.role is Role.CONSTANTS:
            self._paths.add_constants(items)
        elif parts.role is Role.SETTINGS:
            self._paths.add_variables(items[len(items) // 2 :])
        elif parts.role is Role.MEMBERS:
            items = sorted(map(_encode, items))
        node.digest = sha256(_encode((parts.facts, list(parts.variables), variables, items))).digest()
        return children

    def _inline(self, value: Any, reached_as: str, children: list[tuple[str, object]]) -> object:
        """`value` if it is too simple to be worth a node, or else a placeholder for a new child."""
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind in (tuple, list) and len(value) <= _MAX_INLINE_ROW and _ATOMS.issuperset(map(type, value)):
            self._paths.add_data(value)
            return value
        children.append((reached_as, value))
        return ...


def _encode(data: Any) -> bytes:
    # Later versions record interning and shared references.
    return marshal.dumps(data, 2)


def _refusal(node: _Node, reason: str) -> ValueError:
    kind = type(node.value)
    steps = [node.reached_as]
    while node.parent is not None:
        node = node.parent
        steps.append(f"`{node.owner}`" if node.owner else node.reached_as)
        if node.owner:
            break
    route = " of ".join(steps if len(steps) <= 8 else [*steps[:4], "...", *steps[-3:]])
    kind_name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    reason = reason.removesuffix(ASK_FOR_KEY).rstrip(". ")  # a captured dataset has asked already
    return ValueError(f"cannot fingerprint {route}, a {kind_name}: {reason}. {ASK_FOR_KEY}")
