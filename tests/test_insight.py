"""`stats`, `explain`, `repr`, and what a tf.data user is told about a missing method."""

import time

import feedline as fl
import pytest
from promise_kit import read

D = fl.Dataset


def sluggish(x):
    time.sleep(0.01)
    return x


def numbers():
    return D.from_generator(lambda: iter(range(30)))


SLOW = {
    "map": lambda: D.range(30).map(sluggish, name="slow"),
    "map on threads": lambda: numbers().map(sluggish, 2, name="slow"),
    "filter": lambda: D.range(30).filter(lambda x: sluggish(x) >= 0, name="slow"),
    "generator": lambda: D.from_generator(lambda: map(sluggish, range(30)), name="slow"),
    "inner dataset": lambda: D.range(3).flat_map(lambda _: D.range(10).map(sluggish), name="slow"),
}
WAITERS = {
    "prefetch": lambda ds: ds.prefetch(2).batch(3).map(abs),
    "pool": lambda ds: ds.map(abs).batch(3).with_thread_pool(fl.ThreadPool(2)),
    "cache and zip": lambda ds: D.zip(ds.cache().map(abs, 2), D.counter()).shuffle(4),
}


@pytest.mark.parametrize("waiter", WAITERS)
@pytest.mark.parametrize("slow", SLOW)
def test_the_bottleneck_is_the_slow_stage_and_not_one_that_waits_for_it(slow, waiter):
    it = iter(WAITERS[waiter](SLOW[slow]()))
    read(it)
    stats = it.stats()
    assert "slow" in stats.bottleneck, stats
    assert any("bottleneck" in line and "slow" in line for line in str(stats).splitlines())


@pytest.mark.parametrize("source", [lambda: D.range(30), numbers])
def test_stats_count_each_stages_elements_for_one_iterator(source):
    ds = source().map(abs, 2, name="mapped").repeat(2, name="twice").filter(lambda x: x < 10, name="kept")
    ds = ds.batch(8, name="stacked")
    for _ in range(2):
        it = iter(ds)
        assert {stage.elements for stage in it.stats().stages} == {0}
        read(it)
        stages = it.stats().stages
        assert [stage.elements for stage in stages] == [30 * 2, 60, 60, 20, 3]
        assert [stage.threads for stage in stages if "mapped" in stage.name] in ([1], [2])
        assert all(stage.seconds >= 0 and stage.waits >= 0 for stage in stages)


def test_explain_gives_each_stages_length_and_access():
    ds = D.range(10, name="digits").repeat().take(20).filter(bool).cache().batch(4)
    expected = [
        ("range", '"digits"', "10 elements, random access"),
        ("repeat", "endless"),
        ("take(20)", "20 elements"),
        ("filter", "unknown length, stream", "bool"),
        ("cache", "until built"),
        ("batch(4)",),
    ]
    for line, words in zip(ds.explain().splitlines(), expected, strict=True):
        assert all(word in line for word in words), line
    assert "5 elements, random access" in ds.build().explain().splitlines()[-1]


def test_describing_a_dataset_calls_no_function():
    calls = []
    ds = D.range(9).map(lambda x: calls.append(x) or x).batch(2)
    assert "batch(2)" in repr(ds) and "batch(2)" in ds.explain() and len(ds) == 5
    assert calls == []
    assert ds.element_spec == ds.element_spec and calls == [0]
    assert "Spec((None,), int64)" in repr(ds)


def test_a_notebook_shows_the_plan_and_spec_even_of_a_broken_pipeline():
    html = D.range(9).map(lambda x: x / 2, name="<b>")._repr_html_()
    assert "float64" in html and "&lt;b&gt;" in html and "<b>" not in html
    assert "ZeroDivisionError" in D.range(9).map(lambda x: 1 // 0)._repr_html_()


@pytest.mark.parametrize(
    ("method", "advice"),
    [
        ("window", "sliding_window"),
        ("snapshot", "cache"),
        ("with_options", "with_thread_pool"),
        ("ragged_batch", "padded_batch"),
        ("rebatch", "unbatch"),
        ("scan", "from_generator"),
        ("unique", "from_generator"),
        ("group_by_window", "bucket_by_sequence_length"),
        ("rejection_resample", "sample_from_datasets"),
        ("no_such_thing", "no attribute 'no_such_thing'"),
    ],
)
def test_a_missing_method_names_the_way_to_do_it(method, advice):
    for owner in (D, D.range(3), D.range(3).batch(2)):
        with pytest.raises(AttributeError, match=advice):
            getattr(owner, method)


def test_the_work_of_inner_datasets_belongs_to_the_stage_that_made_them():
    def pause(seconds):
        return lambda x: time.sleep(seconds) or x

    ds = D.range(4).interleave(lambda x: D.range(10).map(pause(0.03)), 4, num_parallel_calls=4, name="files")
    it = iter(ds.map(pause(0.001)))
    read(it)
    assert "files" in it.stats().bottleneck
