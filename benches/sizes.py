"""Shuffled batches of every size, from arrays and from a disk cache, beside a NumPy `take` loop.

Prints feedline's rate over NumPy's for each row size and batch size.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import feedline as fl
import numpy as np

LARGEST_BATCH_BYTES = 2**30


def batches_per_second(batches: Iterator[Any], seconds: float) -> float:
    count, stride, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or count < 3:
        for _ in itertools.islice(batches, stride):
            pass
        count, stride = count + stride, min(2 * stride, 1 + count // 8)
    return count / elapsed


def numpy_take(data: np.ndarray, batch: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        for rows in rng.permutation(len(data))[: len(data) // batch * batch].reshape(-1, batch):
            yield data.take(rows, axis=0)


def rate(batches: Iterator[Any], seconds: float) -> float:
    batches_per_second(batches, seconds)
    return statistics.median(batches_per_second(batches, seconds) for _ in range(3))


def ratios(data: np.ndarray, source: fl.Dataset, batches: list[int], seconds: float) -> Iterator[str]:
    for batch in batches:
        if batch * data[0].nbytes > LARGEST_BATCH_BYTES or batch > len(data):
            yield ""
            continue
        ours = rate(iter(source.shuffle().repeat().batch(batch)), seconds)
        yield f"{ours / rate(numpy_take(data, batch), seconds):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row-bytes", type=int, nargs="+", default=[8, 64, 784, 12_288, 150_528, 602_112])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64, 512, 8192])
    parser.add_argument("--megabytes", type=int, default=400, help="of data, in at most a million rows")
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--cache", action="store_true", help="read a disk cache, beside numpy.memmap")
    args = parser.parse_args()
    print("| row bytes |", " | ".join(f"batch {batch}" for batch in args.batches), "|")
    print("|---:" * (1 + len(args.batches)) + "|")
    for size in args.row_bytes:
        data = np.ones((min(args.megabytes * 10**6 // size, 10**6), size), np.uint8)
        source = fl.Dataset.from_tensor_slices(data)
        with tempfile.TemporaryDirectory() as folder:
            if args.cache:
                source = source.cache(folder).build()
                np.save(f"{folder}/data.npy", data)
                data = np.asarray(np.load(f"{folder}/data.npy", mmap_mode="r"))
            print(
                f"| {size:,} |", " | ".join(ratios(data, source, args.batches, args.seconds)), "|", flush=True
            )


if __name__ == "__main__":
    main()
