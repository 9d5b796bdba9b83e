"""`feedline cache ls` and `prune`, `save` and `load`, and what a cache tells its user."""

import contextlib
import logging
import os
import pty
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import feedline as fl
import numpy as np
import pytest
from promise_kit import TIMEOUT, read, squared, squares
from test_cache_kit import INT, command, entry_of, flip, listing, numbers, segments

DAY = 86_400


def aged(folder, key, days, rows=1000):
    fl.Dataset.range(rows).cache(folder, key=key).build()
    entry, then = entry_of(folder, key), time.time() - days * DAY
    for path in [*entry.iterdir(), entry]:
        os.utime(path, (then, then))
    return entry


def keys(folder):
    return sorted(entry["key"] for entry in listing(folder))


def everything(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_ls_shows_what_made_each_entry_and_how_far_it_is(folder):
    fl.Dataset.range(1200).map(np.sqrt).cache(folder).build()
    read(fl.Dataset.range(100).map(lambda x: x).cache(folder, key="part").take(25))
    read(numbers(100).cache(folder, key="stream").take(7))
    entries = {entry["key"]: entry for entry in listing(folder)}
    progress = {key: (e["rows"], e["total_rows"], e["finished"]) for key, e in entries.items()}
    assert progress == {None: (1200, 1200, True), "part": (25, 100, False), "stream": (7, None, False)}
    for entry in entries.values():
        assert entry["bytes"] == sum(map(len, everything(Path(folder, entry["name"])).values()))
    out = command("ls", folder).out
    for text in (
        "1,200 rows, finished",
        "25 of 100 rows (25%)",
        "7 rows so far",
        "sqrt",
        "float64",
        "last used",
    ):
        assert text in out
    assert len(fl.Dataset.load(folder, key=entries[None]["name"])) == 1200


def test_ls_shows_a_damaged_entry_beside_the_others(folder):
    flip(aged(folder, "bad", 0) / "index.json", 30)
    aged(folder, "good", 0)
    outcome = command("ls", folder)
    assert outcome.status == 0
    assert "unusable" in outcome.out and "index.json" in outcome.out and "finished" in outcome.out


@pytest.mark.parametrize("key", ["../../up", "a/b", "\x1b[2J\n", "é" * 300, "."])
def test_any_key_stays_inside_the_directory_and_prints_safely(folder, tmp_path, key):
    fl.Dataset.range(3).cache(folder, key=key).build()
    assert list(tmp_path.iterdir()) == [Path(folder)] and keys(folder) == [key]
    assert read(fl.Dataset.load(folder, key=key)) == [0, 1, 2]
    assert "\x1b" not in command("ls", folder).out


@pytest.mark.parametrize("name", ["ls", "verify", "prune"])
def test_a_missing_directory_is_an_error_and_an_empty_one_is_not(folder, name):
    outcome = command(name, folder)
    assert outcome.status == 2 and folder in outcome.err
    os.mkdir(folder)
    assert command(name, folder).status == 0


@pytest.mark.parametrize("option", ["--older-than=30", "--older-than=-1d", "--max-size=big", "--max-size="])
def test_prune_refuses_an_unclear_limit(folder, option):
    aged(folder, "a", 100)
    assert command("prune", option, folder).status == 2
    assert keys(folder) == ["a"]


def test_prune_by_age_goes_by_the_last_use(folder):
    for key, days in [("new", 1), ("old", 40), ("reread", 40)]:
        aged(folder, key, days)
    read(fl.Dataset.range(1000).cache(folder, key="reread"))
    command("ls", folder), command("verify", folder)  # neither is a use
    assert command("prune", folder).status == 0 and len(keys(folder)) == 3
    assert "key-old-" in command("prune", "--older-than", "30d", folder).out
    assert keys(folder) == ["new", "reread"] and len(os.listdir(folder)) == 2


def test_prune_by_size_removes_the_least_recently_used(folder):
    for key, days in [("a", 2), ("b", 3), ("c", 1)]:
        aged(folder, key, days)
    total = sum(entry["bytes"] for entry in listing(folder))
    for limit, kept in [(total, "abc"), (total - 1, "ac"), ("10kB", "c"), (0, "")]:
        assert command("prune", "--max-size", limit, folder).status == 0
        assert keys(folder) == list(kept)


def test_a_dry_run_says_the_same_and_changes_nothing(folder):
    aged(folder, "old", 40), aged(folder, "new", 1)
    before = everything(folder)
    dry = command("prune", "--older-than", "1w", "--dry-run", folder).out
    assert everything(folder) == before
    assert dry.replace("would remove", "removed") == command("prune", "--older-than", "1w", folder).out


def test_prune_touches_nothing_that_is_not_an_entrys_own(folder, tmp_path):
    entry, elsewhere = aged(folder, "a", 40), aged(tmp_path / "elsewhere", "b", 40)
    Path(folder, elsewhere.name).symlink_to(elsewhere)
    (entry / "linked").symlink_to(elsewhere)
    (entry / segments(tmp_path / "elsewhere")[0].name).symlink_to(segments(tmp_path / "elsewhere")[0])
    names = ["notes.txt", "x.tmp", "manifest.json", "mine/manifest.json", f"fp-{'0' * 32}/weights.bin"]
    names += [f"{entry.name}/{name}" for name in ("notes.tmp", "my.seg", "sub/index.json")]
    foreign = [Path(folder, name) for name in names]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    outside = everything(elsewhere)
    assert command("prune", "--max-size", "0", "--older-than", "0s", folder).status == 0
    assert all(path.read_text() == "mine" for path in foreign)
    assert everything(elsewhere) == outside and Path(folder, elsewhere.name).is_symlink()
    assert sorted(os.listdir(entry)) == ["linked", "my.seg", "notes.tmp", "sub"]


def test_prune_removes_a_dead_writers_temporary_file_and_not_a_live_ones(scripts, folder):
    scripts.run("""
        it = iter(fl.Dataset.range(100).map(lambda x: x).cache("cache", key="k"))
        next(it)
        os._exit(0)
    """)
    (dead,) = Path(folder).glob("*/*.tmp")
    it = iter(fl.Dataset.range(100).map(lambda x: x).cache(folder, key="k"))
    first = next(it)
    assert dead.name in command("prune", folder).out and not dead.exists()
    assert read([first, *it]) == read(fl.Dataset.load(folder)) == list(range(100))


def test_another_hosts_temporary_file_is_abandoned_after_an_hour_and_its_removal_is_no_use(folder):
    entry, then = aged(folder, "a", 40), time.time() - 40 * DAY
    fresh, old = (entry / f"00000000-1-{number:016x}.tmp" for number in (1, 2))
    fresh.touch(), old.touch()
    os.utime(old, (then, then)), os.utime(entry, (then, then))
    command("prune", folder)
    assert fresh.exists() and not old.exists()
    command("prune", "--older-than", "30d", folder)
    assert keys(folder) == []


@pytest.mark.parametrize("rows_read", [0, 1, 15_000])
def test_a_reader_of_a_pruned_entry_finishes_or_fails_clearly(folder, rows_read):
    for count in (10_000, 20_000, 30_000):
        sum(1 for _ in fl.Dataset.range(30_000).cache(folder).take(count).batch(1000))
    it = iter(fl.Dataset.load(folder))
    delivered = [int(next(it)) for _ in range(rows_read)]
    command("prune", "--max-size", "0", folder)
    try:
        for row in it:
            delivered.append(int(row))
        assert len(delivered) == 30_000
    except fl.CacheError as error:
        assert "pruned" in str(error)
    assert delivered == list(range(len(delivered)))


@pytest.mark.parametrize("goes_on", ["building", "iterating beside a new writer"])
@pytest.mark.parametrize("source", [fl.Dataset.range, numbers])
def test_a_writer_whose_entry_was_pruned_leaves_no_damaged_entry(folder, source, goes_on):
    def cached():
        return source(100).map(lambda x: x, element_spec=INT).cache(folder, key="k")

    read(cached().take(10))
    ds = cached()
    it = iter(ds)
    next(it)
    command("prune", "--max-size", "0", folder)
    with contextlib.suppress(fl.CacheError, OSError):
        if goes_on == "building":
            ds.build()
        else:
            read(cached().take(1))
            read(it)
    del it
    assert read(cached()) == list(range(100))
    assert command("verify", folder).status == 0


def test_load_says_what_is_wrong(folder):
    with pytest.raises(FileNotFoundError):
        fl.Dataset.load(folder)
    read(fl.Dataset.range(100).map(lambda x: x).cache(folder, key="part").take(5))
    with pytest.raises(fl.CacheError, match="not finished"):
        fl.Dataset.load(folder)
    aged(folder, "a", 0), aged(folder, "b", 0)
    with pytest.raises(ValueError, match=r"key=.*key-a-.*key-b-"):
        fl.Dataset.load(folder)
    with pytest.raises(FileNotFoundError, match=r"typo.*key-a-"):
        fl.Dataset.load(folder, key="typo")
    with pytest.raises(fl.CacheError, match="float32"):
        fl.Dataset.load(folder, key="a", element_spec=fl.Spec((), np.float32))


@pytest.mark.parametrize("source", [fl.Dataset.range, numbers])
def test_save_replaces_an_earlier_save(folder, source):
    for count in (5, 0, 3):
        source(count).save(folder)
        assert read(fl.Dataset.load(folder)) == list(range(count))
    fl.Dataset.load(folder).map(lambda x: x + 1).save(folder)
    assert read(fl.Dataset.load(folder)) == [1, 2, 3] and len(os.listdir(folder)) == 1


def test_a_failed_save_leaves_the_earlier_one(folder):
    fl.Dataset.range(3).save(folder)
    with pytest.raises(ZeroDivisionError):
        fl.Dataset.range(1000).map(lambda x: 1 // int(x - 900)).save(folder)
    with pytest.raises(ValueError, match="endless"):
        fl.Dataset.range(3).repeat().save(folder)
    assert read(fl.Dataset.load(folder)) == [0, 1, 2] and len(os.listdir(folder)) == 1


def test_a_killed_save_leaves_the_earlier_one(scripts, folder):
    fl.Dataset.range(3).save(folder)
    scripts.run('fl.Dataset.range(1000).map(lambda x: os._exit(0) if x == 900 else x).save("cache")')
    assert read(fl.Dataset.load(folder)) == [0, 1, 2]


def test_a_cache_over_a_loaded_entry_notices_a_new_save(folder, tmp_path):
    for start in (0, 5):
        fl.Dataset.range(start, start + 3).save(tmp_path / "saved")
        assert read(fl.Dataset.load(tmp_path / "saved").cache(folder)) == [start, start + 1, start + 2]


def test_a_new_entry_logs_which_stage_differs(folder, caplog):
    def logged(ds):
        caplog.clear()
        with caplog.at_level(logging.INFO, "feedline"):
            ds.cache(folder).build()
        return caplog.text

    def double(x):
        return 2 * x

    def shifted(by):
        return fl.Dataset.range(5).map(double).map(lambda x: x + by).map(double)

    assert logged(shifted(1)) == ""
    first = entry_of(folder).name
    assert logged(shifted(1)) == ""
    assert re.search(f"{first} differs at stage 3: .*lambda.* has changed", logged(shifted(2)))
    assert re.search("stage 5: take.* is new", logged(shifted(2).take(3)))
    assert re.search(r"stage 1: range\(0, 5.* is now range\(0, 6", logged(fl.Dataset.range(6)))


@pytest.mark.parametrize(
    ("source", "last_line"),
    [
        ("range(30)", r"\[#{20}\] 30/30, [\d,]+ rows/s, 0:00:00 left"),
        ("from_generator(lambda: iter(range(30)))", r"30 rows, [\d,]+ rows/s"),
    ],
)
def test_build_shows_a_progress_bar_only_on_a_terminal(folder, source, last_line):
    script = f"""
import sys, time, feedline as fl
fl.Dataset.{source}.map(lambda x: time.sleep(0.015) or x).cache(sys.argv[1], key="k").build()
"""
    arguments = [sys.executable, "-c", script, folder]
    piped = subprocess.run(arguments, capture_output=True, check=True, timeout=TIMEOUT)
    assert piped.stdout == piped.stderr == b""
    shutil.rmtree(folder)
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(arguments, stderr=terminal, env=os.environ | {"COLUMNS": "100"}) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0 and shown.count(b"\n") == 1 and shown.endswith(b"\n")
    assert re.search(last_line, shown.decode().rstrip().split("\r")[-1])


def test_build_refuses_what_it_cannot_finish(folder, calls):
    with pytest.raises(ValueError, match="no cache"):
        fl.Dataset.range(3).build()
    endless = squared(fl.Dataset.range(3).repeat()).cache(folder)
    with pytest.raises(ValueError, match="endless"):
        endless.build()
    assert read(endless.take(6)) == squares(3) * 2
