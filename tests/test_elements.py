"""What may go into a dataset, and what comes out."""

import collections
import types
from pathlib import Path

import feedline as fl
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from pipeline_model import Pair, exact, leafwise, leaves, stack
from promise_kit import read

D = fl.Dataset


@pytest.fixture(params=["slices", "generator", "sequence", "map", "memory cache", "disk cache", "unbatch"])
def route(request, folder):
    """Each way for the rows of some arrays to get into a pipeline and through it."""

    def make(data):
        rows = [leafwise(lambda leaf, i=i: leaf[i], data) for i in range(len(leaves(data)[0]))]
        slices = D.from_tensor_slices(data)
        return rows, {
            "slices": lambda: slices,
            "generator": lambda: D.from_generator(lambda: iter(rows)),
            "sequence": lambda: D.from_sequence(rows, num_parallel_calls=2),
            "map": lambda: slices.enumerate().map(lambda _, row: row),
            "memory cache": lambda: D.from_sequence(rows).cache().build(),
            "disk cache": lambda: D.load(slices.cache(folder).build() and folder),
            "unbatch": lambda: slices.batch(2).unbatch(),
        }[request.param]()

    return make


NUMBERS = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16]
TIMES = ["M8[ns]", "M8[D]", "M8[Y]", "M8[15m]", "m8[us]"]
DATA = {
    "numbers": {str(i): np.arange(3).astype(dtype) for i, dtype in enumerate(NUMBERS)},
    "arrays": tuple(np.arange(12).reshape(3, 2, 2).astype(dtype) for dtype in NUMBERS),
    "times": tuple(np.array([0, 70, "NaT"], dtype) for dtype in TIMES),
    "arrays of times": tuple(np.arange(6).reshape(3, 2).astype(dtype) for dtype in TIMES),
    "limits": (np.array([0, 2**63, 2**64 - 1], "u8"), np.array([-(2**63), -1, 2**63 - 1])),
    "strings": (np.array(["", "猫\0", "😀"], object), np.array([b"\0", b"", b"\xff"], object)),
    "arrays of strings": np.array([["a", ""], ["\0", "ß"], ["x" * 70_000, "y"]], object),
    "surrogates": np.array(["\udcff", "a\ud800", "\ud83d\ude00"], object),
    "no values": (np.zeros((3, 0)), np.zeros((3, 2, 0), "u1")),
    "many dimensions": np.arange(3 * 2**9).reshape(3, *[2] * 9),
    "nests": {"z": Pair((np.arange(3),), {"": np.arange(3), "é": np.ones(3)}), "a": np.arange(3)},
    "integer keys": {10: np.arange(3), 2: np.ones(3), -1: np.zeros(3)},
    "empty branches": {"x": np.arange(3), "none": (), "nothing": {}},
}


@pytest.mark.parametrize("name", DATA)
def test_elements_and_batches_come_out_as_they_went_in(route, name):
    rows, ds = route(DATA[name])
    assert list(map(exact, ds)) == list(map(exact, rows))
    for batches in (ds.batch(3), ds.padded_batch(3), ds.sliding_window(3)):
        assert list(map(exact, batches)) == [exact(stack(rows))]


def test_what_comes_out_is_the_receivers_own(route):
    data = np.arange(400 * 3).reshape(400, 3)
    _, ds = route(data.copy())
    ds = ds.cache()
    pipelines = [
        ds,
        D.zip(ds, ds),
        ds.sliding_window(3),
        ds.pack(3),
        ds.map(fl.ops.reshape(-1)),
        ds.map(lambda x: (x, x, x[:2])),
        ds.map(lambda _: data[0]),
        ds.filter(lambda x: x.fill(-1) or True),
        ds.batch(4).unbatch().shuffle(9),
        ds.bucket_by_sequence_length(lambda x: x.fill(-1) or 3, [2], [2, 2]),
    ]
    for pipeline in pipelines:
        for array in (array for element in pipeline.repeat(2) for array in leaves(element)):
            assert array.min() >= 0 and array.flags.c_contiguous
            array[...] = -1
    assert read(ds) == data.tolist() and data.min() == 0


@pytest.mark.parametrize("size", [2, 100_000])
def test_a_buffer_that_a_generator_or_function_reuses_is_copied(size):
    buffer = np.zeros(size, np.int64)

    def fill(i):
        buffer[:] = i
        return buffer

    for ds in (D.from_generator(lambda: map(fill, range(100))), D.range(100).map(fill)):
        assert [row[-1] for row in list(ds)] == list(range(100))
        assert [row[-1] for batch in list(ds.batch(7)) for row in batch] == list(range(100))


def test_an_array_that_a_function_keeps_is_not_reused():
    kept = []
    ds = D.from_tensor_slices(np.arange(9000).reshape(3000, 3)).map(lambda x: kept.append(x) or x)
    for batch in ds.batch(10):
        batch[...] = -1
    assert np.array_equal(kept, np.arange(9000).reshape(3000, 3))


def test_every_batching_step_aligns_its_batches():
    rows = D.from_sequence([np.ones(1 + i % 5, np.uint8) for i in range(300)])
    for ds in (
        rows.padded_batch(3),
        rows.padded_batch(3).distribute(1, 2, pad=True),
        rows.padded_batch(3).map(fl.ops.cast("i2")),
        rows.padded_batch(3).map(lambda batch: batch + 1),
        rows.padded_batch(3).cache().repeat(2),
        rows.batch_by_tokens(12),
        rows.batch_by_tokens(12).distribute(1, 7),
        rows.bucket_by_sequence_length(None, [3], [3, 5]),
        rows.pack(7).batch(3).shuffle(5),
    ):
        assert {leaf.ctypes.data % 64 for batch in ds for leaf in leaves(batch)} == {0}, ds


def test_python_values_get_numpys_dtypes():
    values = (True, 1, 2**63, 0.5, 1j, [1, 2], [[0.5]], range(2), np.array(3), np.str_("a"), bytearray(b"b"))
    expected = (*map(np.asarray, values[:-2]), "a", b"b")
    for ds in (D.from_tensors(values), D.range(1).map(lambda _: values)):
        assert exact(ds.get_single_element()) == exact(expected)


def test_a_data_frame_of_mixed_types_is_a_dict_of_columns():
    frame = pd.DataFrame(
        {"n": [1, 2], "x": [0.5, np.inf], "text": ["a", "b"], "when": pd.to_datetime(["2020", "2021"])},
        index=[7, 3],
    )
    (batch,) = D.from_tensor_slices(frame).batch(2)
    assert exact(batch) == exact({name: np.asarray(frame[name]) for name in frame})
    assert read(D.from_tensor_slices(frame[["x", "x"]])) == [[0.5, 0.5], [np.inf, np.inf]]
    assert read(D.from_tensor_slices((frame.n, frame.text.astype("category")))) == [[1, "a"], [2, "b"]]


def test_a_missing_string_in_a_data_frame_is_refused():
    with pytest.raises((TypeError, ValueError)):
        read(D.from_tensor_slices(pd.DataFrame({"n": [1, 2], "text": ["a", None]})))


def test_a_read_only_memory_map_is_borrowed_and_kept_alive(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12).reshape(4, 3))
    ds = D.from_tensor_slices(np.load(tmp_path / "x.npy", mmap_mode="r"))
    np.load(tmp_path / "x.npy", mmap_mode="r+")[0, 0] = 99  # which only a borrower sees
    (batch,) = ds.batch(4)
    assert type(batch) is np.ndarray and batch.flags.writeable
    assert batch.ravel().tolist() == [99, *range(1, 12)]


@pytest.mark.parametrize("mapping", [collections.OrderedDict, collections.UserDict, types.MappingProxyType])
def test_any_mapping_is_a_dict(mapping):
    assert read(D.from_tensor_slices(mapping({"a": [1, 2]}))) == [{"a": 1}, {"a": 2}]
    assert read(D.range(2).map(lambda x: mapping({"a": x}))) == [{"a": 0}, {"a": 1}]


def test_the_order_of_a_dicts_keys_may_vary():
    ds = D.range(4).map(lambda x: {"a": x, "b": -x} if x % 2 else {"b": -x, "a": x})
    assert read(ds.batch(4)) == [{"a": [0, 1, 2, 3], "b": [0, -1, -2, -3]}]


def test_records_fixed_width_strings_and_paths_are_converted():
    records = np.array([(1, "ab", b"c")], dtype=[("n", ">i2"), ("text", "U3"), ("raw", "S2")])
    assert read(D.from_tensor_slices(records)) == [{"n": 1, "text": "ab", "raw": b"c"}]
    assert read(D.from_tensor_slices([Path("a/b")])) == ["a/b"]


def test_a_named_tuple_is_passed_whole_and_a_plain_one_unpacked():
    assert read(D.from_tensor_slices(Pair([1], [2])).map(lambda pair: pair.right)) == [2]
    assert read(D.from_tensor_slices(([1], ([2], [3]))).map(lambda a, rest: a + rest[1])) == [4]


def test_specs_are_declared_or_learnt_with_unknown_dimensions():
    def make(x):
        return {"image": np.zeros((2, 3), "u1"), "name": "a", "raw": [b"b"]}

    learnt = {"image": fl.Spec((None, None), "u1"), "name": fl.Spec((), str), "raw": fl.Spec([None], bytes)}
    assert D.range(1).map(make).element_spec == learnt
    declared = {**learnt, "image": fl.Spec((2, 3), "u1")}
    assert D.range(0).map(make, element_spec=declared).element_spec == declared


def self_containing():
    nest = {}
    nest["nest"] = nest
    return nest


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        object,
        lambda: {1, 2},
        lambda: 2**64,
        lambda: [[1], [1, 2]],
        lambda: ["a", 1],
        lambda: [1, "a"],
        lambda: ["a", b"b"],
        lambda: [{"a": 1}],
        lambda: {1.5: 1},
        lambda: np.ma.masked_array([1, 2], [True, False]),
        lambda: np.zeros(2, "V3"),
        lambda: D.range(2),
        self_containing,
    ],
)
def test_what_cannot_be_an_element_is_refused(make):
    with pytest.raises((TypeError, ValueError)):
        D.from_tensors(make())
    with pytest.raises((TypeError, ValueError), match="culprit"):
        read(D.range(1).map(lambda _: make(), name="culprit"))
