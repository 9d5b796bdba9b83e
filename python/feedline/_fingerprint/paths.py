"""Finds the files that captured strings name, and digests their sizes and times."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from .parts import ASK_FOR_KEY

_MAX_FILES = 5_000_000
_MAX_PATH_LENGTH = 4096
_SYSTEM_FOLDERS = (
    "/tmp", "/var", "/var/tmp", "/dev", "/dev/shm", "/proc", "/sys", "/run", "/etc", "/usr", "/usr/bin",
    "/usr/lib", "/usr/local", "/usr/share", "/bin", "/sbin", "/lib", "/opt", "/home", "/Users",
)  # fmt: skip
_KERNEL_FILES = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")  # their times mean nothing
_SKIPPED_DIRECTORIES = ("__pycache__", "fp-", "key-")


class Paths:
    """Collects strings during the walk, and looks each up once at the end."""

    def __init__(self, cache_directory: str) -> None:
        self._data: set[str] = set()
        self._variables: set[str] = set()  # here a bare word can name a directory
        self._constants: set[str] = set()
        self._bases = {""}  # directories that are not walked, but that constants may be joined to
        self._entries_walked = 0
        # Their contents change for reasons that have nothing to do with the function.
        here = [Path(os.path.realpath(path)) for path in (os.curdir, cache_directory)]
        system = [*_SYSTEM_FOLDERS, tempfile.gettempdir(), os.path.expanduser("~")]
        self._busy = {str(folder) for path in here for folder in (path, *path.parents)}
        self._busy.update(map(os.path.realpath, system))

    def add_data(self, values: Iterable[object]) -> None:
        self._data.update(_strings(values))

    def add_variables(self, values: Iterable[object]) -> None:
        self._variables.update(_strings(values))

    def add_constants(self, values: Iterable[object]) -> None:
        self._constants.update(_strings(values))

    def add_base(self, directory: str) -> None:
        self._bases.add(directory)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for fact in self._facts():
            digest.update(ascii(fact).encode())
        return digest.digest()

    def _facts(self) -> Iterator[tuple[object, ...]]:
        for name in _plausible(self._data | self._variables):
            is_clear = name in self._variables or os.sep in name
            if (yield from self._look_up(name, is_clear)) and is_clear and name.strip(os.sep):
                self._bases.add(name)
        # Finds the file in `ROOT / "data" / "vocab.txt"` where ROOT itself is not walked.
        words = sorted(word for word in self._constants if word.strip("./") or word == os.pardir)
        pending, seen = sorted(self._bases), set()
        while pending:
            base = pending.pop()
            if (real_base := os.path.realpath(os.path.expanduser(base))) not in seen:
                seen.add(real_base)
                for word in words:
                    name = os.path.join(base, word.lstrip(os.sep)) if base else word
                    if (yield from self._look_up(name, bool(base) and os.sep in word)):
                        pending.append(name)

    def _look_up(self, name: str, walk: bool) -> Generator[tuple[object, ...], None, bool]:
        """Yields the facts of a file or directory. Returns whether it is a directory that was not walked."""
        path = os.path.expanduser(name) if name.startswith("~" + os.sep) else name
        status = _status(path)
        if status is None or path.startswith(_KERNEL_FILES):
            return False
        if stat.S_ISREG(status.st_mode):
            yield name, status.st_size, status.st_mtime_ns
        elif stat.S_ISDIR(status.st_mode):
            if not walk or os.path.realpath(path) in self._busy:
                return True
            yield from self._walk(name, path)
        return False

    def _walk(self, name: str, root: str) -> Iterator[tuple[object, ...]]:
        pending, seen = [""], set(self._busy)
        while pending:
            relative = pending.pop()
            directory = os.path.realpath(os.path.join(root, relative))
            if directory in seen:  # a link that leads in a circle, or to a place that is not walked
                yield name, relative, os.path.relpath(directory, os.path.realpath(root))
                continue
            seen.add(directory)
            for entry in sorted(_listing(directory) or ()):
                if entry.startswith(".") or (status := _status(os.path.join(directory, entry))) is None:
                    continue
                self._entries_walked += 1
                if self._entries_walked > _MAX_FILES:
                    raise ValueError(
                        f"cannot fingerprint the directory {name!r}: the function refers to more than "
                        f"{_MAX_FILES:,} files. {ASK_FOR_KEY}"
                    )
                if stat.S_ISREG(status.st_mode):
                    yield name, relative, entry, status.st_size, status.st_mtime_ns
                elif stat.S_ISDIR(status.st_mode) and not entry.startswith(_SKIPPED_DIRECTORIES):
                    pending.append(os.path.join(relative, entry))


def _strings(values: Iterable[Any]) -> list[str]:
    return [
        value if type(value) is str else os.fsdecode(value)
        for value in values
        if type(value) in (str, bytes) and len(value) < _MAX_PATH_LENGTH
    ]


def _plausible(names: set[str]) -> list[str]:
    """Those whose first part exists: one listing spares a vocabulary a system call per word."""
    listing = _listing(os.curdir)
    if listing is None:
        return sorted(names)
    starts = {entry.lower() for entry in listing} | {"", "~", os.curdir, os.pardir}  # case may not matter
    return sorted(name for name in names if name.partition(os.sep)[0].lower() in starts)


def _listing(directory: str) -> list[str] | None:
    try:
        return os.listdir(directory)
    except OSError:
        return None


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None
