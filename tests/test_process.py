"""Living inside a Python process: import, Ctrl-C, exit, fork and garbage collection."""

import gc
import itertools
import signal
import time
import weakref

import feedline as fl
import numpy as np
import pytest
from promise_kit import TIMEOUT, read, wait_until

D = fl.Dataset


def test_import_loads_no_framework_starts_no_thread_and_does_not_warn(scripts, tmp_path, linux):
    heavy = ["torch", "jax", "keras", "tensorflow", "ray", "pandas", "ml_dtypes", "cloudpickle"]
    for name in heavy:
        (tmp_path / f"{name}.py").touch()  # so that even an optional import would succeed
    source = """
        threads = [Path(task.path, "comm").read_text() for task in os.scandir("/proc/self/task")]
        read(fl.Dataset.range(4).map(abs).batch(2).distribute())
        report([[name for name in threads if "feedline" in name], sorted(sys.modules)])
    """
    # A debug build warns on import.
    threads, modules = scripts.run(source, PYTHONWARNINGS="error")
    assert threads == [] and set(modules).isdisjoint(heavy)


WAITS = {
    "a stuck function": "read(D.range(9).map(stuck, 2))",
    "a stuck generator": "read(D.from_generator(lambda: map(stuck, range(9))).prefetch(2))",
    "a stuck inner dataset": "read(D.range(9).interleave(lambda _: D.range(9).map(stuck), 2, 1, 2))",
    "a build": "D.range(9).map(stuck, 2).cache().build()",
    "an index": "D.range(9).map(stuck).with_thread_pool(fl.ThreadPool(1))[0]",
    "a filter that passes nothing": "read(D.counter().filter(lambda x: False))",
    "a loop in C": "collections.deque(D.counter(), 0)",
    "a native skip": "read(D.counter().batch(2, True).unbatch().skip(10**15))",
    "empty rows to pack": "read(D.from_tensors(np.zeros(0)).repeat().pack(4))",
    "empty batches": "read(D.from_tensors(np.zeros(0)).repeat().unbatch())",
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_interrupts(scripts, tmp_path, name):
    child = scripts.start(f"""
        import collections
        D = fl.Dataset
        def stuck(x):
            threading.Event().wait()
        try:
            Path("waiting").touch()
            {WAITS[name]}
        except KeyboardInterrupt:
            report("interrupted")
    """)
    child.wait_until((tmp_path / "waiting").exists, "the wait begins")
    time.sleep(0.2)
    child.process.send_signal(signal.SIGINT)
    assert child.result() == "interrupted"


@pytest.mark.parametrize(
    "pipeline",
    [
        "D.range(3000).shuffle().map(slow).batch(7)",
        "D.range(3000).map(slow, 2).filter(lambda x: x % 3 > 0).shuffle(50).batch(7)",
        "D.from_generator(lambda: map(slow, range(3000))).batch(7)",
        "D.from_generator(lambda: map(slow, range(3000))).cache().batch(7).prefetch(2)",
        "D.range(300).flat_map(lambda x: D.range(x, x + 10).map(slow)).ignore_errors().batch(7)",
    ],
)
def test_an_interrupted_iterator_goes_on_with_nothing_lost(scripts, pipeline):
    source = f"""
        D, delay = fl.Dataset, 0
        def slow(x):
            if delay and x % 20 == 0:
                time.sleep(delay)
            return x
        expected, delay = read({pipeline}), 0.002
        it, seen = iter({pipeline}), []
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(10):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                seen.extend(it)  # in C, so that no delivered batch can be dropped on the way
                time.sleep(60)
            except KeyboardInterrupt:
                pass
        delay = 0
        report(read([*seen, *it]) == expected)
    """
    assert scripts.run(source)


WORK = {
    "stuck": "threading.Event().wait()",
    "sleeping": "time.sleep(0.001)",
    "busy in Python": "while True: pass",
    "busy in NumPy": "while True: np.ones(10**5).sum()",
}


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)"])
@pytest.mark.parametrize("work", WORK)
def test_exit_abandons_running_functions(scripts, work, ending):
    child = scripts.start(f"""
        started = threading.Semaphore(0)
        def work(x):
            started.release()
            {WORK[work]}
            return x
        def consume(it):
            for _ in it:
                pass
        ds, pool = fl.Dataset.counter(), fl.ThreadPool(2)
        for ds in (ds.map(work, 2), ds.map(work).with_thread_pool(pool), ds.filter(work).prefetch(9)):
            threading.Thread(target=consume, args=[iter(ds)], daemon=True).start()
            started.acquire()
        {ending}
    """)
    assert child.process.wait(TIMEOUT) == (0 if ending == "pass" else 3)
    assert "panic" not in child.err.read_text() and "Fatal" not in child.err.read_text()


def test_exit_with_a_busy_iterator_prints_nothing(scripts):
    for _ in range(3):
        child = scripts.start("""
            import itertools
            ds = fl.Dataset.from_generator(itertools.count).map(lambda x: np.ones(9) * x, 3).prefetch(10**6)
            it = iter(ds)
            report(plain(next(it))[0])
        """)
        assert child.result() == 0 and child.err.read_text() == ""


def test_a_dataset_can_be_read_in_an_exit_handler(scripts):
    source = """
        import atexit
        ds = fl.Dataset.range(5).map(abs, 2).prefetch(2)
        atexit.register(lambda: report(read(ds)))
    """
    assert scripts.run(source) == list(range(5))


@pytest.mark.parametrize(
    "pipeline",
    [
        "D.range(3000).map(abs, 2).batch(7)",
        "D.range(3000).map(abs).cache().shuffle().batch(7).with_thread_pool(fl.ThreadPool(2))",
        "D.from_generator(lambda: iter(range(3000))).cache().batch(7).prefetch(500)",
    ],
)
def test_children_forked_while_threads_work_read_everything(scripts, pipeline):
    source = f"""
        D, statuses = fl.Dataset, []
        expected = read({pipeline})
        for _ in range(15):
            ds = {pipeline}
            it = ds.iterator(epoch=0)
            first = next(it)
            if os.fork() == 0:
                signal.alarm(20)
                del it
                sys.exit(read(ds) != expected)
            statuses.append(os.wait()[1])
            assert read([first, *it]) == expected
        report(statuses)
    """
    assert scripts.run(source) == [0] * 15


def test_a_function_may_fork(scripts):
    source = """
        def forking(x):
            if (child := os.fork()) == 0:
                os._exit(len(read(fl.Dataset.range(x).batch(1))))
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report([read(fl.Dataset.range(6).map(forking, threads)) for threads in (None, 2)])
    """
    assert scripts.run(source) == [list(range(6))] * 2


class Task:
    """Holds a dataset and an iterator that refer back to it."""

    def __init__(self, build):
        self.dataset = build(self)
        self.iterator = iter(self.dataset)
        next(self.iterator)

    def same(self, x):
        return x

    def numbers(self):
        yield from range(10**9)

    def inner(self, x):
        return D.range(10**9).map(self.same)

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return index


CYCLES = {
    "map": lambda task: D.counter().map(task.same).batch(2),
    "map on threads": lambda task: D.counter().map(task.same, 2).prefetch(2),
    "filter": lambda task: D.counter().filter(task.same).with_seed(1),
    "sequence": D.from_sequence,
    "zip and cache": lambda task: D.zip({"x": D.range(10**5).map(task.same).cache()}),
    "generator": lambda task: D.from_generator(task.numbers),
    "flat_map": lambda task: D.counter().flat_map(task.inner),
}


def collected(reference):
    gc.collect()
    return reference() is None


@pytest.mark.parametrize("keeps_iterator", [False, True])
@pytest.mark.parametrize("name", CYCLES)
def test_a_cycle_through_a_bound_method_is_collected(name, keeps_iterator):
    task = Task(CYCLES[name])
    if not keeps_iterator:
        del task.iterator
    reference = weakref.ref(task)
    del task
    wait_until(lambda: collected(reference), "the cycle is collected", timeout=10)


def test_an_iterator_keeps_its_data_and_functions_alive_and_then_lets_go():
    data = np.arange(10_000)
    reference, it = weakref.ref(data), iter(D.from_tensor_slices(data).map(lambda x: -x, 2).batch(100))
    del data
    assert not collected(reference)
    batches = list(it)
    del it
    wait_until(lambda: collected(reference), "the source is released", timeout=20)
    assert np.array_equal(np.concatenate(batches), -np.arange(10_000))


@pytest.mark.parametrize("tail", [lambda ds: ds, lambda ds: ds.prefetch(2), lambda ds: ds.cache()])
def test_dropping_an_iterator_closes_its_generator(tail):
    closed = []

    def numbers():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    assert read(itertools.islice(tail(D.from_generator(numbers)), 3)) == [0, 1, 2]
    wait_until(lambda: closed, "the generator is closed", timeout=20)


def test_an_iterator_that_has_raised_is_collected():
    def run():
        it = iter(D.range(9).map(lambda x: 1 // int(x - 4), 2))
        with pytest.raises(ZeroDivisionError):
            list(it)
        return weakref.ref(it)

    reference = run()
    wait_until(lambda: (gc.collect(), reference())[1] is None, "it is collected", timeout=10)


def test_a_multiprocessing_child_keeps_the_rows_that_it_cached(scripts, calls):
    scripts.run("""
        import multiprocessing
        cached = squared(fl.Dataset.range(100)).cache("cache")
        child = multiprocessing.get_context("fork").Process(target=lambda: [cached[i] for i in range(40)])
        child.start()
        child.join()
        read(cached)
    """)
    assert sorted(calls.take()) == list(range(100))
