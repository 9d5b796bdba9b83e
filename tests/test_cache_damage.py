"""Damage to an entry is a CacheError that names the file, or harmless; `verify --repair` mends it."""

import json
import os
import shutil
from pathlib import Path

import feedline as fl
import numpy as np
import pytest
from promise_kit import plain, read, squared, squares
from test_cache_kit import command, entry_of, flip, numbers, replace, rewrite_json, segments, with_checksum

FIXED = np.arange(18, dtype=np.int16).reshape(6, 3)
RAGGED = [{"name": "é" * i, "raw": b"\0" * (i % 3), "tokens": list(range(i % 4 + 1))} for i in range(6)]


def fixed(folder):
    return fl.Dataset.from_tensor_slices(FIXED).cache(folder, key="small")


def ragged(folder):
    return fl.Dataset.range(6).map(lambda i: RAGGED[i]).cache(folder, key="small")


def stream(folder):
    return fl.Dataset.from_generator(lambda: iter(RAGGED)).cache(folder, key="small")


def in_two_segments(ds):
    read(ds.take(2))
    ds.build()


KINDS = {
    "fixed": (fixed, in_two_segments, FIXED.tolist()),
    "ragged": (ragged, in_two_segments, RAGGED),
    "mixed": (ragged, lambda ds: read(ds.shuffle()), RAGGED),
    "stream": (stream, in_two_segments, RAGGED),
    "unfinished mixed": (ragged, lambda ds: read(ds.shuffle().take(4)), RAGGED),
    "unfinished stream": (stream, lambda ds: read(ds.take(4)), RAGGED),
}


class Small:
    """A small entry, which can be put back as it was."""

    def __init__(self, kind, folder):
        self.folder, self.finished = folder, not kind.startswith("unfinished")
        self.pipeline, fill, self.rows = KINDS[kind]
        fill(self.pipeline(folder))
        self.entry = entry_of(folder)
        self.files = {path: path.read_bytes() for path in self.entry.iterdir()}
        assert self.finished == (self.entry / "index.json" in self.files)
        assert (kind == "mixed") == any(path.name.startswith("table-") for path in self.files)

    def restore(self):
        for path in set(self.entry.iterdir()) - set(self.files):
            path.unlink()
        for path, content in self.files.items():
            if not path.exists() or path.read_bytes() != content:
                replace(path, content)

    def readers(self):
        yield lambda: self.pipeline(self.folder)
        if self.finished:
            yield lambda: fl.Dataset.load(self.folder)
            yield lambda: fl.Dataset.load(self.folder, key="small")

    def is_caught(self, path):
        """Whether some reader refuses it. Either way, no reader may get a wrong row."""
        caught = False
        for reader in self.readers():
            delivered = []
            try:
                for row in reader():
                    delivered.append(plain(row))
            except fl.CacheError as error:
                assert str(path) in str(error) and "delete" in str(error)
                caught = True
            else:
                assert len(delivered) == len(self.rows)
            assert delivered == self.rows[: len(delivered)]
        return caught


@pytest.fixture(params=KINDS)
def small(request, folder):
    return Small(request.param, folder)


def test_every_changed_byte_is_caught(small):
    rng = np.random.default_rng(0)
    for path, content in small.files.items():
        for at in range(len(content)):
            flip(path, at, rng.choice([1 << at % 8, 0x20, 0xFF]))
            verdict = command("verify", small.folder)
            assert verdict.status == 1 and path.name in verdict.out, (path.name, at)
            assert small.is_caught(path), (path.name, at)
            small.restore()


def test_every_other_length_is_caught(small):
    for path, content in small.files.items():
        longer = [content + b"\0", content + content, b"\0" * 8 + content, bytes(len(content))]
        for changed in [content[:size] for size in range(len(content))] + longer:
            replace(path, changed)
            assert small.is_caught(path), (path.name, len(changed))
            small.restore()


def test_every_missing_file_is_caught_or_harmless(small):
    for path in small.files:
        path.unlink()
        needed = small.finished and path.name != "index.json"
        assert command("verify", small.folder).status == needed
        assert small.is_caught(path) == needed, path.name
        small.restore()


@pytest.mark.parametrize(
    "damage", [lambda path: flip(path, 3), lambda path: replace(path, b"short"), os.unlink]
)
def test_after_a_repair_of_any_file_the_entry_is_whole_again(small, damage):
    for path in small.files:
        damage(path)
        assert command("verify", "--repair", small.folder).status == 0
        assert read(small.pipeline(small.folder)) == read(fl.Dataset.load(small.folder)) == small.rows
        assert command("verify", small.folder).status == 0
        small.restore()


def test_a_repair_that_succeeds_leaves_no_damage(folder):
    small = Small("fixed", folder)
    flip(small.entry / "manifest.json", 40)
    flip(segments(folder)[0], 0)
    assert command("verify", "--repair", folder).status == 0
    assert read(fixed(folder)) == small.rows


def test_segments_cannot_be_swapped_or_borrowed(folder, tmp_path):
    def cached(folder, key):
        ds = fl.Dataset.range(4).cache(folder, key=key)
        in_two_segments(ds)
        return segments(folder)

    (first, second), (foreign, _) = cached(folder, "a"), cached(tmp_path / "other", "b")
    for source in (second, foreign):
        replace(first, source.read_bytes())
        with pytest.raises(fl.CacheError, match=first.name):
            read(fl.Dataset.load(folder))


@pytest.mark.parametrize("size", [4096, 8192, 100_000, -64, -1])
def test_a_large_segment_that_was_cut_short_cannot_fault(folder, size):
    fl.Dataset.from_tensor_slices(np.ones((100, 1000))).cache(folder).build()
    (segment,) = segments(folder)
    replace(segment, segment.read_bytes()[:size])
    with pytest.raises(fl.CacheError, match=segment.name):
        fl.Dataset.load(folder)[99]


def test_damage_spoils_only_the_rows_of_its_block(folder):
    data = np.arange(64 * 512).reshape(64, 512)  # a block each
    fl.Dataset.from_tensor_slices(data).cache(folder).build()
    flip(segments(folder)[0], 40 * 4096 + 17)
    ds, delivered = fl.Dataset.load(folder), []
    with pytest.raises(fl.CacheError, match="element 40"):
        for batch in ds.batch(8):
            delivered += batch.tolist()
    assert delivered == data[:40].tolist()
    assert plain(ds[41]) == data[41].tolist()


@pytest.mark.parametrize("name", ["manifest.json", "index.json", "segment"])
def test_a_newer_format_is_refused_and_not_repaired_away(folder, name):
    small = Small("fixed", folder)
    path = segments(folder)[0] if name == "segment" else small.entry / name
    if name == "segment":
        content = path.read_bytes()
        replace(path, content[:-64] + with_checksum(content[-64:-8] + (2).to_bytes(4, "little")))
    else:
        rewrite_json(path, format=2)
    for reader in small.readers():
        with pytest.raises(fl.CacheError, match=f"{path.name}.*format 2.*Upgrade"):
            read(reader())
    assert command("verify", "--repair", folder).status == 1
    assert set(small.entry.iterdir()) == set(small.files)


def test_an_index_that_leaves_rows_out_is_refused(folder):
    small = Small("fixed", folder)
    index = small.entry / "index.json"
    names = json.loads(index.read_text())["segments"]
    for change in ({"segments": names[:1]}, {"segments": names[1:]}, {"segments": ["../x"]}, {"id": 1}):
        rewrite_json(index, **change)
        assert small.is_caught(index)
        small.restore()


@pytest.mark.parametrize("dropped", range(3))
@pytest.mark.parametrize("kind", ["in order", "shuffled", "stream"])
def test_a_repair_drops_one_segment_and_only_that_is_computed_again(folder, calls, kind, dropped):
    def cached():
        return squared(numbers(30) if kind == "stream" else fl.Dataset.range(30)).cache(folder, key="k")

    made = []
    for count in (10, 20, 31):
        before = set(segments(folder))
        read((cached().shuffle() if kind == "shuffled" else cached()).take(count))
        (segment,) = set(segments(folder)) - before
        made.append((segment, calls.take()))
    segment, its_rows = made[dropped]
    flip(segment, 0)

    verdict = command("verify", folder)
    assert verdict.status == 1 and "DAMAGED" in verdict.out and segment.name in verdict.out
    assert segment.exists()
    assert command("verify", "--repair", folder).status == 0
    assert set(segments(folder)) == {path for path, _ in made} - {segment}
    assert read(cached()) == read(fl.Dataset.load(folder)) == squares(30)
    assert sorted(calls.take()) == sorted(its_rows)
    assert command("verify", folder).status == 0


def test_an_entry_that_cannot_be_read_is_an_error_and_is_kept(folder):
    Small("fixed", folder)
    segment = segments(folder)[0]
    segment.unlink()
    segment.symlink_to(Path(segment.name))  # a loop, which fails for root too
    with pytest.raises(fl.CacheError, match=segment.name):
        read(fixed(folder))
    assert command("verify", "--repair", folder).status == 1
    assert (entry_of(folder) / "index.json").exists()


@pytest.mark.parametrize("cure", [shutil.rmtree, lambda folder: command("verify", "--repair", folder)])
@pytest.mark.parametrize("kind", ["fixed", "stream"])
def test_the_same_dataset_works_again_after_the_cure(folder, kind, cure):
    small = Small(kind, folder)
    flip(segments(folder)[0], 0)
    ds = small.pipeline(folder)
    with pytest.raises(fl.CacheError):
        read(ds)
    cure(folder)
    assert read(ds) == read(fl.Dataset.load(folder)) == small.rows
