"""Times every operator beside tf.data and Grain, on small and large elements. See README.md.

Pipelines end in a batch, so that the operator is timed and not the Python loop that reads it. The peers are
written for speed: tf.data runs graph functions and prefetches, and both apply numeric steps to whole batches.
"""

import argparse
import collections
import functools
import itertools
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

GOAL_RATIO = 2.0
GOAL_OVERHEAD = 0.25
GOAL_OF_LIMIT = 0.85
LOOP = "loop"  # The function alone, in a plain Python loop.
LIMIT = "limit"  # The copies that no implementation of the same promises can avoid.
PEERS = ("tf.data", "grain")
NO_LARGE_FORM = {"range", "counter", "random"}
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
WEIGHTS = [0.7, 0.3]
WINDOW = 4
CLASSES = 10

Pipelines = dict[str, Callable[[], Iterable[Any]]]
Results = dict[str, dict[str, float]]  # Rows per second, by library and by "case/size".


@dataclass(frozen=True)
class Data:
    """The input at one element size."""

    rows: int
    shape: tuple[int, int, int]
    batch: int
    block: int  # Rows in each inner dataset, and in each element that is unbatched.
    longest: int  # Token rows have from a third of this to all of it.
    labels_shape: tuple[int, ...]

    @functools.cached_property
    def images(self) -> np.ndarray:
        """Exactly half of them are bright, and none is blank."""
        images = np.random.default_rng(0).integers(1, 128, (self.rows, *self.shape), np.uint8)
        images[::2] += 128
        return images

    @functools.cached_property
    def image_list(self) -> list[np.ndarray]:
        return list(self.images)

    @property
    def blocks(self) -> np.ndarray:
        return self.images.reshape(-1, self.block, *self.shape)

    @functools.cached_property
    def raw(self) -> list[bytes]:
        return [image.tobytes() for image in self.images]

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return np.random.default_rng(0).integers(0, CLASSES, (self.rows, *self.labels_shape))

    @functools.cached_property
    def choices(self) -> np.ndarray:
        return np.random.default_rng(0).integers(0, 2, self.rows)

    @functools.cached_property
    def documents(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        lengths = rng.integers(self.longest // 3, self.longest + 1, self.rows)
        return [rng.integers(1, 50_000, length, np.int32) for length in lengths]

    @property
    def buckets(self) -> tuple[list[int], list[int]]:
        return [self.longest // 2, self.longest * 3 // 4], [self.batch] * 3

    def generate(self) -> Iterator[np.ndarray]:
        return map(scale, self.image_list)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> np.ndarray:
        return scale(self.images[row])


SIZES = {
    "small": Data(rows=16_384, shape=(2, 4, 3), batch=256, block=64, longest=24, labels_shape=()),
    "large": Data(rows=512, shape=(224, 224, 3), batch=16, block=8, longest=56_000, labels_shape=(60, 64)),
}


def scale(image: np.ndarray) -> np.ndarray:
    return image.astype(np.float32) / 255


def dim(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return image.astype(np.float32) * rng.uniform(0.5, 1)


def is_bright(image: np.ndarray) -> Any:
    return image.max() >= 128


def is_not_blank(image: np.ndarray) -> Any:
    return image.max() > 0


def real_tokens(document: np.ndarray) -> Any:
    return (document != 0).sum()


def brightest(so_far: Any, image: np.ndarray) -> Any:
    return max(so_far, image.max())


def passes(work: Callable[[], object], rows: int) -> Iterator[range]:
    """Work that yields nothing, as batches of the `rows` that it stands for."""
    while True:
        work()
        yield range(rows)


def loop_pipelines(d: Data) -> Pipelines:
    def calls(function: Callable[[Any], Any], inputs: Iterable[Any], rows: int = d.rows) -> Iterator[range]:
        def work() -> None:
            for element in inputs:
                function(element)

        return passes(work, rows)

    def dim_all(rng: np.random.Generator) -> None:
        for image in d.image_list:
            dim(image, rng)

    return {
        "map": lambda: calls(scale, d.image_list),
        "map_parallel": lambda: calls(scale, d.image_list),
        "random_map": lambda: passes(functools.partial(dim_all, np.random.default_rng(0)), d.rows),
        "from_generator": lambda: passes(lambda: collections.deque(d.generate(), 0), d.rows),
        "from_sequence": lambda: calls(d.__getitem__, range(d.rows)),
        "filter": lambda: calls(is_bright, d.image_list, d.rows // 2),
        "take_while": lambda: calls(is_not_blank, d.image_list),
        "bucket_with_function": lambda: calls(real_tokens, d.documents),
        "reduce": lambda: passes(lambda: functools.reduce(brightest, d.image_list, 0), d.rows),
    }


def limit_pipelines(d: Data) -> Pipelines:
    """A function gets a private copy of its input, and its result is copied into a batch. Native operators at
    least copy their batches' bytes, here with a bare `memcpy` on every core."""
    cores, row_bytes = os.cpu_count() or 1, d.images[0].nbytes

    def copies(bytes_per_row: int, reads: bool = True) -> Iterator[range]:
        size = bytes_per_row * d.batch
        source = d.images.reshape(-1)[: d.images.size // size * size].reshape(-1, size)
        targets = np.ones((cores, 2, size), np.uint8)

        def work(core: int) -> None:
            for turn in range(4 * len(source)):
                targets[core, turn % 2] = source[(turn * cores + core) % len(source)] if reads else 1

        with ThreadPoolExecutor(cores) as threads:
            yield from passes(
                lambda: list(threads.map(work, range(cores))), 4 * len(source) * cores * d.batch
            )

    def calls(
        function: Callable[[Any], Any], inputs: list[np.ndarray], keeps: bool = False
    ) -> Iterator[range]:
        largest = max(inputs, key=len)
        batch = np.ones((d.batch, *largest.shape), largest.dtype if keeps else np.float32)
        while True:
            rows = 0
            for element in inputs:
                result = function(element.copy())
                if not keeps or result:
                    batch[rows % d.batch, : len(element)] = element if keeps else result
                    rows += 1
            yield range(rows)

    def inner_rows() -> Iterator[range]:
        batch = np.ones((d.batch, *d.shape), np.uint8)
        while True:
            for number, block in enumerate(d.blocks):
                batch[number * d.block % d.batch :][: d.block] = block.copy()
            yield range(d.rows)

    if d is not SIZES["large"]:
        return {}
    plain = """from_tensor_slices concatenate take skip enumerate unbatch batch padded_batch batch_by_tokens
        bucket_by_sequence_length sample_from_datasets choose_from_datasets ignore_errors shuffle shuffle_sized
        shard repeat cache prefetch distribute decode_raw reshape one_hot"""
    return {case: lambda: copies(row_bytes) for case in plain.split()} | {
        "zip": lambda: copies(2 * row_bytes),
        "cast": lambda: copies(4 * row_bytes, reads=False),
        "map": lambda: calls(scale, d.image_list),
        "map_parallel": lambda: calls(scale, d.image_list),
        "random_map": lambda: calls(functools.partial(dim, rng=np.random.default_rng(0)), d.image_list),
        "filter": lambda: calls(is_bright, d.image_list, keeps=True),
        "take_while": lambda: calls(is_not_blank, d.image_list, keeps=True),
        "bucket_with_function": lambda: calls(real_tokens, d.documents, keeps=True),
        "flat_map": inner_rows,
        "interleave": inner_rows,
    }


def feedline_pipelines(d: Data) -> Pipelines:
    import feedline as fl

    Dataset, slices = fl.Dataset, fl.Dataset.from_tensor_slices
    images = slices(d.images)

    def batched(ds: fl.Dataset) -> fl.Dataset:
        return (ds if ds.cardinality() == fl.INFINITE else ds.repeat()).batch(d.batch)

    @functools.cache
    def documents() -> fl.Dataset:
        return Dataset.from_sequence(d.documents).cache().build().repeat()

    return {
        "from_tensor_slices": images.repeat,
        "from_tensors": lambda: batched(Dataset.from_tensors(d.images[0])),
        "from_generator": lambda: batched(Dataset.from_generator(d.generate)),
        "from_sequence": lambda: batched(Dataset.from_sequence(d)),
        "range": lambda: batched(Dataset.range(d.rows)),
        "counter": lambda: batched(Dataset.counter()),
        "random": lambda: batched(Dataset.random()),
        "map": lambda: batched(images.map(scale)),
        "map_parallel": lambda: batched(images.map(scale, fl.AUTOTUNE)),
        "random_map": lambda: batched(images.random_map(dim)),
        "filter": lambda: batched(images.filter(is_bright)),
        "take_while": lambda: batched(images.take_while(is_not_blank)),
        "reduce": lambda: passes(lambda: images.reduce(0, brightest), d.rows),
        "flat_map": lambda: batched(slices(d.blocks).flat_map(slices)),
        "interleave": lambda: batched(slices(d.blocks).interleave(slices, 4)),
        "zip": lambda: batched(Dataset.zip(images, images)),
        "concatenate": lambda: batched(images.concatenate(images)),
        "take": lambda: batched(images.take(d.rows // 2)),
        "skip": lambda: batched(images.skip(d.rows // 8)),
        "enumerate": lambda: batched(images.enumerate()),
        "unbatch": lambda: batched(slices(d.blocks).unbatch()),
        "batch": lambda: images.batch(d.batch).repeat(),
        "padded_batch": lambda: documents().padded_batch(d.batch),
        "bucket_by_sequence_length": lambda: documents().bucket_by_sequence_length(None, *d.buckets),
        "bucket_with_function": lambda: documents().bucket_by_sequence_length(real_tokens, *d.buckets),
        "batch_by_tokens": lambda: documents().batch_by_tokens(d.batch * d.longest),
        "pack": lambda: batched(documents().pack(2 * d.longest)),
        "sliding_window": lambda: batched(images.sliding_window(WINDOW)),
        "sample_from_datasets": lambda: batched(Dataset.sample_from_datasets([images.repeat()] * 2, WEIGHTS)),
        "choose_from_datasets": lambda: batched(
            Dataset.choose_from_datasets([images.repeat()] * 2, slices(d.choices).repeat())
        ),
        "ignore_errors": lambda: batched(images.ignore_errors()),
        "shuffle": lambda: batched(images.shuffle()),
        "shuffle_sized": lambda: batched(images.shuffle(d.rows // 8)),
        "shard": lambda: batched(images.shard(2, 0)),
        "repeat": lambda: batched(images.repeat()),
        "cache": lambda: batched(images.cache()),
        "prefetch": lambda: batched(images).prefetch(4),
        "distribute": lambda: batched(images).distribute(0, 2),
        "cast": lambda: batched(images.map(fl.ops.cast(np.float32))),
        "decode_raw": lambda: batched(slices(np.array(d.raw, object)).map(fl.ops.decode_raw(np.int32))),
        "one_hot": lambda: batched(slices(d.labels).map(fl.ops.one_hot(CLASSES))),
        "reshape": lambda: batched(images.map(fl.ops.reshape(-1))),
        "transpose": lambda: batched(images.map(fl.ops.transpose((2, 0, 1)))),
        "normalize": lambda: batched(images.map(fl.ops.normalize(MEAN, STD, scale=1 / 255))),
    }


def tf_data_pipelines(d: Data) -> Pipelines:
    import tensorflow as tf

    Dataset, slices, auto = tf.data.Dataset, tf.data.Dataset.from_tensor_slices, tf.data.AUTOTUNE
    images, blocks = slices(d.images), slices(d.blocks)

    def ready(ds: Any) -> Iterable[Any]:
        return ds.prefetch(auto)  # Tensors, since turning them into arrays would only add to the time.

    def batched(ds: Any, step: Callable[[Any], Any] | None = None) -> Iterable[Any]:
        batches = ds.repeat().batch(d.batch, drop_remainder=True)
        return ready(batches.map(step, auto) if step else batches)

    def as_float(x: Any) -> Any:
        return tf.cast(x, tf.float32)

    @functools.cache
    def documents() -> Any:
        ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(d.documents), list(map(len, d.documents)))
        cached = slices(ragged).map(tf.identity).cache()
        cached.reduce(0, lambda count, _: count)
        return cached.repeat()

    def bucketed(length: Callable[[Any], Any]) -> Iterable[Any]:
        return ready(documents().bucket_by_sequence_length(length, *d.buckets))

    def pack(padded: Any) -> Any:
        """There is no such operator. This packs a run of rows at once, and drops what is left over."""
        length = 2 * d.longest
        rows = tf.RaggedTensor.from_tensor(padded, tf.math.count_nonzero(padded, axis=1))
        size = tf.size(rows.values) // length * length
        tokens, owners = (tf.reshape(x[:size], (-1, length)) for x in (rows.values, rows.value_rowids()))
        positions = tf.reshape(tf.ragged.range(rows.row_lengths()).values[:size], (-1, length))
        return tokens, owners - owners[:, :1] + 1, tf.minimum(positions, tf.range(length, dtype=tf.int64))

    @tf.function
    def reduce() -> Any:
        return images.reduce(np.uint8(0), lambda so_far, x: tf.maximum(so_far, tf.reduce_max(x)))

    def windows() -> Any:
        return Dataset.zip(*(images.skip(start) for start in range(WINDOW)))

    spec = tf.TensorSpec(d.shape, tf.float32)
    return {
        "from_tensor_slices": lambda: images.repeat(),
        "from_tensors": lambda: batched(Dataset.from_tensors(d.images[0])),
        "from_generator": lambda: batched(Dataset.from_generator(d.generate, output_signature=spec)),
        "from_sequence": lambda: batched(
            Dataset.range(d.rows).map(lambda row: tf.numpy_function(d.__getitem__, [row], tf.float32))
        ),
        "range": lambda: batched(Dataset.range(d.rows)),
        "counter": lambda: batched(Dataset.counter()),
        "random": lambda: batched(Dataset.random(0)),
        "map": lambda: batched(images.map(lambda x: as_float(x) / 255)),
        "map_parallel": lambda: batched(images.map(lambda x: as_float(x) / 255, auto)),
        "random_map": lambda: batched(images.map(lambda x: as_float(x) * tf.random.uniform((), 0.5, 1))),
        "filter": lambda: batched(images.filter(lambda x: tf.reduce_max(x) >= 128)),
        "take_while": lambda: batched(images.take_while(lambda x: tf.reduce_max(x) > 0)),
        "reduce": lambda: passes(reduce, d.rows),
        "flat_map": lambda: batched(blocks.flat_map(slices)),
        "interleave": lambda: batched(blocks.interleave(slices, 4)),
        "zip": lambda: batched(Dataset.zip(images, images)),
        "concatenate": lambda: batched(images.concatenate(images)),
        "take": lambda: batched(images.take(d.rows // 2)),
        "skip": lambda: batched(images.skip(d.rows // 8)),
        "enumerate": lambda: batched(images.enumerate()),
        "unbatch": lambda: batched(blocks.unbatch()),
        "batch": lambda: ready(images.batch(d.batch).repeat()),
        "padded_batch": lambda: ready(documents().padded_batch(d.batch)),
        "bucket_by_sequence_length": lambda: bucketed(tf.size),
        "bucket_with_function": lambda: bucketed(lambda x: tf.math.count_nonzero(x, dtype=tf.int32)),
        # There is no such operator. With these lengths the budget holds a batch of about this size.
        "batch_by_tokens": lambda: ready(documents().padded_batch(d.batch)),
        "pack": lambda: ready(documents().padded_batch(3 * d.batch).map(pack, auto).rebatch(d.batch)),
        "sliding_window": lambda: batched(windows(), lambda *parts: tf.stack(parts, 1)),
        "sample_from_datasets": lambda: batched(Dataset.sample_from_datasets([images.repeat()] * 2, WEIGHTS)),
        "choose_from_datasets": lambda: batched(
            Dataset.choose_from_datasets([images.repeat()] * 2, slices(d.choices).repeat())
        ),
        "ignore_errors": lambda: batched(images.ignore_errors()),
        "shuffle": lambda: batched(images.shuffle(d.rows)),
        "shuffle_sized": lambda: batched(images.shuffle(d.rows // 8)),
        "shard": lambda: batched(images.shard(2, 0)),
        "repeat": lambda: batched(images),
        "cache": lambda: batched(images.cache()),
        "prefetch": lambda: images.repeat().batch(d.batch).prefetch(4),
        "distribute": lambda: batched(images.shard(2, 0)),
        "cast": lambda: batched(images, as_float),
        "decode_raw": lambda: batched(slices(d.raw), lambda x: tf.io.decode_raw(x, tf.int32)),
        "one_hot": lambda: batched(slices(d.labels), lambda x: tf.one_hot(x, CLASSES)),
        "reshape": lambda: batched(images, lambda x: tf.reshape(x, (d.batch, -1))),
        "transpose": lambda: batched(images, lambda x: tf.transpose(x, (0, 3, 1, 2))),
        "normalize": lambda: batched(images, lambda x: as_float(x) * (1 / 255 / STD) - MEAN / STD),
    }


def grain_pipelines(d: Data) -> Pipelines:
    import grain

    Dataset, source, extra = grain.MapDataset, grain.MapDataset.source, grain.experimental
    images = source(d.images)

    def stream(ds: Any, threads: int = 0) -> Any:
        """Its reading threads slow down all but the largest elements, so by default there are none."""
        return ds.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))

    def batched(ds: Any, step: Callable[[Any], Any] | None = None, threads: int = 0) -> Any:
        batches = (ds if len(ds) == sys.maxsize else ds.repeat()).batch(d.batch)
        return stream(batches.map(step) if step else batches, threads)

    class Rows(extra.FlatMapTransform):
        def flat_map(self, block: np.ndarray) -> list[np.ndarray]:
            return list(block)

    def rows_of_blocks() -> Any:
        return extra.FlatMapIterDataset(stream(source(d.blocks).repeat()), Rows()).batch(d.batch)

    def interleaved() -> Any:
        inner = source(d.blocks).repeat().map(lambda block: stream(source(block)))
        return extra.InterleaveIterDataset(inner, cycle_length=4).batch(d.batch)

    def pad(rows: list[np.ndarray]) -> np.ndarray:
        padded = np.zeros((len(rows), max(map(len, rows))), np.int32)
        for place, row in enumerate(rows):
            padded[place, : len(row)] = row
        return padded

    def packed() -> Any:
        rows = stream(source([{"x": document} for document in d.documents]).repeat())
        return extra.ConcatThenSplitIterDataset(rows, length_struct={"x": 2 * d.longest}).batch(d.batch)

    def chosen() -> Any:
        choices = d.choices.tolist()
        places = [count - 1 for count in np.where(d.choices, d.choices.cumsum(), (1 - d.choices).cumsum())]

        class Selection(grain.transforms.DatasetSelectionMap):
            def __len__(self) -> int:
                return d.rows

            def __getitem__(self, index: int) -> tuple[int, int]:
                return choices[index % d.rows], int(places[index % d.rows])

        return Dataset.select_from_datasets([images] * 2, Selection())

    def decode(rows: list[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(rows), np.int32).reshape(len(rows), -1)

    return {
        "from_tensor_slices": lambda: stream(images.repeat()),
        "from_tensors": lambda: batched(source(d.images[:1])),
        "from_sequence": lambda: batched(source(d)),
        "range": lambda: batched(Dataset.range(d.rows)),
        "map": lambda: batched(images.map(scale)),
        "map_parallel": lambda: batched(images.map(scale), threads=os.cpu_count() or 1),
        "random_map": lambda: batched(images.random_map(dim, seed=0)),
        "filter": lambda: stream(images.repeat()).filter(is_bright).batch(d.batch),
        "flat_map": rows_of_blocks,
        "interleave": interleaved,
        "zip": lambda: batched(extra.ZipMapDataset([images, images])),
        "concatenate": lambda: batched(Dataset.concatenate([images, images])),
        "take": lambda: batched(images[: d.rows // 2]),
        "skip": lambda: batched(images[d.rows // 8 :]),
        "enumerate": lambda: batched(images.map_with_index(lambda index, x: (index, x))),
        "unbatch": lambda: extra.RebatchIterDataset(stream(source(d.blocks).repeat()), d.batch),
        "batch": lambda: stream(images.batch(d.batch).repeat()),
        "padded_batch": lambda: stream(source(d.documents).repeat().batch(d.batch, batch_fn=pad)),
        "pack": packed,
        "sample_from_datasets": lambda: batched(Dataset.mix([images.repeat()] * 2, WEIGHTS)),
        "choose_from_datasets": lambda: batched(chosen()),
        "shuffle": lambda: batched(images.shuffle(0)),
        "shuffle_sized": lambda: batched(
            extra.WindowShuffleMapDataset(images, window_size=d.rows // 8, seed=0)
        ),
        "shard": lambda: batched(images[::2]),
        "repeat": lambda: batched(images),
        "cache": lambda: extra.RepeatIterDataset(extra.CacheIterDataset(stream(images))).batch(d.batch),
        "prefetch": lambda: extra.ThreadPrefetchIterDataset(batched(images), prefetch_buffer_size=4),
        "distribute": lambda: batched(images[::2]),
        "cast": lambda: batched(images, lambda x: x.astype(np.float32)),
        "decode_raw": lambda: stream(source(d.raw).repeat().batch(d.batch, batch_fn=decode)),
        "one_hot": lambda: batched(source(d.labels), lambda x: np.eye(CLASSES, dtype="f4").take(x, axis=0)),
        "reshape": lambda: batched(images, lambda x: x.reshape(d.batch, -1)),
        "transpose": lambda: batched(images, lambda x: x.transpose(0, 3, 1, 2).copy()),
        "normalize": lambda: batched(images, lambda x: x * (1 / 255 / STD) - MEAN / STD),
    }


LIBRARIES = {
    "feedline": feedline_pipelines,
    LOOP: loop_pipelines,
    LIMIT: limit_pipelines,
    "tf.data": tf_data_pipelines,
    "grain": grain_pipelines,
}


def row_counter(case: str, batch: Any) -> Callable[[Any], int]:
    if case == "from_tensor_slices" and not isinstance(
        batch, range
    ):  # The one case that is read element by element.
        return lambda element: 1
    if isinstance(batch, dict | tuple):
        key = next(iter(batch)) if isinstance(batch, dict) else 0
        return lambda batch: len(batch[key])
    return len


def measure(case: str, pipeline: Iterable[Any], d: Data, seconds: float) -> float:
    """Rows per second, after a warm-up that fills caches and drains what was made ahead."""
    batches = iter(pipeline)
    count = row_counter(case, next(batches))

    def drain(seconds: float, least_rows: int = 1) -> float:
        rows, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or rows < least_rows:
            rows += count(next(batches))
        return rows / elapsed

    drain(seconds / 3, d.rows if case == "cache" else 1)
    return drain(seconds)


def measure_here(library: str, args: argparse.Namespace) -> None:
    # Freeing a large block makes glibc keep its heap. Otherwise page faults would outweigh the functions.
    np.empty(30 << 20, np.uint8)
    for size in args.sizes:
        for case, build in LIBRARIES[library](SIZES[size]).items():
            if (args.cases and case not in args.cases) or (size == "large" and case in NO_LARGE_FORM):
                continue
            try:
                result: float | str = measure(case, build(), SIZES[size], args.seconds)
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            print(json.dumps([f"{case}/{size}", result]), flush=True)
    os._exit(0)  # Some peers never join their threads.


def measure_in_child(library: str, args: argparse.Namespace) -> tuple[dict[str, float], list[str]]:
    """The rates, and what went wrong."""
    command = [sys.executable, __file__, *args.cases, "--child", library, "--seconds", str(args.seconds)]
    child = subprocess.run([*command, "--sizes", *args.sizes], capture_output=True, text=True, check=False)
    found = dict(json.loads(line) for line in child.stdout.splitlines() if line.startswith('["'))
    failures = [f"{library}, {key}: {value[:300]}" for key, value in found.items() if isinstance(value, str)]
    if child.returncode:
        failures.append(f"{library} exited with {child.returncode}: {child.stderr.strip()[-300:]}")
    return {key: value for key, value in found.items() if not isinstance(value, str)}, failures


def report(results: Results, keys: Iterable[str], earlier: dict[str, float]) -> None:
    """Prints the table, starting with the case that is furthest below its goal."""
    lines = []
    for key in keys:
        rates = {library: results.get(library, {}).get(key) for library in LIBRARIES}
        own, alone = results["feedline"][key], rates[LOOP]
        best = max(rates[peer] or 0 for peer in PEERS)
        margin = own / alone * (1 + GOAL_OVERHEAD) if alone else own / best / GOAL_RATIO if best else math.inf
        of_limit = own / (rates[LIMIT] or math.inf)
        verdict = "met" if margin >= 1 else "at the limit" if of_limit >= GOAL_OF_LIMIT else "MISSED"
        cells = [
            *key.split("/"),
            *(f"{rate:,.0f}" if rate else "" for rate in rates.values()),
            f"{own / best:.1f}x" if best else "",
            f"{alone / own - 1:+.0%}" if alone else "",
            f"{of_limit:.0%}" if of_limit else "",
            "" if margin == math.inf else verdict,
        ]
        if earlier:
            cells.append(f"{own / earlier[key] - 1:+.0%}" if key in earlier else "")
        lines.append((margin, cells))
    header = ["operator", "size", *LIBRARIES, "over peers", "overhead", "of limit", "goal"] + [
        "change"
    ] * bool(earlier)
    table = [header, *(cells for _, cells in sorted(lines))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * (width - 1) + (":" if place > 1 else "-") for place, width in enumerate(widths)])
    print(f"Rows per second. Goals: {GOAL_RATIO:g}x the faster peer, or where Python is called for each")
    print(f"element, at most {GOAL_OVERHEAD:.0%} overhead over a plain loop of that function.\n")
    for cells in table:
        aligned = (
            cell.rjust(width) if place > 1 else cell.ljust(width)
            for place, cell, width in zip(itertools.count(), cells, widths)
        )
        print("|", " | ".join(aligned), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="operators to time (default: all)")
    parser.add_argument("--libraries", nargs="*", choices=list(LIBRARIES), default=list(LIBRARIES))
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--seconds", type=float, default=0.25, help="for each case, size and library")
    parser.add_argument("--compare", type=Path, metavar="JSON", help="take what is not run now from here")
    parser.add_argument("--save", type=Path, metavar="JSON", help="write all the figures here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measure_here(args.child, args)

    known = feedline_pipelines(SIZES["small"])
    if unknown := [case for case in args.cases if case not in known]:
        parser.error(f"no such case: {', '.join(unknown)}. There are: {', '.join(known)}")
    results: Results = json.loads(args.compare.read_text()) if args.compare else {}
    earlier = dict(results.get("feedline", {})) if "feedline" in args.libraries else {}
    failures = []
    for library in args.libraries:
        print(f"timing {library}", file=sys.stderr, flush=True)
        rates, failed = measure_in_child(library, args)
        results.setdefault(library, {}).update(rates)
        failures += failed
    if args.save:
        args.save.write_text(json.dumps(results, indent=1) + "\n")
    asked = (f"{case}/{size}" for case in args.cases or known for size in args.sizes)
    report(results, [key for key in asked if key in results.get("feedline", {})], earlier)
    for failure in failures:
        print("failed:", failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
