"""Several writers of one entry, some of which die, pause, fork or run out of room."""

import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import feedline as fl
import pytest
from promise_kit import TIMEOUT, flat, read, squared, squares
from test_cache_kit import INT, command, entry_of, listing, numbers, segments

SOURCES = {"indexed": "fl.Dataset.range({})", "stream": "fl.Dataset.from_generator(lambda: iter(range({})))"}
BARRIER = """
        Path(f"ready-{os.getpid()}").touch()
        wait_until(lambda: len(list(Path().glob("ready-*"))) == 3, "all three have started")
"""

# A file system whose locks all end in LOCK_ERRNO, or are all granted if that is 0. It has no hard links.
SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#define REPLACE(name) int name(int fd, int command, ...) {                            \
    va_list rest;                                                                     \
    va_start(rest, command);                                                          \
    void *argument = va_arg(rest, void *);                                            \
    va_end(rest);                                                                     \
    if (command != F_OFD_SETLK && command != F_SETLK)                                 \
        return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(fd, command, argument); \
    close(creat("a lock was asked for", 0644));                                       \
    errno = atoi(getenv("LOCK_ERRNO"));                                               \
    return errno ? -1 : 0;                                                            \
}
REPLACE(fcntl)
REPLACE(fcntl64)

int linkat(int from_at, const char *from, int to_at, const char *to, int flags) {
    errno = EPERM;
    return -1;
}
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs LD_PRELOAD and a C compiler")
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    compiler = ["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-", "-ldl"]
    subprocess.run(compiler, input=SHIM, text=True, check=True, timeout=TIMEOUT)
    return library


@contextlib.contextmanager
def full_disk():
    """No file of this process can grow, so nothing in here may print."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def cached_range(count, folder):
    return fl.Dataset.range(count).map(lambda x: x, element_spec=INT).cache(folder, key="k")


def test_writers_that_are_killed_at_random_leave_a_sound_entry():
    arguments = [sys.executable, Path(__file__).with_name("crash_cache.py"), "--kills", "60"]
    outcome = subprocess.run(arguments, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout)["kills"] >= 60


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("locks", ["always granted", "ENOLCK", "ENOSYS"])
def test_an_entry_is_right_without_locks_or_links(scripts, shim, tmp_path, folder, calls, locks, source):
    script = f"""{BARRIER}
        report(read(squared({SOURCES[source].format(200)}).cache("cache", key="k").build()))
    """
    env = {"LD_PRELOAD": shim, "LOCK_ERRNO": getattr(errno, locks, 0), "PROMISE_DELAY": 0.001}
    children = [scripts.start(script, **env) for _ in range(3)]
    assert [child.result() for child in children] == [squares(200)] * 3
    assert (tmp_path / "a lock was asked for").exists()
    assert read(fl.Dataset.load(folder)) == squares(200) and command("verify", folder).status == 0


def test_one_build_reads_a_stream_while_the_others_wait(scripts, calls):
    script = f"""{BARRIER}
        report(read(squared({SOURCES["stream"].format(300)}).cache("cache", key="k").build()))
    """
    children = [scripts.start(script, PROMISE_DELAY=0.001) for _ in range(3)]
    assert [child.result() for child in children] == [squares(300)] * 3
    assert len(calls.take()) < 3 * 300


def test_a_stopped_build_is_taken_over_and_can_go_on_afterwards(scripts, folder):
    script = f"""
        def stop_once(x):
            if x == 20 and sys.argv[2] == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            return x
        source = {SOURCES["indexed"].format(100)}
        if sys.argv[1] == "stream":
            source = {SOURCES["stream"].format(100)}
        report(read(source.map(stop_once).cache("cache", key=sys.argv[1]).build()))
    """
    # Both kinds at once, since each takeover waits for seconds.
    stopped = [scripts.start(script, source, "stop") for source in SOURCES]
    for child in stopped:
        assert os.WIFSTOPPED(os.waitpid(child.process.pid, os.WUNTRACED)[1])
    others = [scripts.start(script, source, "run") for source in SOURCES]
    assert [child.result() for child in others] == [list(range(100))] * 2
    for child in stopped:
        child.process.send_signal(signal.SIGCONT)
        assert child.result() == list(range(100))
    assert command("verify", folder).status == 0
    assert all(read(fl.Dataset.load(folder, key=source)) == list(range(100)) for source in SOURCES)


def test_slow_rows_reach_the_disk_before_their_batch_is_complete(scripts, folder, calls):
    # A batch would take an hour, so rows that are kept only with their batch are never seen.
    script = """
        source = fl.Dataset.range(200_000)
        if sys.argv[1] == "stream":
            source = fl.Dataset.from_generator(lambda: iter(range(200_000)))
        ds = squared(source).cache("cache", key=sys.argv[1])
        next(iter((ds.shuffle() if sys.argv[1] == "shuffled" else ds).batch(200_000)))
    """
    kinds = ("ordered", "shuffled", "stream")
    children = [scripts.start(script, kind, PROMISE_DELAY=0.02) for kind in kinds]

    def all_saved():
        return len({path.parent for path in segments(folder)}) == len(kinds)

    children[0].wait_until(lambda: all_saved() or len(calls.peek()) > 3 * 1000, "each has worked for 20 s")
    assert all_saved()


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("source", SOURCES)
def test_an_exit_with_a_live_iterator_loses_no_delivered_row(scripts, folder, calls, source, ending):
    child = scripts.start(f"""
        it = iter(squared({SOURCES[source].format(1000)}).cache("cache", key="k"))
        for _ in range(100):
            next(it)
        {ending}
    """)
    child.process.wait(TIMEOUT)
    assert listing(folder)[0]["rows"] >= 100
    assert not list(Path(folder).glob("*/*.tmp"))


@pytest.mark.parametrize("source", SOURCES)
def test_ctrl_c_in_build_keeps_the_work(scripts, folder, calls, source):
    script = f'squared({SOURCES[source].format(100_000)}).cache("cache", key="k").build()'
    child = scripts.start(script, PROMISE_DELAY=0.002)
    child.wait_until(lambda: len(calls.peek()) >= 200, "it has done some work")
    child.process.send_signal(signal.SIGINT)
    child.process.wait(TIMEOUT)
    assert "KeyboardInterrupt" in child.err.read_text()
    assert listing(folder)[0]["rows"] >= 50


@pytest.mark.parametrize("source", SOURCES)
def test_a_forked_child_fills_the_entry_and_leaves_its_parents_segment_alone(scripts, folder, calls, source):
    assert (
        scripts.run(f"""
        ds = squared({SOURCES[source].format(300)}).cache("cache", key="k")
        it = iter(ds)
        first = [next(it) for _ in range(20)]
        for count in (50, 301):
            child = os.fork()
            if child == 0:
                sys.exit(read(ds.take(count)) != squares(300)[:count])
            assert os.waitpid(child, 0)[1] == 0
        report([read([*first, *it]), read(ds)])
    """)
        == [squares(300)] * 2
    )
    assert read(fl.Dataset.load(folder)) == squares(300) and command("verify", folder).status == 0


def test_ranks_finish_an_entry_between_them(scripts, folder, calls):
    script = f"""{BARRIER}
        ds = squared(fl.Dataset.range(301)).cache("cache").shuffle().batch(8).distribute()
        report(flat(ds))
    """
    children = [scripts.start(script, RANK=rank, WORLD_SIZE=3) for rank in range(3)]
    cold = [child.result() for child in children]
    assert sorted(calls.take()) == list(range(301))
    assert (entry_of(folder) / "index.json").exists()
    warm = fl.Dataset.load(folder).shuffle().batch(8)
    assert cold == [flat(warm.distribute(rank, 3).iterator(epoch=0)) for rank in range(3)]


@pytest.mark.parametrize("key", [None, "k"])
def test_ranks_upstream_of_a_cache_get_an_entry_each(folder, key):
    for _ in ("cold", "warm"):
        shares = [fl.Dataset.range(8).batch(2).distribute(rank, 2).cache(folder, key=key) for rank in (0, 1)]
        assert [flat(share) for share in shares] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_threads_compute_each_row_once(folder, calls):
    ds, results = squared(fl.Dataset.range(500)).cache(folder), {}

    def run(seed):
        results[seed] = sorted(flat(ds.shuffle(seed=seed).batch(7)))

    threads = [threading.Thread(target=run, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), squares(500))
    assert sorted(calls.take()) == list(range(500))
    assert read(fl.Dataset.load(folder)) == squares(500)


@pytest.mark.parametrize("source", [fl.Dataset.range, numbers])
def test_a_failed_write_says_where_and_why_and_the_dataset_recovers(folder, source):
    ds = source(100).map(lambda x: x, element_spec=INT).cache(folder, key="k")
    read(ds.take(10))
    kept = segments(folder)
    with pytest.raises(OSError, match=f"{folder}.*too large"), full_disk():
        ds.build()
    assert segments(folder) == kept and not list(Path(folder).glob("*/*.tmp"))
    assert read(ds) == read(fl.Dataset.load(folder)) == list(range(100))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_iterators_failed_write_is_not_published_by_another(folder):
    ds = cached_range(40, folder)
    even, odd = iter(ds.shard(2, 0)), iter(ds.shard(2, 1))
    for it in [even] * 20 + [odd]:
        next(it)
    with full_disk(), contextlib.suppress(OSError):
        read(even)
    with contextlib.suppress(OSError, fl.CacheError):
        assert read(odd) == list(range(3, 40, 2))
    del it, even, odd
    assert read(cached_range(40, folder)) == list(range(40))
