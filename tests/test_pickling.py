"""Datasets travel to other processes, functions included."""

import copy
import pickle

import feedline as fl
import numpy as np
import pytest
from pipeline_model import Builder, Generator, Pass, Unmodelled, exact
from promise_kit import read

D = fl.Dataset


def test_lambdas_closures_and_epochs_reach_a_new_process(scripts, tmp_path):
    offset = np.arange(2)
    ds = D.from_generator(lambda: iter(range(20))).cache().shuffle().filter(lambda x: x % 3 > 0)
    ds = ds.random_map(lambda x, rng: offset + x + rng.integers(9), 1, 2).padded_batch(3, [4], -1)
    ds = ds.with_thread_pool(fl.ThreadPool(2)).with_seed(5)
    read(ds)
    (tmp_path / "dataset").write_bytes(pickle.dumps(ds))
    source = """
        import pickle
        ds = pickle.loads(Path("dataset").read_bytes())
        report([read(ds), read(ds)])
    """
    assert scripts.run(source) == [read(ds), read(ds)]


@pytest.mark.filterwarnings("ignore:the cache keeps")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_every_operator_survives_a_copy(clone, tmp_path):
    for seed in range(100):
        folder = tmp_path / str(seed)
        stage = Generator(seed, folder, long=False).pipeline()
        try:
            expected = [exact(element) for element in stage.model(Pass(epoch=1))]
        except Unmodelled:
            continue
        ds = Builder(folder)(stage)
        ds.set_epoch(1)
        assert [exact(element) for element in clone(ds)] == expected, "\n".join(stage.lines({}))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_a_copy_keeps_its_class_and_counts_its_own_epochs(clone):
    ds = D.range(30).shuffle().batch(4)
    other = clone(ds)
    assert type(other) is fl.BatchDataset
    assert [read(other), read(other)] == [read(ds), read(ds)]


def test_the_rank_is_found_again_where_the_dataset_arrives(monkeypatch):
    ds = D.range(8).batch(2).distribute()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert read(ds) == [[0, 1], [4, 5]]
    pickled = pickle.dumps(ds)
    monkeypatch.setenv("RANK", "1")
    assert read(pickle.loads(pickled)) == [[2, 3], [6, 7]]


def test_a_dataset_is_pickled_as_it_was_built():
    columns, parts = {"x": [1, 2]}, {"a": D.range(2)}
    datasets = [D.from_tensor_slices(columns), D.zip(parts)]
    columns["x"] = [3, 4]
    parts["b"] = D.range(2)
    assert [read(pickle.loads(pickle.dumps(ds))) for ds in datasets] == [read(ds) for ds in datasets]


def test_an_object_that_holds_a_dataset_over_its_own_method_pickles():
    task = pickle.loads(pickle.dumps(Task()))
    assert read(task.dataset) == [0, 2, 4]


class Task:
    def __init__(self):
        self.factor = 2
        self.dataset = D.range(3).map(self.scale)

    def scale(self, x):
        return x * self.factor


def test_an_iterator_says_what_to_pickle_instead():
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(iter(D.range(3)))
