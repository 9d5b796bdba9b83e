"""A language model's input: text to tokens, cached, mixed, packed, split over ranks, and resumed.

    python examples/language_model.py runs/lm --stop-after 30   # as if it were preempted
    python examples/language_model.py runs/lm                   # goes on from the checkpoint
    RANK=1 WORLD_SIZE=2 python examples/language_model.py runs/two-ranks

The text is prose and code from Python's standard library. The model only counts pairs of bytes, and ranks do
not merge their counts; a real one would average its gradients at each step.
"""

import argparse
import ast
import itertools
import json
import os
import sysconfig
from pathlib import Path

import feedline as fl
import numpy as np

END, VOCABULARY = 256, 257
LENGTH, BATCH_SIZE = 256, 8
CHECKPOINT_EVERY = 20
MODULES = ["argparse", "configparser", "dataclasses", "difflib", "inspect", "statistics", "typing"]


def read_text() -> tuple[list[str], list[str]]:
    """Docstrings, and paragraphs of source code."""
    sources = [Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text("utf-8") for name in MODULES]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    prose = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return [text for text in prose if text], [text for source in sources for text in source.split("\n\n")]


def tokenize(text: str) -> np.ndarray:
    return np.array([*text.encode(), END], np.int32)


def pipeline(cache: Path, steps: int) -> fl.Dataset:
    # Each corpus gets its own entry in the cache. Endless ones keep their weights for the whole run.
    corpora = [
        fl.Dataset.from_tensor_slices(texts).map(tokenize).cache(cache).shuffle().repeat()
        for texts in read_text()
    ]
    mixed = fl.Dataset.sample_from_datasets(corpora, weights=[0.7, 0.3])
    return mixed.pack(LENGTH).batch(BATCH_SIZE).distribute().take(steps)


def learn(counts: np.ndarray, batch: dict[str, np.ndarray]) -> float:
    """Counts the batch's pairs, and returns its loss from before that, in bits per token."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    same_document = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
    pairs = tokens[:, :-1][same_document], tokens[:, 1:][same_document]
    loss = -np.log2(counts[pairs] / counts.sum(axis=1)[pairs[0]]).mean()
    np.add.at(counts, pairs, 1)
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the cache and the checkpoints")
    parser.add_argument("--steps", type=int, default=100, help="of the whole training")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="end this run early")
    args = parser.parse_args()

    batches = iter(pipeline(args.folder / "cache", args.steps))
    counts, done = np.ones((VOCABULARY, VOCABULARY), np.int64), 0
    # After pack() access is in order only, so each rank keeps a state of its own.
    checkpoint = args.folder / f"rank-{os.getenv('RANK', '0')}.npz"
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            counts, done = saved["counts"], int(saved["step"])
            batches.load_state_dict(json.loads(saved["data"].item()))
        print(f"resumed after step {done}")

    for step, batch in enumerate(itertools.islice(batches, args.stop_after), done + 1):
        loss = learn(counts, batch)
        if step % 10 == 0:
            print(f"step {step}: {loss:.4f} bits per token")
        if step % CHECKPOINT_EVERY == 0 or step == args.steps:
            # One file, replaced at once, so that the model and the data cannot be at different steps.
            partial = checkpoint.with_suffix(".partial.npz")
            np.savez(partial, counts=counts, step=step, data=json.dumps(batches.state_dict()))
            partial.replace(checkpoint)


if __name__ == "__main__":
    main()
