"""A large cache: how long it takes to open, and how fast it is read when it is not in the page cache. Linux only."""

import argparse
import mmap
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import feedline as fl
import numpy as np

OPEN = """
import re, sys, time
import feedline as fl
private = lambda: int(re.search("RssAnon:(.*)kB", open("/proc/self/status").read())[1]) / 1024
before, start = private(), time.perf_counter()
ds = fl.Dataset.load(sys.argv[1])
ds[len(ds) // 2]
print(f"{(time.perf_counter() - start) * 1e3:.1f} ms and {private() - before:.1f} MB to open it and read a row")
"""


def segments(folder: str) -> list[Path]:
    return sorted(Path(folder).rglob("*.seg"))


def evict(folder: str) -> None:
    for path in segments(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report_opening(what: str, folder: str) -> None:
    child = subprocess.run([sys.executable, "-c", OPEN, folder], capture_output=True, text=True, check=True)
    print(f"{what}, {len(segments(folder)):,} segments: {child.stdout.strip()}", flush=True)


def opening(parent: str | None, rows: int, segment_count: int) -> None:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        fl.Dataset.range(rows).cache(folder).build()
        report_opening(f"{rows:,} rows", folder)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        cached = fl.Dataset.range(100 * segment_count).cache(folder, key="pieces")
        for piece in range(segment_count):
            list(cached.skip(100 * piece).take(100).batch(100))  # Each iterator closes a segment.
        report_opening(f"{len(cached):,} rows", folder)


def direct_read(folder: str) -> int:
    """The disk's own rate: large reads that bypass the page cache, four at a time."""

    def read_every_fourth(path: Path, first: int) -> int:
        buffer = mmap.mmap(-1, 8 << 20)
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            starts = range(first * len(buffer), path.stat().st_size, 4 * len(buffer))
            return sum(os.preadv(file.fileno(), [buffer], start) for start in starts)

    with ThreadPoolExecutor(4) as threads:
        return sum(sum(threads.map(read_every_fourth, [path] * 4, range(4))) for path in segments(folder))


def cold_reading(parent: str | None, gigabytes: float, row_bytes: int, rounds: int) -> None:
    rows = int(gigabytes * 1e9 / row_bytes)
    noise = np.random.default_rng(0).integers(0, 256, (1000, row_bytes), np.uint8)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        fl.Dataset.from_tensor_slices(noise).repeat().take(rows).cache(folder).build()

        def through(order: Callable[[fl.Dataset], fl.Dataset]) -> Callable[[], int]:
            return lambda: sum(batch.nbytes for batch in order(fl.Dataset.load(folder)).batch(256))

        readers = {
            "the disk alone": lambda: direct_read(folder),
            "in order": through(lambda ds: ds),
            "shuffle(10_000)": through(lambda ds: ds.shuffle(10_000)),
            "shuffle(100_000)": through(lambda ds: ds.shuffle(100_000)),
            "shuffle(), the first 5%": through(lambda ds: ds.shuffle().take(rows // 20)),
        }
        rates: dict[str, list[float]] = {name: [] for name in readers}
        faults = {}
        for _ in range(rounds):
            for name, read in readers.items():
                evict(folder)
                before, start = resource.getrusage(resource.RUSAGE_SELF).ru_majflt, time.perf_counter()
                rates[name].append(read() / (time.perf_counter() - start))
                faults[name] = resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before
    sequential = statistics.median(rates["the disk alone"])
    print(f"{rows:,} rows of {row_bytes:,} bytes, evicted before each pass:")
    for name, found in rates.items():
        rate = statistics.median(found)
        print(f"  {name:<26}{rate / 1e6:>8,.0f} MB/s{rate / sequential:>7.0%}{faults[name]:>9,} major faults")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["open", "cold"], help="open, cold, or both")
    parser.add_argument("--directory", help="on the disk to measure")
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--segments", type=int, default=3000)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--row-bytes", type=int, default=3072)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "open" in args.parts:
        opening(args.directory, args.rows, args.segments)
    if "cold" in args.parts:
        cold_reading(args.directory, args.gigabytes, args.row_bytes, args.rounds)


if __name__ == "__main__":
    main()
