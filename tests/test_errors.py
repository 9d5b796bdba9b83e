"""Errors: their order, their types and what they say."""

import itertools
import pickle
import traceback

import feedline as fl
import numpy as np
import pytest
from promise_kit import flat, read

D = fl.Dataset


class Peculiar(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fragile(x):
    if x == 77:
        raise Peculiar(1, 2) from KeyError("cause")
    return x


class Fragile:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return fragile(index)


def text(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def until_error(elements, kind):
    seen = []
    with pytest.raises(kind) as caught:
        for element in elements:
            seen.append(element)
    return seen, caught.value


STAGES = {
    "map": lambda: D.range(200).map(fragile, name="culprit"),
    "map on threads": lambda: D.range(200).map(fragile, 3, name="culprit"),
    "map of a stream": lambda: D.range(200).filter(lambda x: True).map(fragile, 3, name="culprit"),
    "random_map": lambda: D.range(200).random_map(lambda x, rng: fragile(x), name="culprit"),
    "filter": lambda: D.range(200).filter(lambda x: fragile(x) >= 0, name="culprit"),
    "take_while": lambda: D.range(200).take_while(lambda x: fragile(x) >= 0, name="culprit"),
    "flat_map": lambda: D.range(200).flat_map(lambda x: D.from_tensors(fragile(x)), name="culprit"),
    "from_generator": lambda: D.from_generator(lambda: map(fragile, range(200)), name="culprit"),
    "from_sequence": lambda: D.from_sequence(Fragile(), name="culprit"),
}
TAILS = {
    "nothing": (lambda ds: ds, 77),
    "batch": (lambda ds: ds.batch(10), 7),
    "prefetch": (lambda ds: ds.prefetch(100).padded_batch(10), 7),
    "pool": (lambda ds: ds.batch(10).with_thread_pool(fl.ThreadPool(3)), 7),
    "cache": (lambda ds: ds.cache().repeat().batch(10), 7),
    "zip": (lambda ds: D.zip(D.counter(), ds, ds), 77),
    "concatenate": (lambda ds: D.range(3).concatenate(ds), 80),
    "unbatch": (lambda ds: ds.batch(10).unbatch(), 70),
    "window": (lambda ds: ds.sliding_window(3), 75),
    "choose": (lambda ds: D.choose_from_datasets([ds], D.range(1).repeat()), 77),
    "sample": (lambda ds: D.sample_from_datasets([ds]), 77),
    "nested": (lambda ds: D.range(1).interleave(lambda _: ds, 2, 1, 2), 77),
    "shard": (lambda ds: ds.shard(2, 1), 38),
    "distribute": (lambda ds: ds.batch(5).distribute(1, 2), 7),
    "bucket": (lambda ds: ds.batch(1).bucket_by_sequence_length(len, [9], [10, 10]), 7),
}


@pytest.mark.filterwarnings("ignore:the cache keeps")
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_functions_exception_arrives_whole_and_in_order(stage, tail):
    extend, count = TAILS[tail]
    seen, error = until_error(extend(STAGES[stage]()), Peculiar)
    assert len(seen) == count
    assert str(error) == "1 and 2" and isinstance(error.__cause__, KeyError)
    assert text(error).count("culprit") == 1 and "element 77" in text(error)
    assert "fragile" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize("stage", STAGES)
def test_an_error_beyond_what_is_taken_is_never_raised(stage):
    assert flat(STAGES[stage]().prefetch(100).take(77).batch(10)) == list(range(77))
    assert len(read(D.zip(STAGES[stage](), D.range(77)))) == 77


@pytest.mark.parametrize("stage", STAGES)
def test_a_state_saved_after_an_error_resumes_at_the_bad_element(stage):
    it = iter(STAGES[stage]().batch(10))
    until_error(it, Peculiar)
    ds = STAGES[stage]().batch(10)
    ds.load_state_dict(it.state_dict())
    assert until_error(ds, Peculiar)[0] == []


def test_a_loop_may_go_on_after_a_bad_element():
    it = iter(STAGES["map on threads"]())
    until_error(it, Peculiar)
    assert read(it) == list(range(78, 200))


def test_a_generator_that_failed_never_looks_finished():
    ds = D.from_generator(lambda: (fragile(i) for i in range(200))).cache()
    for _ in range(2):
        assert len(until_error(ds, Peculiar)[0]) == 77
    with pytest.raises(Peculiar):
        ds.build()
    assert ds.cardinality() == fl.UNKNOWN


@pytest.mark.parametrize("threads", [None, 2])
def test_stop_iteration_in_a_function_does_not_end_the_epoch(threads):
    seen, error = until_error(D.range(9).map(lambda x: x if x < 5 else next(iter(())), threads), Exception)
    assert len(seen) == 5 and "StopIteration" in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("threads", [None, 2])
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_function_reaches_the_loop(kind, threads):
    def leave(x):
        if x == 5:
            raise kind
        return x

    assert len(until_error(D.range(9).map(leave, threads).ignore_errors(), kind)[0]) <= 5


@pytest.mark.parametrize(
    ("first", "later", "words"),
    [
        (1, 0.5, ["int64", "float64"]),
        (np.int32(1), 1, ["int32", "int64"]),
        (1, True, ["int64", "bool"]),
        ("a", b"a", ["str", "bytes"]),
        ([1], [[1]], ["(1, 1)"]),
        ({"a": 1}, {"b": 1}, ['"a"', '"b"']),
        ({"a": 1}, {"a": 1, "b": 1}, ['"b"']),
        ((1, 2), (1, 2, 3), []),
        ({"a": (1, 2)}, {"a": (1, "x")}, ["a", "str"]),
        (np.datetime64(1, "s"), np.datetime64(1, "ms"), ["[s]", "[ms]"]),
    ],
)
def test_a_result_unlike_the_first_is_a_data_error(first, later, words):
    for ds in (D.from_sequence([first, later]), D.from_generator(lambda: iter([first, later]))):
        seen, error = until_error(ds, fl.DataError)
        assert len(seen) == 1 and all(word in str(error) for word in ["element 1", *words]), error


def test_joined_datasets_of_other_types_are_never_cast():
    floats = D.range(3).map(float)
    for ds in (
        lambda: D.range(3).concatenate(floats),
        lambda: D.range(3).map(int).concatenate(floats).batch(6),
        lambda: D.sample_from_datasets([D.range(3), floats]),
        lambda: D.range(2).flat_map(lambda x: floats if x else D.range(3)),
    ):
        with pytest.raises((TypeError, ValueError), match="float64"):
            read(ds())


def test_unequal_shapes_name_the_field_both_elements_and_the_cure():
    ds = D.from_sequence([{"image": np.zeros((2, 3 + (i == 13)))} for i in range(20)])
    seen, error = until_error(ds.batch(5, name="stacking"), fl.DataError)
    words = ["stacking", "image", "13", "10", "(2, 3)", "(2, 4)", "padded_batch"]
    assert len(seen) == 2 and all(word in str(error) for word in words), error


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: D.from_tensor_slices({"a": [1], "b": [1, 2]}), ValueError, "a.*b|b.*a"),
        (lambda: D.from_tensor_slices([[1], [1, 2]]), ValueError, "from_sequence"),
        (lambda: D.from_generator(iter([1])), TypeError, "needs a function"),
        (lambda: D.from_sequence(iter([1])), TypeError, "from_generator"),
        (lambda: D.range(0, 5, 0), ValueError, "step"),
        (lambda: D.range(3).repeat(-2), ValueError, "count"),
        (lambda: D.counter().shuffle(), ValueError, "buffer_size"),
        (lambda: D.range(3).filter(bool).shuffle(), ValueError, "buffer_size.*cache"),
        (lambda: D.range(3).shuffle().map(abs).skip(1), ValueError, "split.*reshuffle_each_iteration"),
        (lambda: D.range(3).split([0.7, 0.7]), ValueError, "at most 1"),
        (lambda: D.range(3).map(3), TypeError, "function"),
        (lambda: D.range(3).map(abs, 0), ValueError, "num_parallel_calls"),
        (lambda: D.range(3).unbatch(), ValueError, "scalar"),
        (lambda: D.range(3).pack(4), TypeError, "one-dimensional"),
        (lambda: D.range(3).sliding_window(0), ValueError, "size"),
        (lambda: D.range(3).batch(2).padded_batch(2, padding_values=0.5), TypeError, "cannot pad"),
        (lambda: D.sample_from_datasets([D.range(3)], [1, 2]), ValueError, "weight"),
        (lambda: D.zip(D.range(3), [1, 2]), TypeError, "[Dd]ataset"),
        (lambda: D.list_files("/no/such/folder/*"), FileNotFoundError, "no/such/folder"),
        (lambda: D.range(3)[3], IndexError, "3"),
        (lambda: D.range(3)[:2], TypeError, "take"),
        (lambda: D.range(3).filter(bool)[0], TypeError, "cache"),
        (lambda: len(D.range(3).filter(bool)), TypeError, "unknown"),
        (lambda: D.counter().reduce(0, max), ValueError, "take"),
        (lambda: D.counter().cache().build(), ValueError, "endless"),
        (lambda: read(D.range(3).flat_map(lambda x: [x])), TypeError, "Dataset"),
        (lambda: read(D.range(4).batch(2).filter(lambda x: x > 0)), (TypeError, ValueError), "filter"),
        (lambda: read(D.range(3).batch(3).batch_by_tokens(2)), fl.DataError, "max_tokens=2"),
        (lambda: read(D.range(3).batch(3).padded_batch(1, [2])), ValueError, "pad"),
        (lambda: read(D.choose_from_datasets([D.range(3)], D.range(2))), fl.DataError, "only 1"),
    ],
)
def test_a_mistake_is_explained(action, kind, message):
    with pytest.raises(kind, match=message):
        action()


@pytest.mark.parametrize(
    "make",
    [
        lambda: D.range(2**62).batch(2**61),
        lambda: D.counter().batch(2**63 - 1),
        lambda: D.counter().sliding_window(2**62, 2**62, 2**62),
        lambda: D.range(3).batch(3).padded_batch(1, [2**62]),
        lambda: D.range(3).map(fl.ops.one_hot(2**62)),
        lambda: D.range(3).batch(3).pack(2**62),
    ],
)
def test_an_absurd_size_is_an_ordinary_error(make):
    with pytest.raises((MemoryError, ValueError)) as caught:
        next(iter(make()))
    assert "panic" not in str(caught.value)


def test_extreme_numbers_do_not_overflow():
    for arguments in [(-(2**63), 2**63 - 1, 2**62), (2**63 - 1, -(2**63), -(2**63)), (5, 0)]:
        assert read(D.range(*arguments)) == list(range(*arguments))
    assert read(D.range(3).batch(2**63 - 1)) == read(D.range(3).filter(lambda x: True).batch(2**63 - 1))
    assert read(D.range(3).repeat(2**61).take(4)) == [0, 1, 2, 0]
    for ds in (D.range(5), D.range(5).filter(lambda x: True)):
        assert read(ds.shard(2**63 - 1, 1)) == [1] and read(ds.skip(2**63 - 1)) == []
        assert sorted(read(ds.shuffle(2**63 - 1))) == read(ds.prefetch(2**63 - 1)) == list(range(5))


def test_a_function_that_uses_its_own_iterator_raises():
    it = iter(D.range(3).map(lambda x: next(it)))
    with pytest.raises(fl.FeedlineError, match="iterator that called it"):
        next(it)


def test_feedlines_errors_share_a_base_and_pickle():
    error = until_error(itertools.islice(D.from_sequence([1, 0.5]), 2), fl.DataError)[1]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert all(issubclass(kind, fl.FeedlineError) for kind in (fl.DataError, fl.CacheError, fl.StateError))


@pytest.mark.parametrize("tail", [lambda ds: ds.batch(4), lambda ds: ds.map(abs, 2).batch(4)])
def test_a_stream_that_fails_delivers_all_that_came_before(tail):
    def numbers():
        yield from range(5003)
        raise KeyError("gone")

    delivered = []
    with pytest.raises(KeyError, match="gone"):
        for batch in tail(D.from_generator(numbers).shuffle(10)):
            delivered += batch.tolist()
    assert sorted(delivered) == list(range(5000))


def test_a_batch_size_that_means_everything_costs_only_what_there_is():
    assert read(D.counter().take_while(lambda x: x < 3).batch(10**12)) == [[0, 1, 2]]
    with pytest.raises(MemoryError):
        read(D.range(10).batch(10**17).distribute(0, 1, pad=True))


def test_a_batch_size_that_is_known_to_be_false_is_refused_at_once():
    with pytest.raises(ValueError, match="drop_remainder"):
        D.range(5).batch(2, element_spec=fl.Spec((2,), np.int64))
