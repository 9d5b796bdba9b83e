"""States of version 1 keep resuming to the same elements.

A failure here means that users' checkpoints would break: the format or a random order has changed. Running
this file writes the states that are missing, and never replaces one.
"""

import itertools
import json
from pathlib import Path

import feedline as fl
import numpy as np
import pytest
from promise_kit import read

D = fl.Dataset
FOLDER = Path(__file__).parent / "data" / "state-v1"


def draw(x, rng):
    # Raw bits, since NumPy does not promise to keep its distributions' streams.
    return x * 100 + int(rng.bit_generator.random_raw()) % 100


def indexed():
    parts = [D.range(50).split([0.8, 0.2])[0].shuffle(seed=1), D.range(100, 300).shuffle(16).shard(2, 1)]
    ds = D.sample_from_datasets([part.repeat() for part in parts], [2, 1], seed=2).take(90)
    return ds.random_map(draw, seed=3).batch(6).with_seed(4)


def elastic(rank=1, world=2, size=4):
    return D.range(61).shuffle().batch(size).distribute(rank, world).repeat(2)


def stream():
    numbers = D.from_generator(lambda: iter(range(30))).shuffle(7).map(lambda x: x + 0 * (1 // int(x % 9)))
    numbers = numbers.ignore_errors().interleave(lambda x: D.range(x, x + x % 3).shuffle(), 3, 2).repeat(2)
    rows = D.sample_from_datasets([numbers, D.range(50, 60)]).map(lambda x: np.full(1 + x % 4, x))
    rows = rows.bucket_by_sequence_length(None, [3], [3, 2]).unbatch()
    return rows.pack(5).map(lambda row: row["tokens"]).batch(2).distribute(1, 2)


def endless_stream():
    return D.range(40).shuffle().filter(lambda x: x % 5 > 0).repeat().batch(3).distribute(1, 3).take(16)


PIPELINES = {make.__name__: make for make in (indexed, elastic, stream, endless_stream)}


def following(make, state):
    """The rest of the epoch, and the next one."""
    ds = elastic(rank=2, world=3, size=5) if make is elastic else make()
    ds.load_state_dict(state)
    return [read(ds), read(ds)]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_version_1_state_resumes_to_the_same_elements(name):
    saved = json.loads((FOLDER / f"{name}.json").read_text())
    assert saved["state"]["version"] == 1 and all(saved["following"])
    assert following(PIPELINES[name], saved["state"]) == saved["following"]


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, make in PIPELINES.items():
        if not (path := FOLDER / f"{name}.json").exists():
            ds = make()
            ds.set_epoch(2)
            read(itertools.islice(ds, 5))
            state = ds.state_dict()
            path.write_text(json.dumps({"state": state, "following": following(make, state)}) + "\n")
