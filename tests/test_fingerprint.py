"""A function gets a new cache entry when its results could change, and only then."""

import argparse
import collections
import functools
import importlib
import logging
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
import types
from pathlib import Path

import feedline as fl
import numpy as np
import pytest


def is_new(function, directory="cache"):
    """Caches `function`, and says whether that started an entry."""
    before = set(Path(directory).glob("fp-*"))
    fl.Dataset.range(3).map(function).cache(directory).build()
    return bool(set(Path(directory).glob("fp-*")) - before)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working directory, whose modules can be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def holding(value):
    return lambda x: x if value is not None else -x


def define(source, **variables):
    """The `prepare` of `source`, run as a notebook runs a cell."""
    namespace = {"__name__": "__main__", **variables}
    exec("import dataclasses, enum, functools, os, typing, numpy as np", namespace)
    exec(textwrap.dedent(source), namespace)
    return namespace["prepare"]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


# Each has a number, written $, that affects its results.
SOURCES = {
    "constant": "prepare = lambda x: x * $",
    "nested code": "prepare = lambda x: sum(x * $ for _ in range(2))",
    "default": "def prepare(x, k=$): return x * k",
    "keyword default": "def prepare(x, *, k=$): return x * k",
    "closure": "prepare = (lambda k: lambda x: x * k)($)",
    "function attribute": "def prepare(x): return x * prepare.k\nprepare.k = $",
    "global of a helper": "K = $\nscale = lambda x: x * K\nprepare = lambda x: scale(x)",
    "recursion": "down = lambda n: up(n - 1) if n else $\nup = lambda n: down(n)\nprepare = lambda x: up(x)",
    "partial": "prepare = functools.partial(lambda k, x: x * k, $)",
    "lru_cache": "scale = functools.lru_cache(lambda x: x * $)\nprepare = lambda x: scale(x)",
    "vectorize": "scale = np.vectorize(lambda x: x * $, otypes=[int])\nprepare = lambda x: scale(x)",
    "frompyfunc": "scale = np.frompyfunc(lambda x: x * $, 1, 1)\nprepare = lambda x: int(scale(x))",
    "wrapper of a library function": "prepare = functools.wraps(np.sum)(lambda x: x * $)",
    "sentinel": "A, B = object(), object()\nMODE = [A, B][$ % 2]\nprepare = lambda x: [MODE is A, MODE is B]",
    "library wrapper": """
        import contextlib
        @contextlib.contextmanager
        def factor(): yield $
        def prepare(x):
            with factor() as k: return x * k
    """,
    "singledispatch": """
        scale = functools.singledispatch(lambda x: x)
        scale.register(int, lambda x: x * $)
        prepare = lambda x: scale(int(x))
    """,
    "singledispatchmethod": """
        class Scale:
            @functools.singledispatchmethod
            def apply(self, x): return x
            @apply.register
            def _(self, x: int): return x * $
        scale = Scale()
        prepare = lambda x: scale.apply(int(x))
    """,
    "slots": """
        class Scale:
            __slots__ = ("k",)
            def __init__(self, k): self.k = k
            def __call__(self, x): return x * self.k
        prepare = Scale($)
    """,
    "property of a base": """
        class Base:
            k = property(lambda self: $)
        class Scale(Base):
            def apply(self, x): return x * super().k
        prepare = Scale().apply
    """,
    "static and class methods": """
        class Scale:
            factor = staticmethod(lambda: $)
            apply = classmethod(lambda cls, x: x * cls.factor())
        prepare = Scale.apply
    """,
    "cached_property": """
        class Scale:
            @functools.cached_property
            def k(self): return $
            def __call__(self, x): return x * self.k
        prepare = Scale()
    """,
    "dataclass": """
        @dataclasses.dataclass
        class Options:
            k: int | None = $
            names: list[str] = dataclasses.field(default_factory=list)
        prepare = lambda x: x * Options().k
    """,
    "enum": """
        class Mode(enum.Flag):
            A, B = 1, 2**$
        prepare = lambda x: x * (~Mode.A | Mode.A).value
    """,
    "named tuple": """
        class Options(typing.NamedTuple):
            k: int
        options = Options($)
        prepare = lambda x: x * options.k
    """,
}


@pytest.mark.parametrize("name", SOURCES)
def test_an_edit_counts_but_running_or_defining_again_does_not(name):
    first = define(SOURCES[name].replace("$", "2"))
    assert is_new(first)
    assert not is_new(first)
    assert not is_new(define(SOURCES[name].replace("$", "2")))
    assert is_new(define(SOURCES[name].replace("$", "3")))


def ring(length, last):
    links = [[None, 0] for _ in range(length)]
    for link, following in zip(links, [*links[1:], links[0]], strict=True):
        link[0] = following
    links[-1][1] = last
    return links[0]


VALUES = {
    "type": lambda k: [1, 1.0][k],
    "sign of zero": lambda k: [0.0, -0.0][k],
    "dict order": lambda k: dict([("a", 1), ("b", 2)][:: 1 - 2 * k]),
    "set of tuples": lambda k: {(1, (2, k)), (3, (4, 5)), "a"},
    "defaultdict": lambda k: collections.defaultdict(lambda: k),
    "pattern": lambda k: re.compile("a", re.IGNORECASE if k else 0),
    "method of a builtin": lambda k: {"a": k}.get,
    "strided array": lambda k: np.where(np.arange(2_000_000) == 1_999_998, k, 0)[::2],
    "array shape": lambda k: np.zeros([(2, 3), (3, 2)][k]),
    "array type": lambda k: np.zeros(3, ["datetime64[s]", "datetime64[ms]"][k]),
    "object array": lambda k: np.array([{"a": k}, None]),
    "record array": lambda k: np.array([(1, k)], np.dtype("i1,i8", align=True)),
    "mask": lambda k: np.ma.array([1, 2], mask=[0, k]),
    "generator": np.random.default_rng,
    "short cycle": lambda k: ring(3, k),
    "long cycle": lambda k: ring(3000, k),
    "deep": lambda k: functools.reduce(lambda inner, _: [inner], range(5000), k),
    "shared": lambda k: functools.reduce(lambda inner, _: [inner, inner], range(100), k),
    "vocabulary": lambda k: {f"word{i}": i + k * (i == 777) for i in range(50_000)},
    "dataset": lambda k: fl.Dataset.range(3).map(lambda x: x * k),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_captured_value_counts_by_its_contents(name):
    assert [is_new(holding(VALUES[name](k))) for k in (0, 0, 1)] == [True, False, True]


def test_a_frame_counts_by_its_contents_and_the_files_it_names():
    pd = pytest.importorskip("pandas")
    write("a.txt", "1")
    frames = [pd.DataFrame({"file": ["a.txt", "b.txt"], "label": [0, k]}) for k in (0, 0, 1)]
    frames = [frame.assign(day=pd.to_datetime([1, 2]), size=pd.array([1, None])) for frame in frames]
    frames[1].describe(), frames[1].loc[0]
    assert [is_new(holding(frame)) for frame in frames] == [True, False, True]
    write("a.txt", "22")
    assert is_new(holding(frames[0]))


def test_identity_interning_and_layout_do_not_count():
    word, table, cycle = "stop", np.arange(6).reshape(2, 3), ring(2, 1)
    assert is_new(holding([word, word, table, table, cycle, cycle]))
    copies = [word, "".join(["st", "op"]), table, np.asfortranarray(table), cycle, ring(2, 1)]
    assert not is_new(holding(copies))


def test_comments_docstrings_and_unused_globals_do_not_count():
    source = """
        class Scale:
            {doc}
            def apply(self, x): return x * 2
        def prepare(x):
            {doc}
            class Local:
                {doc}
                k = None
            try:
                return Scale().apply(x) if Local.k is None else 5
            except KeyError:
                return 0
    """
    assert is_new(define(source.format(doc="")))
    for doc in ('"""Doubles."""', '"""Scales."""', "# doubles\n\n"):
        assert not is_new(define(source.format(doc=doc), apply=doc, k=doc))


def test_only_the_options_that_are_read_count():
    def reading(**options):
        return define("prepare = lambda x: x * args.k", args=argparse.Namespace(**options))

    assert is_new(reading(k=2, rank=0))
    assert not is_new(reading(k=2, rank=1))
    assert is_new(reading(k=3, rank=0))


def test_the_command_line_counts_if_it_is_read(monkeypatch):
    for k in ("2", "3"):
        monkeypatch.setattr(sys, "argv", ["train.py", k])
        assert is_new(lambda x: x * int(sys.argv[1]))


IMPORTS = {
    "attribute": "import my_package.steps\nprepare = lambda x: my_package.steps.scale(x)",
    "whole module": "from my_package import steps\nprepare = lambda x: getattr(steps, 'scale')(x)",
    "in the body": "def prepare(x):\n import my_package.steps\n return my_package.steps.scale(x)",
    "in the body, renamed": "def prepare(x):\n import my_package.steps as s\n return s.scale(x)",
    "in the body, from": "def prepare(x):\n from my_package.steps import other, scale\n return scale(x)",
    "in the body, relative": "from my_package import prepare",
}


@pytest.mark.parametrize("name", IMPORTS)
def test_a_helper_in_another_module_counts(name):
    write("my_package/__init__.py", "def prepare(x):\n from . import steps\n return steps.scale(x)")
    for k, comment, expected in [(2, "", True), (2, "# doubles\n", False), (3, "", True)]:
        write("my_package/steps.py", f"{comment}other = 0\ndef scale(x): return x * {k}")
        forget_modules()
        assert is_new(define(IMPORTS[name])) == expected


def test_a_module_that_bears_a_library_name_is_still_the_users():
    for k in (2, 3):
        module = types.ModuleType("statistics")
        exec(f"K = {k}\nprepare = lambda x: x * K", vars(module))
        assert is_new(module.prepare)


def test_a_library_counts_by_version(monkeypatch):
    for place, version, expected in [("a", "1.0", True), ("b", "1.0", False), ("c", "1.1", True)]:
        write(f"{place}/my_library.py", f"def scale(x): return x * len({place!r})")
        write(f"{place}/scaling-{version}.dist-info/METADATA", f"Name: scaling\nVersion: {version}\n")
        write(f"{place}/scaling-{version}.dist-info/RECORD", "my_library.py,,\n")
        monkeypatch.syspath_prepend(place)
        forget_modules()
        assert is_new(define("from my_library import scale as prepare")) == expected


def test_loggers_locks_streams_and_the_environment_do_not_count(monkeypatch):
    for name in ("a", "b"):
        monkeypatch.setenv("SETTING", name)
        held = [logging.getLogger(name).info, threading.Lock(), sys.stderr, os.environ, os.getenv]
        assert is_new(holding(held)) == (name == "a")


def test_another_process_hash_seed_and_folder_find_the_same_entry(tmp_path):
    script = """
        import enum, sys
        from random import random
        import feedline as fl
        Color = enum.Enum("Color", "red green blue")
        class Word:
            def __init__(self, text): self.text, self.all = text, WORDS
        WORDS = set()
        WORDS.update(map(Word, "abcdef"))
        SETS = {"a", "an", "the", ("of", frozenset("xyz"))}, set(Color), WORDS, random
        fl.Dataset.range(3).map(lambda x: len(SETS) + (str(x) in {"cat", "dog"})).cache(sys.argv[1]).build()
    """
    for seed in ("1", "2"):
        write(f"{seed}/train.py", "\n" * int(seed) + textwrap.dedent(script))
        command = [sys.executable, "train.py", tmp_path / "cache"]
        subprocess.run(command, cwd=seed, env={**os.environ, "PYTHONHASHSEED": seed}, check=True)
    assert len(list(Path("cache").glob("fp-*"))) == 1


NAMING_A_FILE = {
    "str": lambda: holding("data/a.txt"),
    "bytes": lambda: holding(b"data/a.txt"),
    "absolute path": lambda: holding(Path("data/a.txt").absolute()),
    "in a container": lambda: holding({1: [("data/a.txt", 0)]}),
    "in an array": lambda: holding(np.array(["data/a.txt"])),
    "constant": lambda: lambda x: len("data/a.txt"),
    "joined constants": lambda: lambda x: len(os.path.join("data", "a.txt")),
    "joined to the working directory": lambda: define("prepare = lambda x: len(f'{R}/data/a.txt')", R="."),
    "beside the script": lambda: define("prepare = lambda x: len(__file__ + 'a.txt')", __file__="data/x.py"),
    "directory": lambda: holding("data"),
    "directory as a path": lambda: holding([Path("data")]),
    "directory as a setting": lambda: holding({"root": "data"}),
    "directory as a constant": lambda: lambda x: len(f"data/{x}.txt"),
}


@pytest.mark.parametrize("name", NAMING_A_FILE)
def test_a_named_file_counts_by_size_and_time(name):
    for text, time, expected in [("1", 1, True), ("1", 1, False), ("1", 2, True), ("22", 2, True)]:
        write("data/a.txt", text)
        os.utime("data/a.txt", ns=(time, time))
        assert is_new(NAMING_A_FILE[name]()) == expected


def test_a_directory_counts_without_hidden_files_and_caches():
    write("data/a/1.txt", "")
    os.symlink("..", "data/a/circle")
    assert is_new(holding("data"))
    for name in (".git/index", "__pycache__/a.pyc", "cache/fp-0/rows", "cache/key-a/rows"):
        write(f"data/{name}", "")
    assert not is_new(holding("data"))
    shutil.move("data/a/1.txt", "data/a/2.txt")
    assert is_new(holding("data"))


def test_dict_keys_and_busy_directories_are_not_walked():
    def prepare(x, places=(Path(), Path(".."), Path("out"), Path("out/cache"), "/tmp", "/proc/self/stat")):
        return {"data": x}

    os.makedirs("out/cache")
    for name in ("1", "2"):
        write(f"data/{name}", "")
        write(f"out/{name}", "")
        assert is_new(prepare, "out/cache") == (name == "1")


def test_a_refusal_names_the_value_and_the_way_to_it():
    db = sqlite3.connect(":memory:")
    with pytest.raises(ValueError, match=r"global `db` of `prepare`, a sqlite3\.Connection.*key="):
        is_new(define("def prepare(x): return db.total_changes", db=db))
    with pytest.raises(ValueError, match="attribute `db` of an item of global `stores` of `prepare`"):
        is_new(define("def prepare(x): return len(stores)", stores=[types.SimpleNamespace(db=db)]))
    db.close()


@pytest.mark.parametrize(
    "source",
    [
        "rows = (x for x in range(9))\nprepare = lambda x: next(rows)",
        "K = 2\nprepare = lambda x: globals()['K']",
        "K = 2\nprepare = lambda x: eval('K')",
        "import importlib\nprepare = lambda x: importlib.import_module('my_steps').K",
        "def prepare(x):\n import sys\n sys.path.append('elsewhere')\n import my_steps\n return my_steps.K",
    ],
)
def test_what_cannot_be_followed_asks_for_a_key(source):
    with pytest.raises(ValueError, match="key="):
        is_new(define(source))
