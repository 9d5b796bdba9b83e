"""Entries of format 1 keep opening, and are laid out as docs/cache-format.md says.

The entries in tests/data/cache-format-1 stand for those on users' disks: never write them again. `pipeline`
and `row` say what they hold.
"""

import collections
import json
import re
import shutil
from pathlib import Path

import feedline as fl
import numpy as np
import pytest
from promise_kit import plain, read
from test_cache_kit import command, crc32c, entry_of, numbers, with_checksum

TESTS = Path(__file__).parent
ROWS = 12
Sample = collections.namedtuple("Sample", "image time")

FIXED = Sample(fl.Spec((8, 16, 3), np.uint8), fl.Spec((), "datetime64[s]"))
RAGGED = {
    "name": fl.Spec((), str),
    "pair": (fl.Spec((None, 2), np.float32), fl.Spec((None,), bytes)),
    "flag": fl.Spec((), bool),
}
SPECS = {"fixed": FIXED, "ragged": RAGGED, "mixed": RAGGED, "stream": RAGGED, "unfinished": RAGGED}
FINISHED = ["fixed", "ragged", "mixed", "stream"]


def row(key, i):
    if key == "fixed":
        return Sample((np.arange(384).reshape(8, 16, 3) + i).astype(np.uint8), np.datetime64(i * 10**8, "s"))
    pair = np.full((i % 4, 2), i / 2, np.float32), np.array([b"\0" * i] * (1 + i % 2), object)
    return {"name": "é" * i, "pair": pair, "flag": np.bool_(i % 3)}


def pipeline(folder, key, computed):
    def make(i):
        computed.append(int(i))
        return row(key, int(i))

    source = numbers(ROWS) if key == "stream" else fl.Dataset.range(ROWS)
    return source.map(make, element_spec=SPECS[key]).cache(folder, key=key)


def expected(key):
    return [plain(row(key, i)) for i in range(ROWS)]


@pytest.fixture
def entries(folder):
    return shutil.copytree(TESTS / "data/cache-format-1", Path(folder))


@pytest.mark.parametrize("key", FINISHED)
def test_a_finished_entry_opens_by_load_and_by_its_pipeline(entries, key):
    computed, loaded = [], fl.Dataset.load(entries, key=key)
    assert read(loaded) == read(pipeline(entries, key, computed)) == expected(key)
    assert loaded.element_spec == SPECS[key] and computed == []


def test_an_unfinished_entry_is_continued(entries):
    computed = []
    assert read(pipeline(entries, "unfinished", computed)) == expected("unfinished")
    assert sorted(computed) == list(range(1, ROWS, 2))


def test_the_entries_verify(entries):
    verdict = command("verify", entries)
    assert verdict.status == 0 and verdict.out.count(": ok") == len(SPECS)


@pytest.mark.parametrize("key", FINISHED)
def test_the_documented_reader_reads_them(entries, key):
    page = (TESTS.parent / "docs/cache-format.md").read_text("utf-8")
    reader = {}
    exec(re.search(r"^import io$.*?(?=^\(entry,\))", page, re.MULTILINE | re.DOTALL)[0], reader)
    leaves = expected(key) if key == "fixed" else [[r["flag"], r["name"], *r["pair"]] for r in expected(key)]
    assert [read(found) for found in reader["read_entry"](entry_of(entries, key))] == leaves


@pytest.mark.parametrize("written", ["then", "now"])
@pytest.mark.parametrize("key", FINISHED)
def test_sizes_and_checksums_are_as_documented(entries, key, written):
    if written == "now":
        shutil.rmtree(entries)
        read(pipeline(entries, key, []).shuffle() if key == "mixed" else pipeline(entries, key, []))
    entry = entry_of(entries, key)
    for name in ("manifest.json", "index.json"):
        content = (entry / name).read_bytes()
        assert content.startswith(b'{"crc32c":"%08x","format":1,' % crc32c(content[21:]))
    index = json.loads(content)
    assert bool(index["table"]) == (key == "mixed")
    for name in filter(None, [*index["segments"], index["table"]]):
        content = (entry / name).read_bytes()
        entry_id, _, rows, size, records, note = np.frombuffer(content[-64:-16], "<u8").tolist()
        assert entry_id == index["id"] and rows == int(name.split("-")[1]) and bool(note) == (key == "stream")
        assert content[-64:] == with_checksum(content[-64:-16] + b"feedline\1\0\0\0")
        words = (rows + 1) * (size == 2**64 - 1) + rows * name.startswith("mixed")
        body = content[: -(-records // 8) * 8 + 8 * words + note]
        checksums = [crc32c(body[at : at + 4096]) for at in range(0, len(body), 4096)]
        assert np.frombuffer(content[len(body) : -64], "<u4").tolist() == checksums
