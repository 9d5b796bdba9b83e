"""Trains a small NumPy classifier, fed by feedline.

python examples/train_classifier.py                                     # scikit-learn's digits
python examples/train_classifier.py /usr/share/datasets/fashion-mnist   # or any folder of IDX files
"""

import argparse
import contextlib
import gzip
import math
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import feedline as fl
import numpy as np

BATCH_SIZE = 128
Examples = tuple[np.ndarray, np.ndarray]  # uint8 images, and their labels


def prepare(image: np.ndarray, label: np.integer[Any]) -> tuple[np.ndarray, np.integer[Any]]:
    pixels = image.astype(np.float32).ravel() / 255
    return pixels - pixels.mean(), label


def main() -> None:
    args = parse_arguments()
    try:
        train, test = read_folder(args.folder) if args.folder else read_digits()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    with contextlib.nullcontext(args.cache) if args.cache else tempfile.TemporaryDirectory() as directory:
        cached = fl.Dataset.from_tensor_slices(train).map(prepare).cache(directory).build()
        batches = (
            cached.shard(args.num_shards, args.shard, require_non_empty=True)
            .shuffle()
            .repeat(args.epochs)
            .batch(BATCH_SIZE)
            .with_thread_pool(fl.ThreadPool(args.threads, name="loader"))
        )
        print(batches.explain(), end="\n\n")

        start = time.perf_counter()
        examples = sum(len(labels) for _, labels in batches)
        print(f"loader alone:  {examples / (time.perf_counter() - start):,.0f} examples/s")

        model = Classifier(inputs=train[0][0].size, classes=int(train[1].max()) + 1)
        start = time.perf_counter()
        for step, (pixels, labels) in enumerate(batches):
            model.learn(pixels, labels, rate=0.1 * (1 - step / len(batches)))
        print(f"training loop: {examples / (time.perf_counter() - start):,.0f} examples/s")

    held_out = fl.Dataset.from_tensor_slices(test).map(prepare).batch(BATCH_SIZE)
    correct = sum((model.predict(pixels) == labels).sum() for pixels, labels in held_out)
    print(f"test accuracy: {correct / len(test[1]):.1%}, after {examples:,} examples")


class Classifier:
    """One hidden layer, trained by gradient descent with momentum."""

    def __init__(self, inputs: int, classes: int, hidden: int = 128) -> None:
        first = np.random.default_rng(0).normal(0, math.sqrt(2 / inputs), (inputs, hidden))
        shapes = [hidden, (hidden, classes), classes]
        self.weights = [first.astype(np.float32), *(np.zeros(shape, np.float32) for shape in shapes)]
        self.velocities = [np.zeros_like(weight) for weight in self.weights]

    def forward(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, first_bias, second, second_bias = self.weights
        hidden = np.maximum(pixels @ first + first_bias, 0)
        return hidden, hidden @ second + second_bias

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        return self.forward(pixels)[1].argmax(axis=1)

    def learn(self, pixels: np.ndarray, labels: np.ndarray, rate: float) -> None:
        hidden, logits = self.forward(pixels)
        error = np.exp(logits - logits.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error /= len(labels)
        hidden_error = error @ self.weights[2].T * (hidden > 0)
        gradients = pixels.T @ hidden_error, hidden_error.sum(axis=0), hidden.T @ error, error.sum(axis=0)
        for weight, velocity, gradient in zip(self.weights, self.velocities, gradients, strict=True):
            velocity *= 0.9
            velocity += gradient
            weight -= rate * velocity


def read_digits() -> tuple[Examples, Examples]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        sys.exit("error: the digits come with scikit-learn. Install it, or name a folder of IDX files.")
    digits = load_digits()
    images, labels = (digits.images * 255 / 16).astype(np.uint8), digits.target
    held_out = np.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def read_folder(folder: Path) -> tuple[Examples, Examples]:
    """The training and test examples, from files named as MNIST's are."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")

    def read_part(part: str) -> Examples:
        images = read_idx(folder / f"{part}-images-idx3-ubyte", rank=3)
        labels = read_idx(folder / f"{part}-labels-idx1-ubyte", rank=1)
        if not 0 < len(images) == len(labels):
            raise ValueError(f"{folder} has {len(images)} {part} images and {len(labels)} labels for them.")
        return images, labels

    return read_part("train"), read_part("t10k")


def read_idx(plain: Path, rank: int) -> np.ndarray:
    path = plain if plain.is_file() else plain.with_suffix(".gz")
    if not path.is_file():
        raise FileNotFoundError(f"{plain.parent} has neither {plain.name} nor {path.name}.")
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if not data.startswith(bytes([0, 0, 8, rank])):
            raise ValueError("it starts with another header")
        shape = np.frombuffer(data, ">u4", count=rank, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole IDX file of {rank}-dimensional bytes: {error}.") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="of IDX files, gzipped or not")
    parser.add_argument("--cache", type=Path, help="keep the cache in this folder, for the next run")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2, help="in the loader's pool")
    parser.add_argument("--num-shards", type=int, default=1)
    parser.add_argument("--shard", type=int, default=0, help="which of the shards to train on")
    args = parser.parse_args()
    if min(args.epochs, args.threads) < 1 or not 0 <= args.shard < args.num_shards:
        parser.error("--epochs and --threads must be positive, and --shard from 0 to below --num-shards.")
    return args


if __name__ == "__main__":
    main()
