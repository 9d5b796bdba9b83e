"""Resuming under another world size or batch size."""

import itertools
import json
import random

import feedline as fl
import pytest
from promise_kit import flat, read, squared

D = fl.Dataset


def run(make, world, state, steps, rng):
    """Runs every rank. Gives the rows step by step, the number of steps, and one rank's state."""
    shares, states = [], []
    for rank in range(world):
        it = iter(make(rank))
        if state is not None:
            it.load_state_dict(state)
        shares.append(read(itertools.islice(it, steps)))
        states.append(json.loads(json.dumps(it.state_dict())))
    return flat(flat(zip(*shares, strict=True))), len(shares[0]), rng.choice(states)


INPUTS = {
    "shuffled": lambda: D.range(203).shuffle(),
    "repeated before": lambda: D.range(67).shuffle(16).repeat(3),
    "augmented": lambda: D.range(203).shuffle().random_map(lambda x, rng: x + rng.random()),
    "cached stream": lambda: D.from_generator(lambda: iter(range(203))).cache().shuffle(),
    "endless": lambda: D.range(50).shuffle().repeat(),
    "mixed": lambda: D.sample_from_datasets([D.range(9).shuffle().repeat(), D.counter(100)]),
}
TAILS = {
    "none": lambda ds: ds,
    "map": lambda ds: ds.map(lambda batch: batch, 2).prefetch(2),
    "native": lambda ds: ds.map(fl.ops.cast("f8")).with_thread_pool(fl.ThreadPool(2)),
    "repeat": lambda ds: ds.repeat(3),
    "endless repeat": lambda ds: ds.map(lambda batch: batch).repeat(),
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("name", INPUTS)
def test_a_job_that_is_resized_many_times_sees_the_same_rows_in_the_same_order(name, tail):
    whole = TAILS[tail](INPUTS[name]().batch(1)).take(4000)
    whole, endless = flat(whole), len(read(whole)) == 4000
    for seed in range(8):
        rng, seen, state = random.Random(seed), [], None
        for _ in range(10):
            world, size, steps = rng.randint(1, 4), rng.choice([2, 3, 8, 20]), rng.choice([0, 1, 1, 2, 5])

            def make(rank, world=world, size=size):
                ds = INPUTS[name]().batch(size).distribute(rank, world, pad=True)
                return TAILS[tail](ds.map(lambda batch, mask: batch[mask]))

            rows, taken, state = run(make, world, state, steps, rng)
            seen += rows
            assert seen == whole[: len(seen)], seed
            if taken < steps:
                assert len(seen) == len(whole) and not endless
                break


@pytest.mark.parametrize(("world", "size"), [(1, 1), (1, 9), (2, 2), (3, 4), (5, 3)])
def test_the_rest_is_split_evenly_from_every_step(world, size):
    rng = random.Random(0)
    for steps in range(8):
        seen, _, state = run(lambda r: D.range(41).batch(3).distribute(r, 2), 2, None, steps, rng)
        left = 41 - len(seen)
        ranks = [D.range(41).batch(size).distribute(rank, world) for rank in range(world)]
        if left < world * -(-left // (world * size)):
            with pytest.raises(ValueError, match="pad=True"):
                run(ranks.__getitem__, world, state, None, rng)
            continue
        rest, taken, _ = run(ranks.__getitem__, world, state, None, rng)
        assert seen + rest == list(range(41)) and taken == -(-left // (world * size))


def test_a_state_saved_straight_after_a_resize_loses_nothing():
    it = iter(D.range(20).batch(2))
    next(it)
    for _ in range(3):
        state, it = it.state_dict(), iter(D.range(20).batch(8))
        it.load_state_dict(state)
    assert flat(it) == list(range(2, 20))


def test_drop_remainder_keeps_batches_full_and_later_rounds_whole():
    def make(world, size):
        return lambda rank: D.range(50).batch(size, True).distribute(rank, world).repeat(2)

    rng = random.Random(0)
    seen, _, state = run(make(2, 3), 2, None, 1, rng)
    rest, steps, _ = run(make(3, 4), 3, state, None, rng)
    assert (seen + rest, steps) == ([*range(6 + 36), *range(48)], 3 + 4)


@pytest.mark.parametrize("repeat_first", [False, True])
def test_take_counts_the_steps_that_the_loop_has_had(repeat_first):
    def make(world, size):
        if repeat_first:
            return lambda rank: D.range(30).repeat().batch(size).distribute(rank, world).take(12)
        return lambda rank: D.range(30).batch(size).distribute(rank, world).repeat().take(12)

    rng, seen, state, total = random.Random(0), [], None, 0
    for world, size, steps in [(2, 2, 3), (3, 5, 4), (1, 1, 2), (1, 7, None)]:
        rows, taken, state = run(make(world, size), world, state, steps, rng)
        seen, total = seen + rows, total + taken
    assert total == 12 and seen == [i % 30 for i in range(len(seen))]


def test_a_single_process_state_resumes_ranks_and_the_next_epoch_is_whole(monkeypatch):
    def make():
        return D.range(60).shuffle().batch(5).distribute()

    ds = make()
    read(ds)
    seen = flat(itertools.islice(ds, 3))
    state, rest, following = ds.state_dict(), [], []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        ds = make()
        ds.load_state_dict(state)
        rest.append(read(ds))
        following.append(read(ds))
    orders = [read(D.range(60).shuffle().iterator(epoch=epoch)) for epoch in (1, 2)]
    assert [seen + flat(flat(zip(*rest, strict=True))), flat(flat(zip(*following, strict=True)))] == orders


def test_a_resized_job_computes_only_what_is_left(calls):
    it = iter(squared(D.range(1000)).batch(10).distribute(0, 2))
    read(itertools.islice(it, 40))
    state = it.state_dict()
    del it
    calls.take()
    for rank in range(4):
        ds = squared(D.range(1000)).batch(7).distribute(rank, 4)
        ds.load_state_dict(state)
        read(ds)
    assert sorted(calls.take()) == list(range(800, 1000))


def test_a_stream_cannot_change_its_batch_size():
    def make(size):
        return D.range(50).filter(lambda x: True).batch(size)

    it = iter(make(4))
    next(it)
    with pytest.raises(fl.StateError, match=r"batch\(4\).*batch\(5\).*random access"):
        make(5).load_state_dict(it.state_dict())


def test_a_state_at_a_billion_elements_is_small_and_resumes_without_reading():
    def make(size):
        return D.range(10**12).shuffle().batch(size).distribute(0, 1)

    it = iter(make(1000))
    next(it)
    state = it.state_dict()
    state["delivered"], state["elastic"]["elements"] = 10**6, 10**9
    it = iter(make(3))
    it.load_state_dict(state)
    order = D.range(10**12).shuffle()
    assert next(it).tolist() == [order[10**9 + i] for i in range(3)]
    assert len(json.dumps(it.state_dict())) < 1000
