"""What goes into an entry comes out again: every kind of element, and one run of a stream."""

import collections
import contextlib
import pickle
import random
from pathlib import Path

import feedline as fl
import numpy as np
import pytest
from promise_kit import flat, read, squared, squares
from test_cache_kit import INT, command, entry_of, flip, listing, numbers, segments

Pair = collections.namedtuple("Pair", "left right")
SCALE = 2

ELEMENTS = {
    "numbers": lambda i: (np.bool_(i % 2), np.int8(i), np.float16(i), np.complex64(i), np.uint64(2**63 + i)),
    "times": lambda i: (np.datetime64(i, "ms"), np.array([i, "NaT"], "timedelta64[10s]")),
    "no bytes": lambda i: np.zeros((2, 0), np.float32),
    "ragged": lambda i: np.full((i % 3, 2, i % 4), i, np.int16),
    "strings": lambda i: ("é\0" * i, b"\0" * i, np.array(["", "x" * i] * (i % 3 + 1), object)),
    "nested": lambda i: {"z": Pair(np.int32(i), {2: "a", 1: b"b"}), "a": (np.ones(i), {}), "m": ()},
    "larger than a write": lambda i: np.arange(300_000 * (i == 3) + i),
}


def exact(value):
    """An element in a form that `==` tells from any other, down to types and the order of keys."""
    if isinstance(value, dict):
        return [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, tuple):
        return type(value), [exact(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    return value


@pytest.mark.parametrize("fill", ["in order", "shuffled", "stream"])
@pytest.mark.parametrize("kind", ELEMENTS)
def test_every_kind_of_element_survives(folder, kind, fill):
    def cached():
        source = numbers(9) if fill == "stream" else fl.Dataset.range(9)
        return source.map(lambda i: ELEMENTS[kind](int(i))).cache(folder, key="k")

    expected = [exact(ELEMENTS[kind](i)) for i in range(9)]
    list((cached().shuffle() if fill == "shuffled" else cached()).take(5))
    for ds in (cached, cached, lambda: fl.Dataset.load(folder)):
        assert list(map(exact, ds())) == expected
    assert exact(fl.Dataset.load(folder)[3]) == expected[3]


@pytest.mark.parametrize("source", [fl.Dataset.range, numbers])
def test_an_empty_input_makes_an_empty_entry(folder, source):
    assert read(source(0).cache(folder, key="k")) == read(source(0).cache(folder, key="k").build()) == []
    assert len(fl.Dataset.load(folder)) == 0 and command("verify", folder).status == 0


def test_a_named_tuple_keeps_the_class_that_the_pipeline_knows(folder):
    Local = collections.namedtuple("Local", "left right")
    for _ in ("cold", "warm"):
        sliced = fl.Dataset.from_tensor_slices(Local([1, 2], [3, 4]))
        mapped = fl.Dataset.range(2).map(lambda x: Local(x, x), element_spec=Local(INT, INT))
        for ds in (sliced.cache(folder), mapped.cache(folder)):
            assert {type(row) for row in [*ds.repeat(2), *ds.batch(2)]} == {Local}


def test_named_tuples_and_bfloat16_load_in_a_process_that_has_seen_neither(scripts, folder):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    fl.Dataset.from_tensor_slices(Pair(np.array([1.5, -2], bfloat16), ["a", "b"])).cache(folder).build()
    assert scripts.run("""
        batch = next(iter(fl.Dataset.load("cache").batch(2)))
        report([type(batch).__name__, str(batch.left.dtype), batch.left.tolist(), batch.right.tolist()])
    """) == ["Pair", "bfloat16", [1.5, -2], ["a", "b"]]


def test_changing_a_delivered_array_changes_no_cache(folder):
    ds = fl.Dataset.range(4).map(lambda x: np.full(3, x)).cache(folder)
    for _ in range(3):
        for number, row in enumerate(ds):
            assert row.tolist() == [number] * 3
            row[:] = -1


def test_a_pickled_dataset_finds_its_entry(folder, calls):
    ds = squared(fl.Dataset.range(20)).cache(folder).build()
    calls.take()
    assert read(pickle.loads(pickle.dumps(ds))) == squares(20) and calls.take() == []


def test_a_key_does_not_vouch_for_another_length(folder):
    read(fl.Dataset.range(100).map(lambda x: x).cache(folder, key="k").take(5))
    with pytest.raises(fl.CacheError, match=r"100 rows.*101"):
        read(fl.Dataset.range(101).map(lambda x: x).cache(folder, key="k"))


def test_what_comes_before_a_keyed_cache_still_parts_the_entries_after_it(folder):
    for index in (0, 1):
        ds = fl.Dataset.range(6).shard(2, index).cache(folder, key="k").map(lambda x: -x).cache(folder)
        assert read(ds) == [-x for x in range(index, 6, 2)]


def test_a_global_that_changes_while_an_entry_fills_does_not_spoil_it(folder, monkeypatch):
    def cached():
        return fl.Dataset.range(8).map(lambda x: x * SCALE, element_spec=INT).cache(folder)

    ds = cached()
    next(iter(ds))
    with monkeypatch.context() as patch, contextlib.suppress(fl.CacheError):
        patch.setitem(globals(), "SCALE", 100)
        read(ds)
    assert read(cached()) == list(range(0, 16, 2))


@pytest.mark.parametrize("source", [fl.Dataset.range, numbers])
def test_a_row_that_fails_is_not_stored_and_is_tried_again(folder, calls, monkeypatch, source):
    def cached():
        return squared(source(50)).cache(folder, key="k")

    monkeypatch.setenv("PROMISE_FAIL_AT", "20")
    assert read(cached().ignore_errors()) == [x for x in squares(50) if x != 400]
    assert not listing(folder)[0]["finished"]
    monkeypatch.delenv("PROMISE_FAIL_AT")
    calls.take()
    assert read(cached()) == squares(50)
    assert calls.take() == (list(range(20, 50)) if source is numbers else [20])


def test_a_generator_that_raises_has_not_ended(folder):
    def rows(fail):
        yield from range(10)
        if fail:
            raise ConnectionError
        yield from range(10, 20)

    with pytest.raises(ConnectionError):
        fl.Dataset.from_generator(lambda: rows(True)).cache(folder, key="k").build()
    assert not listing(folder)[0]["finished"]
    assert read(fl.Dataset.from_generator(lambda: rows(False)).cache(folder, key="k")) == list(range(20))


def test_a_state_from_a_cold_stream_resumes_over_the_warm_one(folder):
    def batches():
        return numbers(40).cache(folder, key="k").batch(4)

    it = iter(batches())
    first, state = [next(it) for _ in range(3)], it.state_dict()
    del it
    for _ in ("unfinished", "finished"):
        it = iter(batches())
        it.load_state_dict(state)
        assert flat([*first, *it]) == list(range(40))


def order(seed, count=40):
    return random.Random(seed).sample(range(count), count)


def run_of(seed, count=40):
    """A generator that gives the same rows in another order each time, as one over a set does."""
    return fl.Dataset.from_generator(lambda: iter(order(seed, count)), element_spec=INT)


BETWEEN = {
    "nothing": lambda ds: ds,
    "map": lambda ds: ds.map(lambda x: x),
    "parallel map": lambda ds: ds.map(lambda x: x, 2),
    "filter": lambda ds: ds.filter(lambda x: True),
    "unbatch": lambda ds: ds.batch(2).unbatch(),
    "prefetch": lambda ds: ds.prefetch(3),
    "flat_map": lambda ds: fl.Dataset.range(1).flat_map(lambda _: ds),
    "zip": lambda ds: fl.Dataset.zip(ds, fl.Dataset.counter()).map(lambda x, _: x),
    "memory cache": lambda ds: ds.cache(),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_generator_that_differs_between_runs_starts_over(folder, caplog, between):
    read(BETWEEN[between](run_of(0)).cache(folder, key="k").take(15))
    assert read(BETWEEN[between](run_of(1)).cache(folder, key="k")) == order(1)
    assert "starts over" in caplog.text
    assert read(fl.Dataset.load(folder)) == order(1)
    assert len({path.name.split("-")[2] for path in segments(folder)}) == 1


@pytest.mark.parametrize("between", BETWEEN)
def test_a_generator_that_repeats_itself_is_continued(folder, caplog, between):
    read(BETWEEN[between](run_of(0)).cache(folder, key="k").take(15))
    kept = segments(folder)
    assert read(BETWEEN[between](run_of(0)).cache(folder, key="k")) == order(0)
    assert "starts over" not in caplog.text and set(kept) <= set(segments(folder))


def test_a_generator_that_has_become_shorter_starts_over(folder):
    read(numbers(40).cache(folder, key="k").take(15))
    assert read(numbers(10).cache(folder, key="k")) == read(fl.Dataset.load(folder)) == list(range(10))


def test_runs_are_not_mixed_when_the_operators_differ_too(folder):
    read(run_of(0).cache(folder, key="k").take(15))
    assert read(run_of(1).map(lambda x: x).cache(folder, key="k")) == order(1)


@pytest.mark.parametrize("fails_at", [1, 10, 29])
@pytest.mark.parametrize("threads", [None, 2])
def test_runs_are_not_mixed_after_an_exception(folder, fails_at, threads):
    def cached(seed, bad):
        checked = run_of(seed).map(lambda x: x + 0 // int(x != bad), threads, element_spec=INT)
        return checked.cache(folder, key="k")

    with pytest.raises(ZeroDivisionError):
        cached(0, order(0)[fails_at]).build()
    assert read(cached(1, -1)) == order(1)


@pytest.mark.parametrize("dropped", range(3))
def test_runs_are_not_mixed_after_a_repair(folder, dropped):
    for count in (10, 20, 41):
        read(run_of(0).cache(folder, key="k").take(count))
    flip(segments(folder)[dropped], 0)
    assert command("verify", "--repair", folder).status == 0
    assert read(run_of(1).cache(folder, key="k")) == read(fl.Dataset.load(folder)) == order(1)


def test_a_repair_does_not_mix_runs_that_begin_alike(folder):
    def cached(seed):
        rows = [*range(40, 50), *order(seed)]
        return fl.Dataset.from_generator(lambda: iter(rows), element_spec=INT).cache(folder, key="k")

    for count in (10, 30, 51):
        read(cached(0).take(count))
    flip(segments(folder)[1], 0)
    command("verify", "--repair", folder)
    assert read(cached(1))[10:] == order(1)


def test_two_runs_at_once_each_stay_whole_and_the_first_to_end_is_kept(folder):
    first, second = (iter(run_of(seed).cache(folder, key="k")) for seed in (0, 1))
    heads = [[next(it) for _ in range(10)] for it in (first, second)]
    assert read([*heads[1], *second]) == order(1)
    assert read([*heads[0], *first]) == order(0)
    assert read(fl.Dataset.load(folder)) == order(1)
    assert command("verify", folder).status == 0 and not list(entry_of(folder).glob("*.tmp"))


def test_one_key_twice_in_a_pipeline_is_refused(folder):
    with pytest.raises(ValueError, match="key"):
        read(fl.Dataset.range(4).cache(folder, key="k").map(lambda x: x + 10).cache(folder, key="k"))


def test_stored_rows_are_not_trusted_when_the_generator_fails_to_replay_them(folder):
    failures = [ConnectionError]

    def rows():
        if failures:
            raise failures.pop()
        yield from order(1)

    read(run_of(0).cache(folder, key="k").take(10))
    ds = fl.Dataset.from_generator(rows, element_spec=INT).cache(folder, key="k")
    with contextlib.suppress(ConnectionError):
        assert read(ds) == order(1)
    assert read(ds) == order(1)


def test_a_change_in_a_folder_that_an_element_names_is_noticed(folder, tmp_path):
    clip = tmp_path / "clips" / "0"
    clip.mkdir(parents=True)
    for text in ("1", "22"):
        (clip / "frame").write_text(text)
        ds = fl.Dataset.from_tensor_slices([clip]).map(lambda path: Path(path, "frame").read_text())
        assert read(ds.cache(folder)) == [text]
