"""`distribute`: what each rank gets, and what it computes."""

import collections
import itertools
import logging
import sys
from types import SimpleNamespace

import feedline as fl
import numpy as np
import pytest
from promise_kit import flat, plain, read, squared

D = fl.Dataset


def stream(n):
    return D.from_generator(lambda: iter(range(n)))


def rows(n):
    """Row `i` holds `i + 1` throughout, so padding is 0."""
    return D.from_sequence([np.full(1 + i * 5 % 7, i + 1) for i in range(n)])


def owners(batches):
    return [row[0] - 1 for row in flat(batches)]


@pytest.mark.parametrize(("drop", "pad"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("world", "size"), [(1, 3), (2, 1), (3, 2), (4, 5)])
def test_a_stream_is_dealt_as_an_indexed_input_is(world, size, drop, pad):
    def outcome(ds, rank):
        try:
            return read(ds.batch(size, drop).distribute(rank, world, pad=pad))
        except ValueError as error:
            assert "pad=True" in str(error)
            return "refused"

    for n, rank in itertools.product(range(3 * world * size + 2), range(world)):
        assert outcome(stream(n), rank) == outcome(D.range(n), rank), (n, rank)


def test_padding_covers_nests_strings_and_ragged_rows():
    ds = D.zip({"row": rows(7), "name": D.from_tensor_slices(list("abcdefg"))}).padded_batch(3)
    names = []
    for rank in range(4):
        share = ds.distribute(rank, 4, pad=True)
        assert share.element_spec[1] == fl.Spec((3,), bool)
        ((batch, mask),) = share
        assert mask.dtype == bool and len(batch["row"]) == len(batch["name"]) == 3
        names += batch["name"][mask].tolist()
    assert names == list("abcdefg")


BATCHERS = {
    "buckets": lambda ds: ds.bucket_by_sequence_length(None, [3, 5], [4, 3, 2]),
    "token budget": lambda ds: ds.batch_by_tokens(20),
}


@pytest.mark.parametrize("world", [1, 2, 3, 5])
@pytest.mark.parametrize("name", BATCHERS)
def test_whole_batches_are_dealt_in_equal_steps_and_cover_everything(name, world):
    for n in range(20, 45):
        batches = BATCHERS[name](rows(n))
        shares = [read(batches.distribute(rank, world)) for rank in range(world)]
        assert len(set(map(len, shares))) == 1 and all(flat(shares))
        assert sorted(owners(flat(shares))) == list(range(n))
        assert all(share[:-2] == read(batches)[r::world][: len(share[:-2])] for r, share in enumerate(shares))
        padded = [list(batches.distribute(rank, world, pad=True)) for rank in range(world)]
        assert len(set(map(len, padded))) == 1
        assert sorted(owners(batch[mask] for share in padded for batch, mask in share)) == list(range(n))


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("name", BATCHERS)
def test_whole_batches_resume_at_every_step(name, endless, pad):
    for rank in range(3):
        ds = BATCHERS[name](rows(40).shuffle().repeat(None if endless else 1))
        ds = ds.distribute(rank, 3, pad=pad).take(25)
        whole, it = read(ds.iterator(epoch=0)), ds.iterator(epoch=0)
        for step in range(len(whole) + 1):
            again = ds.iterator(epoch=0)
            again.load_state_dict(it.state_dict())
            assert read(again) == whole[step:]
            next(it, None)


def test_full_buckets_stay_full_on_every_rank():
    ds = rows(50).bucket_by_sequence_length(None, [4], [3, 3], drop_remainder=True)
    shares = [read(ds.distribute(rank, 3)) for rank in range(3)]
    assert [len(share) for share in shares] == [len(read(ds)) // 3] * 3
    assert {len(batch) for batch in flat(shares)} == {3}


ENDLESS = {
    "filter": lambda ds: ds.shuffle().repeat().filter(lambda x: True),
    "filter in each round": lambda ds: ds.filter(lambda x: True).repeat(),
    "ignore_errors": lambda ds: ds.shuffle().ignore_errors().repeat(),
    "sized shuffle": lambda ds: ds.filter(lambda x: True).shuffle(5).repeat(),
    "flat_map": lambda ds: ds.flat_map(D.from_tensors).repeat(),
    "unbatch": lambda ds: ds.batch(2).unbatch().repeat(),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ranks_share_each_round_of_an_endless_stream(name):
    ds = ENDLESS[name](D.range(60)).batch(5)
    shares = [flat(ds.distribute(rank, 3).take(12).iterator(epoch=0)) for rank in range(3)]
    for start in (0, 20, 40):
        assert sorted(flat(share[start : start + 20] for share in shares)) == list(range(60))


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_stream_resumes_on_its_own_rank_only(name):
    def make(rank=1, world=3):
        return ENDLESS[name](D.range(31)).batch(4).distribute(rank, world).take(14)

    whole, it = read(make()), iter(make())
    for step in range(1, 15):
        next(it)
        again = make()
        again.load_state_dict(it.state_dict())
        assert read(again) == whole[step:]
    for other in (make(rank=0), make(world=2)):
        with pytest.raises(fl.StateError, match="own state"):
            other.load_state_dict(it.state_dict())


def test_a_rank_computes_only_its_share_of_an_endless_stream(calls):
    ds = squared(D.range(10**6)).filter(lambda x: True).repeat().batch(10)
    assert "whole input" not in ds.distribute(0, 4).explain()
    computed = []
    for rank in range(4):
        assert len(read(ds.distribute(rank, 4).take(5))) == 5
        computed += calls.take()
    assert len(computed) == len(set(computed)) >= 200


def test_an_endless_generator_is_shared_without_overlap():
    ds = D.from_generator(itertools.count).batch(4)
    assert sorted(flat(flat(ds.distribute(rank, 3).take(5) for rank in range(3)))) == list(range(60))


@pytest.mark.parametrize("n", [1, 2, 5])
def test_an_endless_stream_of_few_elements_starves_no_rank(n):
    ds = stream(n).repeat().batch(2)
    seen = [flat(ds.distribute(rank, 4).take(20)) for rank in range(4)]
    assert [len(share) for share in seen] == [40] * 4 and set(flat(seen)) == set(range(n))


def test_an_endless_stream_that_is_mostly_filtered_out_starves_no_rank():
    ds = D.range(40).shuffle().filter(lambda x: x < 3).repeat().batch(2)
    assert [len(read(ds.distribute(rank, 4).take(300))) for rank in range(4)] == [300] * 4


def test_an_endless_mixture_keeps_its_weights_on_every_rank():
    parts = [stream(50).repeat(), stream(50).map(lambda x: x + 100).repeat()]
    ds = D.sample_from_datasets(parts, [3, 1]).batch(100)
    for rank in range(2):
        counts = collections.Counter(x // 100 for x in flat(ds.distribute(rank, 2).take(20)))
        assert 400 < counts[1] < 600


def test_ranks_draw_different_random_numbers():
    def draw(x, rng):
        return rng.random()

    indexed, endless = D.range(40), stream(40).repeat()
    pipelines = [
        lambda rank: indexed.random_map(draw).batch(4).distribute(rank, 2),
        lambda rank: indexed.batch(4).distribute(rank, 2).random_map(lambda x, rng: rng.random(4)),
        lambda rank: endless.random_map(draw).batch(4).distribute(rank, 2).take(5),
        lambda rank: indexed.shard(2, rank).random_map(draw).batch(4),
    ]
    for make in pipelines:
        first, second = (flat(make(rank).iterator(epoch=0)) for rank in range(2))
        assert first and set(first).isdisjoint(second)


def test_explain_says_when_every_rank_reads_everything():
    assert "whole input" in stream(9).batch(2).distribute(0, 2).explain()
    assert "whole input" not in stream(9).cache().batch(2).distribute(0, 2).explain()


AFTER = {
    "filter": lambda ds: ds.filter(lambda batch: True),
    "take_while": lambda ds: ds.take_while(lambda batch: True),
    "unbatch": lambda ds: ds.unbatch(),
    "flat_map": lambda ds: ds.flat_map(D.from_tensor_slices),
    "ignore_errors": lambda ds: ds.ignore_errors(),
    "filter behind a map": lambda ds: ds.map(abs).prefetch(1).filter(lambda batch: True),
    "distribute": lambda ds: ds.distribute(0, 2),
}


@pytest.mark.parametrize("name", AFTER)
def test_a_step_that_could_put_ranks_out_of_step_is_refused(name):
    with pytest.raises(ValueError, match="distribute"):
        AFTER[name](D.range(20).batch(2).distribute(0, 2))


def test_misplaced_distribute_and_bad_ranks_are_refused():
    ds = D.range(20)
    with pytest.raises(ValueError, match="directly follow"):
        ds.batch(2).map(abs).distribute(0, 2)
    with pytest.raises(ValueError, match="Remove the shard"):
        ds.shard(2, 0).map(abs).batch(2).distribute(0, 2)
    for arguments in [(2, 2), (-1, 2), (0, 0), (0, None), (None, 2)]:
        with pytest.raises(ValueError, match=r"rank|world_size"):
            ds.batch(2).distribute(*arguments)


def torch_at(rank, world, initialized=True):
    return SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: initialized,
        get_rank=lambda: rank,
        get_world_size=lambda: world,
    )


def jax_at(rank, world):
    distributed = SimpleNamespace(is_initialized=lambda: True)
    return SimpleNamespace(distributed=distributed, process_index=lambda: rank, process_count=lambda: world)


def ray_at(rank, world):
    context = SimpleNamespace(get_world_rank=lambda: rank, get_world_size=lambda: world)
    return SimpleNamespace(get_context=lambda: context)


@pytest.fixture
def launch(monkeypatch):
    """Sets environment variables, and puts stand-ins for frameworks in `sys.modules`."""

    def launch(job):
        for name, value in job.items():
            if name.isupper():
                monkeypatch.setenv(name, str(value))
            else:
                monkeypatch.setitem(sys.modules, name, value)

    return launch


SRUN = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
JOBS = {
    "nothing": ({}, (0, 1)),
    "variables": ({"RANK": 2, "WORLD_SIZE": 3}, (2, 3)),
    "srun": (SRUN, (1, 2)),
    "sbatch without srun": ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, (0, 1)),
    "torchrun under srun": ({**SRUN, "RANK": 3, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, (3, 4)),
    "torch": ({"torch.distributed": torch_at(1, 4)}, (1, 4)),
    "torch not set up": ({"torch.distributed": torch_at(1, 4, initialized=False)}, (0, 1)),
    "torch and variables": ({"torch.distributed": torch_at(1, 4), "RANK": 1, "WORLD_SIZE": 4}, (1, 4)),
    "jax": ({"jax": jax_at(2, 3)}, (2, 3)),
    "ray": ({"ray.train": ray_at(1, 3)}, (1, 3)),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_rank_is_found_at_first_use_and_logged(name, launch, caplog):
    job, place = JOBS[name]
    ds = D.range(48).batch(2).distribute()
    launch(job)
    with caplog.at_level(logging.INFO, "feedline"):
        assert read(ds) == read(D.range(48).batch(2).distribute(*place))
    assert len(ds) == 24 // place[1]
    assert caplog.text.count("rank {} of {}".format(*place)) == 1


def test_a_look_before_the_job_is_set_up_does_not_stick(launch):
    ds = D.range(8).batch(2).distribute()
    assert len(ds) == 4 and plain(ds[0]) == [0, 1]
    launch({"torch.distributed": torch_at(1, 2)})
    assert len(ds) == 2
    assert read(ds) == [[2, 3], [6, 7]]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"torch.distributed": torch_at(1, 4), "RANK": 0, "WORLD_SIZE": 4}, "disagree.*torch.*RANK"),
        ({**SRUN, "RANK": 0, "WORLD_SIZE": 2}, "disagree.*srun"),
        ({"WORLD_SIZE": 2}, "RANK is not"),
        ({"RANK": "one", "WORLD_SIZE": 2}, "must be integers"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "rank must be"),
    ],
)
def test_a_doubtful_rank_raises_unless_it_is_given(launch, job, message):
    launch(job)
    with pytest.raises(ValueError, match=message):
        read(D.range(8).batch(2).distribute())
    assert read(D.range(8).batch(2).distribute(1, 2)) == [[2, 3], [6, 7]]


def test_a_shard_for_each_rank_is_refused_once_the_rank_is_found(launch):
    ds = D.range(8).shard(2, 0).batch(2).distribute()
    launch({"RANK": 0, "WORLD_SIZE": 2})
    with pytest.raises(ValueError, match="Remove the shard"):
        iter(ds)


def test_a_share_of_an_endless_stream_is_the_same_over_a_cold_and_a_warm_cache():
    for steps in (lambda ds: ds.batch(2).unbatch(), lambda ds: ds.repeat(2).filter(lambda x: True)):
        cached = stream(7).cache()
        ds = steps(cached).repeat().batch(4).distribute(0, 3).take(4)
        cold = read(ds)
        cached.build()
        assert read(ds) == cold


def test_full_batches_inside_an_endless_stream_starve_no_rank():
    ds = stream(6).batch(3, drop_remainder=True).unbatch().repeat().batch(2)
    assert [len(read(ds.distribute(rank, 4).take(9))) for rank in range(4)] == [9] * 4


def test_an_input_that_turns_out_empty_is_not_repeated():
    assert read(D.range(3).batch(4, drop_remainder=True).distribute().repeat()) == []
    assert read(D.range(3).filter(lambda x: False).cache().shuffle().repeat()) == []


def test_random_steps_of_inner_datasets_differ_between_ranks():
    ds = D.range(4).repeat().flat_map(lambda x: D.range(3).random_map(lambda x, rng: rng.random())).batch(6)
    assert len({x for rank in range(2) for x in flat(ds.distribute(rank, 2).take(2))}) == 24


def test_numbered_batches_resume_under_another_world_size():
    it = iter(D.range(20).batch(2).distribute(0, 2).enumerate())
    next(it)
    ranks = [D.range(20).batch(2).distribute(rank, 4).enumerate() for rank in range(4)]
    for ds in ranks:
        ds.load_state_dict(it.state_dict())
    assert sorted(flat(batch for ds in ranks for _, batch in ds)) == list(range(4, 20))
