"""Epoch counters, and the states of datasets and iterators."""

import copy
import itertools
import json
import pickle

import feedline as fl
import numpy as np
import pytest
from promise_kit import flat, read

D = fl.Dataset


def numbers(n=30):
    return D.from_generator(lambda: iter(range(n)))


RANDOM = {
    "shuffle": lambda: D.range(30).shuffle(),
    "shuffled stream": lambda: numbers().shuffle(10),
    "random_map": lambda: D.range(30).random_map(lambda x, rng: rng.random()),
    "random": lambda: D.random().take(30),
    "mixture": lambda: D.sample_from_datasets([D.range(15), numbers(15).map(lambda x: -x)]),
    "inner shuffle": lambda: D.range(3).flat_map(lambda _: D.range(10).shuffle()),
    "inner random_map": lambda: D.range(3).interleave(
        lambda _: D.range(10).random_map(lambda x, rng: rng.random()), 2, 1, 2
    ),
    "shard": lambda: D.range(60).shuffle().shard(2, 1),
}
each_random = pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)


def epoch(make, n):
    return read(make().iterator(epoch=n))


@each_random
def test_each_epoch_round_and_seed_differs_and_can_be_read_again(make):
    ds = make()
    orders = [read(ds), flat(ds.batch(7)), read(ds.prefetch(3))]
    assert orders == [epoch(make, n) for n in range(3)]
    orders += [read(make().repeat(2))[30:], read(make().with_seed(1)), read(make().with_seed(2))]
    assert len(set(map(tuple, orders))) == 6


@each_random
def test_looking_advances_nothing(make):
    ds = make()
    _ = ds.element_spec, ds.cardinality(), ds.explain(), repr(ds), ds._repr_html_(), ds.state_dict()
    _ = iter(ds).state_dict(), read(ds.iterator(epoch=4)), pickle.dumps(ds)
    assert read(ds) == epoch(make, 0)


@each_random
@pytest.mark.parametrize("steps", [0, 1, 2, 29, 30, 31])
def test_a_datasets_state_continues_its_epoch_and_those_after(make, steps):
    ds = make()
    ds.set_epoch(3)
    read(itertools.islice(ds, steps))
    again = make()
    again.load_state_dict(json.loads(json.dumps(ds.state_dict())))
    expected = [epoch(make, 3)[steps:], epoch(make, 4), epoch(make, 5)][steps > 30 :]
    assert [read(again) for _ in expected] == expected


def test_datasets_that_a_function_makes_differ_from_each_other():
    assert len(set(map(tuple, read(RANDOM["inner shuffle"]().batch(10))))) == 3


def test_fixed_randomness_is_the_same_in_every_pass():
    for ds in (
        numbers().shuffle(10, reshuffle_each_iteration=False),
        D.random(rerandomize_each_iteration=False).take(9),
        D.sample_from_datasets([D.range(9), D.range(9, 18)], rerandomize_each_iteration=False),
    ):
        assert read(ds) + read(ds) == read(ds.repeat(2))


def test_an_index_reads_the_next_epoch():
    ds = D.range(30).shuffle()
    for _ in range(2):
        assert [ds[0], ds[-1]] == read(ds)[::29]


def test_iterators_that_are_read_side_by_side_have_their_own_epochs():
    make = RANDOM["shuffle"]
    ds = make()
    assert read(zip(ds, ds, strict=True)) == read(zip(epoch(make, 0), epoch(make, 1), strict=True))
    assert read(ds) == epoch(make, 2)


def test_a_stage_that_two_branches_share_keeps_them_aligned():
    shared = D.range(30).shuffle()
    ds = D.zip(shared, shared.map(lambda x: -x))
    assert [read(ds) for _ in range(2)] == [[[x, -x] for x in epoch(RANDOM["shuffle"], n)] for n in range(2)]
    assert all(a == -b for a, b in ds.with_seed(5))


def test_set_epoch_keeps_a_loaded_state_only_in_its_own_epoch():
    make = RANDOM["shuffle"]
    it = make().iterator(epoch=2)
    next(it)
    for n, expected in [(2, epoch(make, 2)[1:]), (3, epoch(make, 3))]:
        ds = make()
        ds.load_state_dict(it.state_dict())
        ds.set_epoch(n)
        assert read(ds) == expected


def test_a_loaded_state_survives_looks_copies_and_a_rebuilt_tail():
    make = RANDOM["shuffle"]
    it = iter(make())
    next(it)
    ds, rest = make(), epoch(make, 0)[1:]
    ds.load_state_dict(it.state_dict())
    assert ds.state_dict() == it.state_dict()
    assert read(ds.iterator(epoch=0)) == epoch(make, 0)
    assert read(pickle.loads(pickle.dumps(ds))) == read(copy.deepcopy(ds)) == rest
    assert read(ds.prefetch(2)) == rest
    assert read(ds) == epoch(make, 1)


def test_a_state_that_is_loaded_into_a_used_dataset_is_its_state():
    ds = D.range(30).shuffle()
    it = iter(ds)
    next(it)
    early = ds.state_dict()
    read(it), read(ds)
    ds.load_state_dict(early)
    assert ds.state_dict() == early


def test_set_epoch_shows_in_the_state_between_epochs():
    make = RANDOM["shuffle"]
    ds, again = make(), make()
    read(ds)
    ds.set_epoch(7)
    again.load_state_dict(ds.state_dict())
    assert read(again) == read(ds) == epoch(make, 7)


@each_random
def test_an_iterator_can_be_rewound_even_from_its_end(make):
    it = iter(make())
    next(it)
    state, rest = it.state_dict(), read(it)
    assert next(it, None) is None
    it.load_state_dict(state)
    assert read(it) == rest


def test_a_state_whose_numbers_became_numpy_values_still_loads():
    def converted(value):
        if isinstance(value, dict):
            return {key: converted(item) for key, item in value.items()}
        if isinstance(value, list):
            return tuple(map(converted, value))
        return np.array(value) if isinstance(value, int) else value

    it, again = iter(numbers().shuffle(7)), numbers().shuffle(7)
    read(itertools.islice(it, 10))
    again.load_state_dict(converted(it.state_dict()))
    assert read(again) == read(it)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: None,
        lambda state: {},
        lambda state: json.dumps(state),
        lambda state: {**state, "version": 2},
        lambda state: {**state, "delivered": -1},
        lambda state: {**state, "delivered": 31},
        lambda state: {**state, "epochs": []},
        lambda state: {**state, "epochs": [object()]},
    ],
)
@pytest.mark.parametrize("name", ["shuffle", "shuffled stream"])
def test_a_damaged_state_is_a_state_error(name, damage):
    it = iter(RANDOM[name]())
    next(it)
    with pytest.raises(fl.StateError):
        it.load_state_dict(damage(it.state_dict()))
        next(it)


def test_a_foreign_state_shows_both_pipelines():
    with pytest.raises(fl.StateError, match=r"(?s)saved from.*seed=1.*loaded into.*seed=2"):
        D.range(9).shuffle(seed=2).load_state_dict(D.range(9).shuffle(seed=1).state_dict())
    for other in (D.range(9).shuffle().with_seed(1), D.from_tensor_slices(np.arange(9)).shuffle()):
        with pytest.raises(fl.StateError):
            other.load_state_dict(D.range(9).shuffle().state_dict())
    for source in (D.from_tensor_slices, D.from_sequence):
        with pytest.raises(fl.StateError):
            source([1, 2]).load_state_dict(source([1, 2, 3]).state_dict())


def test_threads_buffers_and_names_may_change_between_saving_and_loading():
    it = iter(numbers().map(abs).shuffle(7).batch(2))
    next(it)
    ds = numbers().map(abs, 3, name="new").prefetch(4).shuffle(7).batch(2).with_thread_pool(fl.ThreadPool(2))
    ds.load_state_dict(it.state_dict())
    assert read(ds) == read(it)


def test_a_generator_that_has_become_shorter_is_a_state_error():
    it = iter(numbers(30))
    read(itertools.islice(it, 20))
    ds = numbers(10)
    with pytest.raises(fl.StateError, match="from_generator"):
        ds.load_state_dict(it.state_dict())
        read(ds)


def test_a_finite_repeat_goes_on_after_an_empty_round():
    firsts = D.range(4).shuffle().take(1)
    expected = [x for x in firsts.repeat(100).iterator(epoch=0) if x < 2]
    assert read(firsts.filter(lambda x: x < 2).repeat(100)) == expected


def test_a_cached_stream_of_another_length_refuses_the_state():
    it = iter(numbers(9).cache().shuffle().batch(2))
    next(it)
    ds = numbers(12).cache().shuffle().batch(2)
    with pytest.raises(fl.StateError):
        ds.load_state_dict(it.state_dict())
        read(ds)


def test_a_datasets_state_is_that_of_the_iterator_last_made_or_read():
    ds = D.range(10).shuffle().batch(2)
    first = iter(ds)
    next(first)
    second = iter(ds)
    assert ds.state_dict() == second.state_dict() != first.state_dict()
    next(first)
    assert ds.state_dict() == first.state_dict()
