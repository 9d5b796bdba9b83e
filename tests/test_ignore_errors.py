"""`ignore_errors`: what it skips, counts and refuses to hide."""

import errno
import itertools

import feedline as fl
import pytest
from promise_kit import flat, read

D = fl.Dataset


def failing(ds, bad, error=lambda: ValueError("bad row"), threads=None):
    def fragile(x):
        if x in bad:
            raise error()
        return x

    return ds.map(fragile, threads, name="culprit")


@pytest.mark.parametrize("threads", [None, 3])
def test_each_skip_is_logged_once_with_its_place(caplog, threads):
    it = iter(failing(D.range(1000), {0, 500, 999}, threads=threads).ignore_errors().batch(10))
    assert len(flat(it)) == 997 and it.skipped == 3 and type(it.skipped) is int
    assert len(caplog.messages) == 3
    for message, position in zip(caplog.messages, (0, 500, 999), strict=True):
        assert all(word in message for word in ("culprit", f"element {position}", "bad row"))


def test_the_count_covers_rounds_stages_and_inner_datasets_and_starts_anew_each_epoch():
    inner = failing(D.range(5), {1}).ignore_errors()
    ds = failing(D.range(2).flat_map(lambda _: inner), {2}).ignore_errors().repeat(3)
    for _ in range(2):
        it = iter(ds)
        assert it.skipped == 0 and read(it) == [0, 3, 4] * 6 and it.skipped == 12


@pytest.mark.parametrize("threads", [None, 3])
def test_one_more_than_the_limit_raises_in_order_and_keeps_raising(threads):
    it = iter(failing(D.range(500), {3, 100, 300}, threads=threads).ignore_errors(2))
    assert len(read(itertools.islice(it, 298))) == 298
    for _ in range(2):
        with pytest.raises(ValueError, match="max_errors=2"):
            next(it)
    assert it.skipped == 2


def test_the_limit_spans_rounds():
    ds = failing(D.range(10), {3}).ignore_errors(2)
    assert len(read(ds.repeat(2))) == 18
    with pytest.raises(ValueError, match="max_errors=2"):
        read(ds.repeat(3))


@pytest.mark.parametrize(
    "tail", [lambda ds: ds, lambda ds: ds.prefetch(50), lambda ds: ds.repeat(2).shuffle(8)]
)
def test_a_resume_neither_forgets_skips_nor_counts_them_twice(tail):
    def make():
        return tail(failing(D.range(40), {0, 9, 10, 25, 39}).ignore_errors(10))

    it = iter(make())
    length, skipped = len(read(it)), it.skipped
    for steps in range(length + 1):
        first, second = iter(make()), iter(make())
        read(itertools.islice(first, steps))
        second.load_state_dict(first.state_dict())
        assert (len(read(second)), second.skipped) == (length - steps, skipped), steps


def test_a_resume_between_rounds_keeps_the_count():
    def make():
        return failing(D.range(5), {2}).ignore_errors().repeat(3).concatenate(D.range(20))

    for steps in range(1, 32):
        first, second = iter(make()), iter(make())
        read(itertools.islice(first, steps))
        second.load_state_dict(first.state_dict())
        assert (len(read(second)), second.skipped) == (32 - steps, 3), steps


def wrapped_outage():
    error = RuntimeError("could not fetch")
    error.__cause__ = ConnectionResetError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError,
        fl.CacheError,
        ConnectionError,
        TimeoutError,
        wrapped_outage,
        lambda: OSError(errno.ENOSPC, ""),
    ],
)
def test_a_fault_of_the_machine_is_not_hidden(error):
    it = iter(failing(D.range(9), {4}, error).batch(2).ignore_errors())
    assert flat(itertools.islice(it, 2)) == [0, 1, 2, 3]
    with pytest.raises(type(error())):
        next(it)
    assert it.skipped == 0


def test_a_missing_file_is_a_bad_element():
    assert read(failing(D.range(3), {1}, FileNotFoundError).ignore_errors()) == [0, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda bad: bad.ignore_errors(),
        lambda bad: bad.ignore_errors().ignore_errors(),
        lambda bad: bad.repeat().ignore_errors(),
        lambda bad: bad.ignore_errors().repeat(),
        lambda bad: bad.ignore_errors().cache(),
        lambda bad: bad.ignore_errors().repeat().batch(2).distribute(0, 2),
    ],
)
def test_a_pass_that_fails_entirely_raises(make):
    with pytest.raises(ValueError, match="whole pass"):
        next(iter(make(failing(D.range(20), range(20)))))


def test_an_empty_input_is_not_a_failure():
    assert read(D.range(0).ignore_errors()) == []


def test_after_batch_it_skips_whole_batches():
    assert read(failing(D.range(8), {2, 3}).batch(2).ignore_errors()) == [[0, 1], [4, 5], [6, 7]]


def test_a_result_of_the_wrong_type_is_skipped():
    assert read(D.from_sequence([1, None, "a", 0.5, 2]).ignore_errors()) == [1, 2]


def test_a_cache_before_it_retries_only_what_failed():
    bad, seen = {3}, []
    ds = failing(D.range(6).map(lambda x: seen.append(x) or x), bad).cache().ignore_errors()
    assert read(ds) == [0, 1, 2, 4, 5]
    bad.clear(), seen.clear()
    assert read(ds) == list(range(6)) and seen == [3]


def test_the_spec_is_learnt_from_the_first_good_element():
    assert failing(D.range(9), {0, 1}).ignore_errors().element_spec == fl.Spec((), "int64")
