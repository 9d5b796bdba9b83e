"""Memory stays flat, however long the run."""

import pytest

# Each pipeline, and how many elements to read: enough to pass 400 MiB through it, or to show a leak of a
# few dozen bytes for each.
PIPELINES = {
    "arrays": ("D.from_tensor_slices(np.ones((64, 2**14))).shuffle().repeat().batch(8)", 2000),
    "small elements": ("D.counter().map(lambda x: {'x': x, 'name': 'a' * 9})", 1_000_000),
    "functions on threads": ("D.counter().map(big, 2).prefetch(4).batch(4)", 2000),
    "random_map": ("D.counter().random_map(lambda x, rng: rng.random()).batch(1000)", 700),
    "a shuffled generator": ("D.from_generator(lambda: map(big, itertools.count())).shuffle(50)", 8000),
    "a sparse filter before a shuffle": ("rows.filter(lambda x: next(ticks) % 100 == 0).shuffle(200)", 400),
    "a rare bucket": ("D.counter().map(rare).bucket_by_sequence_length(None, [9], [10**4, 4])", 15_000),
    "packing": ("rows.pack(5000).batch(4)", 4000),
    "inner datasets": ("D.counter().interleave(lambda x: D.from_tensors(big(x)), 4)", 8000),
    "a lopsided mixture": ("D.sample_from_datasets([rows.filter(len), rows.filter(len)], [1, 1e-3])", 8000),
    "skipped errors": ("D.counter().map(lambda x: big(x)[x % 2 * 10**9]).ignore_errors()", 8000),
    "rounds": ("D.from_generator(lambda: iter([1, 2])).shuffle(2).repeat()", 100_000),
    "sizes that jump": ("D.counter().map(lambda x: np.ones(1 if x < 20_000 else 2**15))", 25_000),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_long_run_holds_little_memory(scripts, linux, name):
    pipeline, count = PIPELINES[name]
    source = f"""
        import itertools, logging
        logging.disable()
        D, ticks = fl.Dataset, itertools.count()
        def big(x):
            return np.ones(2**13)  # 64 KiB
        def rare(x):
            return np.ones(1 if x % 50 == 0 else 2**10)
        rows = D.from_tensor_slices(np.ones((16, 2**13))).repeat()
        it = iter({pipeline})
        before = peak = resident_mib()
        for _ in range(100):
            for _ in itertools.islice(it, {count} // 100):
                pass
            peak = max(peak, resident_mib())
        report(peak - before)
    """
    assert scripts.run(source, FEEDLINE_THREADS=2) < 100


def test_datasets_iterators_and_states_are_given_back(scripts, linux):
    source = """
        def churn(count):
            for _ in range(count):
                ds = fl.Dataset.from_tensor_slices(np.ones((8, 2**12))).map(lambda x: x, 2).cache().batch(2)
                it = iter(ds)
                next(it)
                ds.load_state_dict(it.state_dict())
                next(iter(ds))
            gc.collect()
        def usage():
            counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
            return np.array([resident_mib(), *counts])
        churn(100)
        limit = usage() + [64, 4, 0]
        churn(1000)
        wait_until(lambda: all(usage() <= limit), "memory, threads and files are given back", timeout=30)
        report(True)
    """
    assert scripts.run(source, FEEDLINE_THREADS=2)


@pytest.mark.parametrize("source", ["fl.Dataset.range(600)", "fl.Dataset.from_generator(lambda: range(600))"])
@pytest.mark.parametrize("shrink", ["map(lambda x: x[0])", "filter(lambda x: False)", "shard(50, 1)"])
def test_a_batch_never_holds_all_its_large_intermediates(scripts, linux, source, shrink):
    script = f"""
        def peak():
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        before = peak()
        list({source}.map(lambda x: np.ones(2**20, np.uint8)).{shrink}.batch(600))
        report(peak() - before)
    """
    assert scripts.run(script, FEEDLINE_THREADS=2) < 100
