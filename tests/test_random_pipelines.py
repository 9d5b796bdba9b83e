"""Random pipelines give what a plain-Python model gives, on any threads and after any resume.

FEEDLINE_TEST_CASES=5000 checks more of them, and FEEDLINE_TEST_FIRST_CASE=N starts at seed N.
"""

import contextlib
import itertools
import json
import logging
import os
import random
import tempfile
import warnings
from pathlib import Path

import feedline as fl
import numpy as np
import pytest
from pipeline_model import Builder, Generator, Pass, Unmodelled, exact, leafwise

CASES, FIRST = int(os.getenv("FEEDLINE_TEST_CASES", "300")), int(os.getenv("FEEDLINE_TEST_FIRST_CASE", "0"))
SEEDS = range(FIRST, FIRST + CASES)
LONG_EVERY = 20  # Long inputs cross the sizes at which the core's chunks grow.
GROUP = 50


def expect(elements, wanted, what):
    got = [exact(element) for element in elements]
    if got != wanted:
        at = next(i for i in itertools.count() if got[i : i + 1] != wanted[i : i + 1])
        difference = f"at {at}, {got[at : at + 1]} for {wanted[at : at + 1]}"
        raise AssertionError(f"{what}: {len(got)} elements for {len(wanted)}; {difference}")


def saved(it):
    return json.loads(json.dumps(it.state_dict()))


def check_facts(ds, wanted, rng):
    assert ds.cardinality() in (len(wanted), fl.UNKNOWN)
    if wanted and ", random access" in ds.explain().splitlines()[-1]:
        index = rng.randrange(len(wanted))
        expect([ds[index]], [wanted[index]], f"ds[{index}]")


def check_spec(ds):
    def fits(spec, leaf):
        strings = isinstance(spec.dtype, type)
        leaf = np.asarray(leaf, object if strings else None)
        assert strings or leaf.dtype == spec.dtype
        assert all(dim in (None, actual) for dim, actual in zip(spec.shape, leaf.shape, strict=True))

    elements = list(itertools.islice(ds.iterator(epoch=0), 100))
    try:
        spec = ds.element_spec
    except ValueError as error:
        assert "no element to learn" in str(error)  # of a branch that happens to be empty
        return
    for element in elements:
        leafwise(fits, spec, element)


def check_resumes(fresh, epochs, stops, rng):
    ds = fresh()
    ds.set_epoch(1)
    it, states = iter(ds), {}
    for position in range(len(epochs[1]) + 1):
        if position in stops:
            states[position] = saved(it)
        expect(itertools.islice(it, 1), epochs[1][position : position + 1], f"element {position}")
    finished = saved(it)
    for first, state in states.items():
        second = rng.choice([first, min(first + 1, len(epochs[1])), rng.randint(first, len(epochs[1]))])
        it = iter(rng.choice([fresh, lambda: ds])())
        it.load_state_dict(state)
        expect(itertools.islice(it, second - first), epochs[1][first:second], f"resumed at {first}")
        again = rng.choice([fresh, lambda: ds])()
        again.load_state_dict(saved(it))
        expect(again, epochs[1][second:], f"resumed at {first}, then at {second}")
    expect(again, epochs[2], "the epoch after a resume")
    again = fresh()
    again.load_state_dict(finished)
    expect(again, epochs[2], "resumed after the end")


def check(seed, folder):
    """Returns whether the model had an answer."""
    rng, long, folders = random.Random(seed), seed % LONG_EVERY == 0, itertools.count()
    stage = Generator(seed, folder, long).pipeline()
    try:
        epochs = [[exact(element) for element in stage.model(Pass(epoch))] for epoch in range(3)]
    except Unmodelled:
        return False

    def fresh():
        """Its memory caches are cold, and its disk caches sometimes."""
        return Builder(folder / (f"cold-{next(folders)}" if rng.random() < 0.15 else "warm"))(stage)

    with blaming(seed, stage):
        ds = Builder(folder / "warm")(stage)
        assert ds.cardinality() in (len(epochs[0]), fl.UNKNOWN)
        for epoch in (0, 1):
            expect(ds, epochs[epoch], f"epoch {epoch}")
        check_facts(ds, epochs[2], rng)
        check_spec(fresh())
        for threads in (1, 2, 5):
            pooled = fresh().with_thread_pool(fl.ThreadPool(threads))
            expect(pooled.iterator(epoch=2), epochs[2], f"on {threads} threads")
        stops = range(len(epochs[1]) + 1)
        if long or len(stops) > 60:
            edges = [stop for stop in (1, 9, 73, 585, 4681, stops[-1]) if stop in stops]
            stops = {*rng.choices(edges, k=2), *rng.choices(stops, k=2 if long else 20)}
        check_resumes(fresh, epochs, stops, rng)
    return True


def check_endless_ranks(seed, folder):
    """A rank's share of an endless stream has no model, but it never ends, and it resumes."""
    rng, generator = random.Random(seed), Generator(seed, folder, long=False)
    stage = generator.grow(generator.source(), rng.randint(1, 5))
    try:
        for epoch in range(3):
            list(itertools.islice(generator.endless(stage, Pass(epoch)), 50))
    except Unmodelled:
        return False
    world = rng.randint(2, 4)
    rank, size = rng.randrange(world), rng.randint(1, 3)
    stage = stage.then(f"repeat().padded_batch({size}).distribute({rank}, {world}).take(12)", None)

    def fresh():
        return Builder(folder / "warm")(stage)

    with blaming(seed, stage):
        try:
            epochs = [list(map(exact, fresh().iterator(epoch=epoch))) for epoch in range(3)]
        except ValueError as error:
            assert "already cuts the data" in str(error)
            return False
        assert list(map(len, epochs)) == [12] * 3
        expect(fresh().with_thread_pool(fl.ThreadPool(3)), epochs[0], "on 3 threads")
        check_resumes(fresh, epochs, range(13), rng)
    return True


@contextlib.contextmanager
def blaming(seed, stage):
    try:
        yield
    except BaseException as error:
        error.add_note("\n".join([f"seed {seed}:", *stage.lines({})]))
        raise


@contextlib.contextmanager
def quietly():
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    finally:
        logging.disable(logging.NOTSET)


def check_all(seeds, check=check):
    checked = 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, quietly():
            checked += check(seed, Path(folder))
    return checked


@pytest.mark.parametrize("first", SEEDS[::GROUP])
def test_a_random_pipeline_matches_its_model(first):
    seeds = range(first, min(first + GROUP, SEEDS.stop))
    assert check_all(seeds) >= len(seeds) * 3 // 4


@pytest.mark.parametrize("first", SEEDS[:: 4 * GROUP])
def test_a_random_endless_pipeline_is_distributed_and_resumes(first):
    assert check_all(range(first, first + GROUP), check_endless_ranks) >= GROUP // 2


@pytest.mark.parametrize("threads", [1, 7])
def test_the_default_pool_may_have_any_size(scripts, threads):
    source = f"""
        from test_random_pipelines import check_all
        report(check_all(range({threads} * 10**6, {threads} * 10**6 + 40)))
    """
    assert scripts.run(source, FEEDLINE_THREADS=threads) >= 30
