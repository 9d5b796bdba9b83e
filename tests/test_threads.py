"""Which threads run functions, and how many."""

import collections
import itertools
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import feedline as fl
import pytest
from promise_kit import TIMEOUT, flat, read, wait_until

D = fl.Dataset


class Witness:
    """An identity function that notes the threads it runs on."""

    def __init__(self):
        self.names, self.threads = set(), set()

    def __call__(self, x):
        self.names.add(threading.current_thread().name)
        self.threads.add(threading.get_ident())
        return x

    def ran_on(self, pool):
        return self.names and all(name.startswith(pool) for name in self.names)


STAGES = {
    "map": lambda see: D.range(300).map(see),
    "filter": lambda see: D.range(300).filter(lambda x: see(x) >= 0),
    "generator": lambda see: D.from_generator(lambda: map(see, range(300))),
    "flat_map": lambda see: D.range(30).flat_map(lambda x: D.range(10 * see(x), 10 * x + 10).map(see)),
    "cached": lambda see: D.range(300).map(see).cache(),
    "cached stream": lambda see: D.from_generator(lambda: map(see, range(300))).cache().shuffle(),
}


@pytest.mark.parametrize("name", STAGES)
def test_functions_stay_on_the_iterating_thread_unless_they_are_moved(name):
    here, pool = threading.get_ident(), fl.ThreadPool(2, name="loader")
    plain, ahead, pooled = Witness(), Witness(), Witness()
    for ds in (
        STAGES[name](plain).map(fl.ops.cast("i4")).batch(7),
        STAGES[name](ahead).batch(7).prefetch(2),
        STAGES[name](pooled).batch(7).with_thread_pool(pool),
    ):
        assert sorted(flat(ds)) == list(range(300))
    assert plain.threads == {here} and here not in ahead.threads
    assert pooled.ran_on("loader") and len(pooled.threads) <= 2, pooled.names


def test_a_function_before_or_after_a_threaded_one_stays_on_the_iterating_thread():
    before, after = Witness(), Witness()
    read(D.range(500).map(before).map(abs, 3).map(after).batch(4))
    assert before.threads == after.threads == {threading.get_ident()}


@pytest.mark.parametrize("name", STAGES)
def test_the_nearest_pool_downstream_wins(name):
    first, second = Witness(), Witness()
    inner, outer = fl.ThreadPool(1, name="inner"), fl.ThreadPool(1, name="outer")
    ds = STAGES[name](first).with_thread_pool(inner).map(second, 4).batch(7).with_thread_pool(outer)
    assert sorted(flat(ds)) == list(range(300))
    assert first.ran_on("inner") and second.ran_on("outer"), (first.names, second.names)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", STAGES)
def test_pools_that_wait_for_each_other_serve_several_iterators(name, size):
    pool, other, results = fl.ThreadPool(size), fl.ThreadPool(size), []
    ds = STAGES[name](abs).with_thread_pool(pool).prefetch(3).map(abs).with_thread_pool(other)
    ds = D.zip(ds, ds.map(abs, 2)).map(min).batch(7).with_thread_pool(pool)
    for _ in range(4):
        # As daemons, so that a deadlock fails this test and does not hang the others.
        threading.Thread(target=lambda: results.append(sorted(flat(ds))), daemon=True).start()
    wait_until(lambda: len(results) == 4, "every iterator has ended", timeout=30)
    assert results == [list(range(300))] * 4


def test_a_pool_may_be_read_both_directly_and_through_another():
    pooled = D.range(30).filter(bool).map(abs).with_thread_pool(fl.ThreadPool(1))
    ds = pooled.concatenate(pooled.map(abs).with_thread_pool(fl.ThreadPool(2)))
    assert [read(ds) for _ in range(100)] == [list(range(1, 30)) * 2] * 100


def test_a_function_may_read_a_dataset_on_its_own_pool():
    pool = fl.ThreadPool(1)
    ds = D.range(20).map(lambda n: sum(D.range(n).map(abs).with_thread_pool(pool), n * 0))
    assert read(ds.with_thread_pool(pool)) == [sum(range(n)) for n in range(20)]


def test_an_idle_iterator_does_not_hold_a_shared_pool():
    pool = fl.ThreadPool(1)
    idle = [iter(D.from_generator(itertools.count).with_thread_pool(pool)) for _ in range(3)]
    assert [next(it) for it in idle] == [0] * 3
    assert len(read(D.range(1000).map(abs).with_thread_pool(pool))) == 1000


@pytest.mark.parametrize("pool", [None, 8])
@pytest.mark.parametrize("stream", [False, True])
def test_num_parallel_calls_is_reached_and_never_exceeded(stream, pool):
    lock, running, peaks = threading.Lock(), collections.Counter(), set()

    def busy(x):
        with lock:
            running["now"] += 1
            peaks.add(running["now"])
        time.sleep(0.002)
        with lock:
            running["now"] -= 1
        return x

    ds = (D.from_generator(itertools.count) if stream else D.counter()).map(busy, 3).batch(4)
    it = iter(ds.with_thread_pool(fl.ThreadPool(pool)) if pool else ds)
    assert flat(itertools.islice(it, 25)) == list(range(100))
    wait_until(lambda: len(next(it)) and 3 in peaks, "three calls overlap", timeout=20)
    assert max(peaks) == 3


def test_thread_locals_last_from_call_to_call_and_epoch_to_epoch():
    local, opened = threading.local(), []

    def use(x):
        if not hasattr(local, "handle"):
            local.handle = opened.append(x)
        return x

    ds = D.range(2000).map(use).batch(5).with_thread_pool(fl.ThreadPool(2))
    assert read(ds) == read(ds) and 1 <= len(opened) <= 2


def test_prefetch_works_while_the_loop_is_away():
    made = []
    it = iter(D.counter().map(lambda x: made.append(x) or x).prefetch(50))
    assert next(it) == 0
    wait_until(lambda: len(made) > 50, "the buffer is full")


def test_threads_that_share_an_iterator_get_each_element_once():
    it = iter(D.range(5000).map(abs).batch(3))
    with ThreadPoolExecutor(4) as threads:
        assert sorted(flat(threads.map(flat, [it] * 4))) == list(range(5000))


def test_a_state_can_be_saved_while_another_thread_waits_for_data():
    entered, released = threading.Event(), threading.Event()

    def gated(x):
        entered.set()
        released.wait(TIMEOUT)
        return x

    it = iter(D.range(5).map(gated))
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(next, it)
        entered.wait(TIMEOUT)
        state = it.state_dict()
        released.set()
        assert waiting.result() == 0
    it.load_state_dict(state)
    assert read(it) == list(range(5))


def test_a_new_thread_does_not_take_the_name_of_one_that_has_ended():
    witness = Witness()
    for _ in range(20):
        read(D.range(9).map(Witness()).with_thread_pool(fl.ThreadPool(1, name="ended")))
        read(D.range(9).map(witness).prefetch(2))
    assert witness.ran_on("feedline"), witness.names


def test_a_pools_threads_are_named_for_profilers_and_end_with_it(linux):
    def count():
        names = []
        for task in os.scandir("/proc/self/task"):
            try:
                with open(f"{task.path}/comm") as comm:
                    names.append(comm.read())
            except OSError:  # it has just ended
                continue
        return sum(name.startswith("fleeting") for name in names)

    ds = D.range(100).map(abs).with_thread_pool(fl.ThreadPool(3, name="fleeting"))
    assert len(read(ds)) == 100
    wait_until(lambda: count() == 3, "the threads have their names", timeout=20)
    del ds
    wait_until(lambda: count() == 0, "the threads have ended", timeout=20)


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_bad_thread_count_in_the_environment_is_named(scripts, value):
    source = """
        try:
            read(fl.Dataset.range(10**5).batch(10))
        except ValueError as error:
            report(str(error))
    """
    assert "FEEDLINE_THREADS" in scripts.run(source, FEEDLINE_THREADS=value)


@pytest.mark.parametrize("tail", [lambda ds: ds, lambda ds: ds.map(abs), lambda ds: ds.prefetch(1)])
def test_a_generator_can_wait_for_the_loop(tail):
    requests = queue.Queue()
    it = iter(tail(D.from_generator(lambda: iter(requests.get, None))))
    for number in range(200):
        requests.put(number)
        assert next(it) == number
    requests.put(None)


def test_a_parallel_interleave_opens_its_datasets_side_by_side():
    meeting = threading.Barrier(4, timeout=TIMEOUT)

    def opened(x):
        meeting.wait()
        return D.range(x, x + 1)

    assert read(D.range(16).interleave(opened, 4, num_parallel_calls=4)) == list(range(16))


def test_two_pools_can_fill_one_cache_that_needs_one_of_them():
    inner, outer = fl.ThreadPool(1), fl.ThreadPool(4)
    for _ in range(30):
        cached = D.range(40).map(abs).map(abs).with_thread_pool(inner).cache()
        pairs = D.zip(cached, cached.shuffle().filter(lambda x: True).with_thread_pool(outer))
        assert sorted(second for _, second in read(pairs)) == list(range(40))
