"""Options and corners that neither the random pipelines nor the conformance cases reach."""

import feedline as fl
import numpy as np
import pytest
from promise_kit import flat, read

D = fl.Dataset


def examples(lengths):
    """Pairs of token rows; no token is 0, and none appears twice in a field."""
    rows, starts = [], np.ones(2, np.int64)
    for pair in lengths:
        inputs, targets = (np.arange(start, start + n) for start, n in zip(starts, pair, strict=True))
        rows.append({"inputs": inputs, "targets": targets.astype("i4"), "source": "web"})
        starts += pair
    return D.from_sequence(rows)


@pytest.mark.parametrize("split", [False, True])
def test_fields_are_packed_together_and_lose_no_token(split):
    lengths = np.random.default_rng(0).integers(0, 20 if split else 7, (300, 2))
    ds = examples(lengths).pack({"inputs": 9, "targets": 6}, split=split)
    rows = list(ds)
    for key, total in zip(("inputs", "targets"), lengths.sum(0), strict=True):
        assert flat(row[key][row[f"{key}_segment_ids"] > 0] for row in rows) == list(range(1, total + 1))
    owner = [np.repeat(np.arange(300), column) for column in lengths.T]
    for row in rows:
        assert row["targets"].dtype == "i4" and len(row) == 6
        for segment in range(1, 10):
            tokens = [row[key][row[f"{key}_segment_ids"] == segment] for key in ("inputs", "targets")]
            assert len({*owner[0][tokens[0] - 1], *owner[1][tokens[1] - 1]}) <= 1
    it, again = iter(ds), iter(ds)
    for row in read(rows):
        again.load_state_dict(it.state_dict())
        assert read([next(again), next(it)]) == [row, row]


def test_a_token_budget_goes_by_the_longest_field():
    ds = examples([(1, 4), (4, 1), (2, 2), (2, 2), (1, 1), (8, 0)]).batch_by_tokens(
        8, padding_values={"inputs": -1}
    )
    batches = read(ds)
    assert [len(batch["source"]) for batch in batches] == [2, 3, 1]
    assert batches[0]["inputs"] == [[1, -1, -1, -1], [2, 3, 4, 5]]
    assert batches[0]["targets"] == [[1, 2, 3, 4], [5, 0, 0, 0]]


def test_a_sized_shuffle_of_a_stream_stays_within_its_windows():
    order = read(D.range(1005).filter(lambda x: True).shuffle(100).batch(100))
    assert flat(map(sorted, order)) == list(range(1005)) != flat(order)


def test_an_endless_mixture_has_random_access_and_keeps_each_inputs_order():
    ds = D.sample_from_datasets([D.counter(), D.counter(-1, -1), D.range(1).repeat()], [1, 3, 0])
    far, mixed = ds[10**15], read(ds.take(4000).iterator(epoch=0))
    assert [ds[i] for i in (0, 77, 3999)] == [mixed[i] for i in (0, 77, 3999)]
    ups, downs = [x for x in mixed if x >= 0], [-1 - x for x in mixed if x < 0]
    assert ups == list(range(len(ups))) and downs == list(range(len(downs))) and 850 < len(ups) < 1150
    assert far == pytest.approx(10**15 * (0.25 if far > 0 else -0.75), rel=1e-3)


def test_a_generators_draws_do_not_depend_on_what_the_element_before_drew():
    def draw(x, rng, wasteful):
        result = [rng.integers(2**31, dtype="i4"), rng.spawn(1)[0].integers(2**31)]
        if wasteful:
            rng.integers(9, size=x, dtype="i4"), rng.spawn(x)
        return np.array(result)

    first = read(D.range(20).random_map(lambda x, rng: draw(x, rng, False)))
    assert first == read(D.range(20).random_map(lambda x, rng: draw(x, rng, True), num_parallel_calls=3))
    assert len(set(flat(first))) == 40


def test_a_generator_that_a_function_keeps_stays_its_own():
    kept = []
    read(D.range(20).random_map(lambda x, rng: kept.append(rng) or x))
    assert [rng.random() for rng in kept] == read(D.range(20).random_map(lambda x, rng: rng.random()))


def test_random_maps_in_different_branches_draw_different_numbers():
    views = [D.range(20).random_map(lambda x, rng: rng.random()) for _ in range(2)]
    assert len(set(flat(D.zip(*views)))) == 40


def test_a_random_stage_that_two_branches_share_keeps_them_aligned():
    augmented = D.range(20).random_map(lambda x, rng: x + rng.random())
    for ds in (augmented, D.sample_from_datasets([augmented, D.range(20).map(float)])):
        pairs = read(D.zip(ds, ds.map(lambda x: -x)))
        assert pairs and all(left == -right for left, right in pairs)


def test_a_sequence_gets_python_integers_and_only_those_it_must():
    class Sequence:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            asked.append(index)
            return index

    asked = []
    delivered = read(D.from_sequence(Sequence()).shuffle().shard(3, 1).take(50))
    assert sorted(asked) == sorted(delivered) and set(map(type, asked)) == {int}


def test_a_generator_gets_its_arguments_anew_for_each_pass():
    assert read(D.from_generator(range, args=(2, 4)).repeat(2)) == [2, 3, 2, 3]


def test_list_files_sorts_and_by_default_shuffles(tmp_path):
    paths = [str(tmp_path / f"{i:02}.txt") for i in range(20)]
    for path in [*reversed(paths), tmp_path / "other.bin"]:
        open(path, "w").close()
    assert read(D.list_files(tmp_path / "*.txt", shuffle=False)) == paths
    shuffled = read(D.list_files(tmp_path / "*.txt"))
    assert sorted(shuffled) == paths != shuffled


def test_save_replaces_an_earlier_save_only_when_it_succeeds(folder):
    D.range(3).save(folder)
    with pytest.raises(ZeroDivisionError):
        D.range(9).map(lambda x: 1 // (5 - int(x))).save(folder)
    assert read(D.load(folder)) == [0, 1, 2]
    D.from_generator(lambda: iter("ab")).save(folder)
    assert read(D.load(folder)) == ["a", "b"]


def test_splits_of_a_cached_stream_are_disjoint_under_any_seed():
    parts = D.from_generator(lambda: iter(range(100))).cache().split([0.1, 0.2, 0.7])
    shares = [read(part.shuffle().with_seed(seed)) for seed, part in enumerate(parts)]
    assert list(map(len, shares)) == [10, 20, 70] and sorted(flat(shares)) == list(range(100))


def test_take_while_stops_asking_at_the_first_refusal():
    asked = []
    assert len(read(D.range(5000).take_while(lambda x: asked.append(x) or x < 700))) == 700
    assert len(asked) == 701


def test_a_blank_first_row_of_tokens_is_packed_like_any_other():
    assert [row["tokens"] for row in read(D.from_sequence([[], [1, 2], []]).pack(3))] == [[1, 2, 0]]


def test_a_generator_that_a_function_keeps_is_left_alone():
    kept = []
    drawn = read(D.range(100).random_map(lambda x, rng: kept.append(rng.bit_generator) or 0))
    assert len({int(bits.random_raw()) for bits in kept}) == len(drawn) == 100
    assert len({bits.seed_seq.spawn(1)[0].entropy[0] for bits in kept}) == 100
