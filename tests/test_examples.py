"""Runs the examples as a user would."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *arguments, succeeds=True, **variables):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "1"} | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode == 0) == succeeds, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout if succeeds else done.stderr


def figure(output, pattern):
    return float(re.search(pattern, output)[1].replace(",", ""))


def accuracy(output):
    return figure(output, r"test accuracy: ([\d.]+)%")


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def idx_folder(tmp_path):
    """Noisy images whose label is their bright row. The training files are gzipped, and the others not."""
    folder, rng = tmp_path / "idx", np.random.default_rng(0)
    folder.mkdir()
    for part, count, suffix, encode in ("train", 600, ".gz", gzip.compress), ("t10k", 100, "", bytes):
        images, labels = rng.integers(0, 100, (count, 4, 5), np.uint8), rng.integers(0, 4, count, np.uint8)
        images[np.arange(count), labels] += 150
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(encode(idx(images)))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(encode(idx(labels)))
    return folder


def test_the_classifier_learns_the_digits():
    pytest.importorskip("sklearn")
    output = run("train_classifier.py")
    assert accuracy(output) > 90
    assert figure(output, r"loader alone: +([\d,]+) examples/s") > 0
    assert figure(output, r"training loop: +([\d,]+) examples/s") > 0


def test_the_classifier_reads_a_shard_of_idx_files_and_reuses_its_cache(idx_folder, tmp_path):
    cache = tmp_path / "cache"
    arguments = idx_folder, "--cache", cache, "--num-shards", 2, "--shard", 1
    output = run("train_classifier.py", *arguments)
    assert accuracy(output) > 95
    assert "after 3,000 examples" in output

    files = sorted(cache.rglob("*"))
    assert accuracy(run("train_classifier.py", *arguments)) == accuracy(output)
    assert files and sorted(cache.rglob("*")) == files


def test_the_classifier_explains_a_wrong_folder(tmp_path):
    assert "absent is not a folder" in run("train_classifier.py", tmp_path / "absent", succeeds=False)
    assert "neither train-images-idx3-ubyte nor" in run("train_classifier.py", tmp_path, succeeds=False)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-20], "idx3-ubyte.gz is not a whole IDX file"),
        ("t10k-images-idx3-ubyte", lambda data: data[:-20], "idx3-ubyte is not a whole IDX file"),
        ("t10k-labels-idx1-ubyte", lambda data: b"<html>", "another header"),
        ("t10k-labels-idx1-ubyte", lambda data: idx(np.zeros(7, np.uint8)), "100 t10k images and 7 labels"),
    ],
)
def test_the_classifier_explains_a_damaged_file(idx_folder, name, damage, message):
    path = idx_folder / name
    path.write_bytes(damage(path.read_bytes()))
    assert message in run("train_classifier.py", idx_folder, succeeds=False)


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): ([\d.]+) bits", output)}


def counts(folder, rank):
    with np.load(folder / f"rank-{rank}.npz") as checkpoint:
        return checkpoint["counts"]


@pytest.mark.parametrize(("rank", "world_size"), [("0", "1"), ("1", "2")])
def test_the_language_model_learns_and_resumes_exactly(tmp_path, rank, world_size):
    def train(folder, *arguments):
        return run("language_model.py", tmp_path / folder, *arguments, RANK=rank, WORLD_SIZE=world_size)

    whole = losses(train("whole"))
    assert whole[100] < min(whole[10], 4.5)

    assert max(losses(train("cut", "--stop-after", 30))) == 30
    resumed = train("cut")
    assert "resumed after step 20" in resumed
    assert losses(resumed) == {step: loss for step, loss in whole.items() if step > 20}
    np.testing.assert_array_equal(counts(tmp_path / "cut", rank), counts(tmp_path / "whole", rank))
    assert not losses(train("cut"))


def test_the_language_models_ranks_read_different_text(tmp_path):
    for rank in "01":
        assert len(losses(run("language_model.py", tmp_path, "--steps", 20, RANK=rank, WORLD_SIZE="2"))) == 2
    assert not np.array_equal(counts(tmp_path, 0), counts(tmp_path, 1))
