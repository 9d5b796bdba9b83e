"""`fl.ops` against NumPy."""

import itertools
import pickle

import feedline as fl
import ml_dtypes
import numpy as np
import pytest
from feedline import ops
from promise_kit import read

D = fl.Dataset
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64", ml_dtypes.bfloat16]
REAL = ["bool", *INTEGERS, *FLOATS]


def check(data, steps, expected, compare=np.testing.assert_array_equal):
    """A step may see rows in place, gathered, streamed, or as one batch's destination."""
    slices, size = D.from_tensor_slices(data), len(data)
    sources = slices, D.from_generator(lambda: iter(data)), D.from_tensor_slices(data[::-1])
    for source, order in zip(sources, (1, 1, -1), strict=True):
        mapped = source.map(steps)
        for got in (np.stack(list(mapped)), mapped.batch(size).get_single_element()):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            compare(got[::order], expected)
    compare(np.stack(list(slices.shuffle().map(steps))), expected[read(D.range(size).shuffle())])
    assert slices.map(steps).element_spec == fl.Spec(expected.shape[1:], expected.dtype)


def same_numbers(got, expected):
    if got.dtype == ml_dtypes.bfloat16:
        got, expected = got.astype("f4"), expected.astype("f4")
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("source", REAL)
def test_cast_agrees_with_astype(source):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 256, (40, 25 * np.dtype(source).itemsize), np.uint8)
    wide = (bits > 127) if source == "bool" else bits.view(source)
    narrow = rng.uniform(0, 127, (40, 25)).astype(source)
    for target in REAL:
        # NumPy leaves a float beyond an integer's range undefined.
        for data in [narrow] if source in FLOATS and target in INTEGERS else [narrow, wide]:
            with np.errstate(all="ignore"):
                check(data, ops.cast(target), data.astype(target), same_numbers)


def test_cast_rounds_once_to_half_precision():
    data = np.array([[1 + 2**-11 + 2**-40, 1 + 2**-11, 2**-25 + 2**-60, 65519.999999]])
    check(data, ops.cast("f2"), data.astype("f2"))


def test_cast_saturates_floats_beyond_an_integers_range():
    data = np.array([[-1e9, -1.9, 1.9, 1e9, np.inf]])
    check(data, ops.cast("int8"), np.array([[-128, -1, 1, 127, 127]], np.int8))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (5, 7, 3), (33, 4), (2, 67), (0, 3)])
def test_normalize_agrees_with_its_formula(dtype, shape):
    def close(got, expected):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)

    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (20, *shape)).astype(dtype)
    for size in {(), shape[-1:]}:
        mean, std = rng.random(size), 0.5 + rng.random(size)
        expected = ((data.astype("f8") / 255 - mean) / std).astype("f4")
        check(data, ops.normalize(mean, std, scale=1 / 255), expected, close)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(5,), (35, 67), (9, 33, 3), (2, 1, 3, 4), (2, 0, 3)])
def test_transpose_agrees_for_every_order_of_axes(dtype, shape):
    data = np.arange(3 * np.prod(shape)).reshape(3, *shape).astype(dtype)
    for axes in itertools.permutations(range(len(shape))):
        check(data, ops.transpose(axes), data.transpose(0, *(axis + 1 for axis in axes)))


@pytest.mark.parametrize("shape", [-1, 24, (4, -1), (2, 3, 4), (1, -1, 1)])
def test_reshape_agrees(shape):
    data = np.arange(5 * 24).reshape(5, 6, 4)
    check(data, ops.reshape(shape), np.stack([row.reshape(shape) for row in data]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", *FLOATS])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_one_hot_agrees_with_an_identity_matrix(dtype, shape):
    for labels_dtype in INTEGERS:
        labels = np.random.default_rng(0).integers(0, 7, (20, *shape)).astype(labels_dtype)
        check(labels, ops.one_hot(7, dtype), np.eye(7).astype(dtype)[labels], same_numbers)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, "complex64"])
def test_decode_raw_reads_rows_of_any_length(dtype):
    rows = [np.arange(n).astype(dtype) for n in (3, 0, 1, 50)]
    decoded = list(D.from_tensor_slices([row.tobytes() for row in rows]).map(ops.decode_raw(dtype)))
    assert [(row.dtype, row.tobytes()) for row in decoded] == [(row.dtype, row.tobytes()) for row in rows]


def test_steps_chain_with_functions_on_a_field_and_pickle():
    images = np.arange(4 * 24, dtype=np.uint8).reshape(4, 24)
    ds = D.from_tensor_slices({"image": [row.tobytes() for row in images], "label": np.arange(4)})
    steps = [
        ops.decode_raw("u1"),
        ops.reshape((2, 4, 3)),
        np.flipud,
        ops.transpose((2, 0, 1)),
        ops.cast("f4"),
    ]
    ds = ds.map(steps, field="image").map(ops.one_hot(4), field="label").batch(4)
    (batch,) = pickle.loads(pickle.dumps(ds))
    assert np.array_equal(batch["image"], images.reshape(4, 2, 4, 3)[:, ::-1].transpose(0, 3, 1, 2))
    assert np.array_equal(batch["label"], np.eye(4))
    assert read(D.zip(D.range(2), D.range(2)).map(ops.one_hot(2), field=1)) == [[0, [1, 0]], [1, [0, 1]]]


@pytest.mark.parametrize(
    ("rows", "step"),
    [
        ([0, 3, 1], ops.one_hot(3)),
        ([0, -1, 1], ops.one_hot(3)),
        ([b"ab", b"abc", b"abcd"], ops.decode_raw("i2")),
        ([[1, 2], [1, 2, 3], [1, 2]], ops.reshape((2, -1))),
        ([[1, 2], [1, 2, 3], [1, 2]], ops.normalize([0, 0], [1, 1])),
    ],
)
def test_a_bad_element_fails_alone(rows, step):
    ds = D.from_sequence(rows).map(step, name="native")
    with pytest.raises(fl.DataError, match=r"native.*element 1"):
        read(ds)
    assert read(ds.ignore_errors()) == read(D.from_sequence(rows[::2]).map(step))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.one_hot(0),
        lambda: ops.one_hot(3, str),
        lambda: ops.cast(str),
        lambda: ops.cast(None),
        lambda: ops.cast(object),
        lambda: ops.decode_raw(">i4"),
        lambda: ops.decode_raw(bytes),
        lambda: ops.reshape((-1, -1)),
        lambda: ops.reshape((-2, 3)),
        lambda: ops.transpose((0, 0)),
        lambda: ops.transpose((0, 2)),
        lambda: ops.normalize(0, 0),
        lambda: ops.normalize([0, 0], [1, 1, 1]),
        lambda: D.range(3).map(ops.decode_raw("u1")),
        lambda: D.range(3).map(ops.transpose((1, 0))),
        lambda: D.range(3).map(ops.reshape((2, 2))),
        lambda: D.range(3).map(ops.cast("f4"), field="x"),
        lambda: D.range(3).enumerate().map(ops.cast("f4")),
        lambda: D.from_tensor_slices([0.5]).map(ops.one_hot(2)),
        lambda: D.from_tensor_slices(["a"]).map(ops.cast("f4")),
        lambda: D.from_tensor_slices([1j]).map(ops.cast("f4")),
        lambda: D.from_tensor_slices(np.ones((2, 4))).map(ops.normalize([0] * 3, [1] * 3)),
    ],
)
def test_a_step_that_cannot_work_is_refused_when_built(make):
    with pytest.raises((ValueError, TypeError)):
        make()
