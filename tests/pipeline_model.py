"""Random pipelines, each with a plain-Python model of its output.

The model owns every operator's logic. Only random orders and draws come from feedline, out of pipelines over
`range` that have nothing else to get wrong.
"""

import dataclasses
import functools
import itertools
import random
import zlib
from typing import NamedTuple

import feedline as fl
import numpy as np

D = fl.Dataset
INT = fl.Spec((), np.int64)
BAD = object()  # an element whose function failed
# What the model does not foresee: whether access is random, and whether a shuffle would leak.
REFUSALS = ("would leak", "cannot be shuffled whole", "can be split", "already cuts the data")


class Unmodelled(Exception):
    """The pipeline is meant to raise, or is too large to be worth checking."""


class Pass(NamedTuple):
    epoch: int = 0
    rounds: tuple[int, ...] = ()  # of the enclosing repeats, innermost first
    seed: int | None = None  # of a `with_seed` downstream

    def round(self, number):
        return self._replace(rounds=(number, *self.rounds))

    def numbers(self, ds):
        """What `ds`, of known length, gives in this pass."""
        length = len(ds)
        if length == 0:
            return []
        for number in self.rounds:
            ds = ds.repeat(number + 1).skip(number * length)
        ds = ds if self.seed is None else ds.with_seed(self.seed)
        (batch,) = ds.batch(length).iterator(epoch=self.epoch)
        return batch.tolist()


@dataclasses.dataclass(frozen=True)
class Kind:
    """As much of the elements' type as decides which steps may follow."""

    ints: int | None = None  # the rank, if the element is one int64 array
    even: bool = True  # all have the same shapes
    rows: bool = False  # an element's leaves share a first dimension
    field: bool = False  # a dict with an integer at "id"
    depth: int = 0  # times stacked

    def stacked(self, even):
        return Kind(None if self.ints is None else self.ints + 1, even, True, False, self.depth + 1)


NUMBER, TEXT = Kind(ints=0), Kind()
ROW, RECORD = Kind(ints=1, even=False, rows=True), Kind(even=False, field=True)


class Pair(NamedTuple):
    left: object
    right: object


# Elements


def exact(value):
    """An element in a form whose `==` sees nests, dtypes, shapes and values."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: exact(value[key]) for key in sorted(value)}
    if isinstance(value, tuple):
        return [type(value).__name__, *map(exact, value)]
    return value


def leafwise(function, *nests):
    first = nests[0]
    if isinstance(first, dict):
        return {key: leafwise(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, tuple):
        items = [leafwise(function, *parts) for parts in zip(*nests, strict=True)]
        return Pair(*items) if isinstance(first, Pair) else tuple(items)
    return function(*nests)


def leaves(nest):
    found = []
    leafwise(found.append, nest)
    return found


def stack(elements):
    """Stacks, and pads where shapes differ."""

    def stack_leaf(*cells):
        if isinstance(cells[0], str | bytes):
            return np.array(cells, dtype=object)
        if cells[0].ndim == 0:
            return np.array(cells)
        shape = [max(dims) for dims in zip(*(cell.shape for cell in cells), strict=True)]
        out = np.zeros((len(cells), *shape), cells[0].dtype)
        if out.dtype == object:
            out[...] = ""
        for row, cell in zip(out, cells, strict=True):
            row[tuple(map(slice, cell.shape))] = cell
        return out

    return leafwise(stack_leaf, *elements)


def chunks(items, size, drop=False):
    return [items[i : i + size] for i in range(0, len(items) - (size - 1) * drop, size)]


# The functions that pipelines call


def digest(*parts):
    return np.int64(zlib.crc32(repr(exact(parts)).encode()) % 1000)


def call(function, element, **options):
    return function(*element, **options) if type(element) is tuple else function(element, **options)


def same(*parts):
    return parts[0] if len(parts) == 1 else parts


def to_row(*parts):
    number = digest(*parts)
    return np.arange(number % 7, dtype=np.int64) + number


def to_text(*parts):
    number = digest(*parts)
    return "é" * (number % 3) + str(number) + "\0" * (number % 2)


def to_record(*parts):
    number = digest(*parts)
    return {"id": number, "more": Pair(to_text(number), (to_row(number), np.float32(number / 4)))}


def to_pair(*parts):
    return digest(*parts), np.full(2, digest(*parts) % 2, bool)


def with_draw(*parts, rng):
    return digest(*parts) + draw(rng=rng)


def draw(*_, rng):
    return rng.integers(1000)


def unless_multiple(modulus, *parts):
    return digest(*parts) % modulus != 0


def fragile(modulus, *parts):
    if not unless_multiple(modulus, *parts):
        raise ZeroDivisionError("bad row")
    return same(*parts)


def inner_numbers(*parts):
    number = int(digest(*parts))
    return range(number, number + number % 5)


def inner_dataset(form, *parts):
    numbers = inner_numbers(*parts)
    ds = D.range(numbers.start, numbers.stop)
    if form == "stream":
        return D.from_generator(lambda: iter(numbers))
    return ds.batch(2).unbatch() if form == "unbatched" else ds


# Pipelines


class Builder:
    """Makes each stage once, so that a stage which two branches share is one dataset."""

    def __init__(self, folder):
        self.folder, self.built = str(folder), {}

    def __call__(self, stage):
        if stage not in self.built:
            self.built[stage] = eval(stage.code, {**globals(), **stage.names(self)})
        return self.built[stage]


class Stage:
    """A step as source text, in which `x` and `y` are its inputs, and a model from a `Pass` to a list."""

    def __init__(self, text, kind, model, inputs=(), *, opaque=False, **values):
        self.text, self.kind, self.inputs, self.values = text, kind, inputs, values
        self.code, self.model = compile(text, "<pipeline>", "eval"), functools.cache(model)
        self.opaque = opaque or any(stage.opaque for stage in inputs)  # it has no fingerprint

    def names(self, build):
        return {"folder": build.folder, **self.values, **dict(zip("xy", map(build, self.inputs)))}  # noqa: B905

    def then(self, text, function, kind=None, **values):
        """A step whose output is a function of its input's alone."""
        return Stage(f"x.{text}", kind or self.kind, lambda at: function(self.model(at)), (self,), **values)

    def lines(self, seen):
        """The pipeline as a program, for a failure's message."""
        if self not in seen:
            for stage in self.inputs:
                yield from stage.lines(seen)
            seen[self] = f"d{len(seen)}"
            inputs = "".join(f"{name} = {seen[s]}; " for name, s in zip("xy", self.inputs, strict=False))
            yield f"{inputs}{seen[self]} = {self.text}"


def step(weight=1, *, keeps_kind=False, carries_errors=False):
    def register(method):
        method.weight, method.keeps_kind, method.carries_errors = weight, keeps_kind, carries_errors
        return method

    return register


class Generator:
    """Grows one pipeline. A step returns `None` where it does not apply."""

    def __init__(self, seed, folder, long):
        self.rng, self.long, self.keys = random.Random(seed), long, itertools.count()
        self.limit = 15_000 if long else 150
        self.unread, self.scratch = Builder(folder / "unread"), Builder(folder / "scratch")
        self.steps = [method for method in vars(Generator).values() if hasattr(method, "weight")]

    def pick(self, *options):
        return self.rng.choice(options)

    def size(self):
        return self.pick(1, 2, 3, 7, 8, 9, 63, 65, 513) if self.long else self.rng.randint(1, 5)

    def count(self, x):
        return self.rng.randint(0, len(x.model(Pass())) + 2)

    def threads(self):
        return self.pick(None, None, 1, 3, fl.AUTOTUNE)

    def pipeline(self):
        x = self.grow(self.source(), self.rng.randint(1, 5 if self.long else 8))
        if self.rng.random() < 0.3:
            x = self.attempt(Generator.distribute, x) or x
        if self.rng.random() < 0.1:
            seed, before = self.rng.randint(1, 9), x
            x = Stage(f"x.with_seed({seed})", x.kind, lambda at: before.model(at._replace(seed=seed)), (x,))
        return x

    def grow(self, x, count, only=None):
        steps = [method for method in self.steps if only is None or getattr(method, only)]
        for method in self.rng.choices(steps, [method.weight for method in steps], k=4 * count):
            if grown := count and self.attempt(method, x):
                x, count = grown, count - 1
        return x

    def attempt(self, method, x):
        try:
            if (grown := method(self, x)) is None:
                return None
            self.unread(grown)
            length = len(grown.model(Pass()))
        except Unmodelled:
            return None
        except ValueError as error:
            if any(reason in str(error) for reason in REFUSALS):
                return None
            raise
        return grown if length <= self.limit and (length > 1 or self.rng.random() < 0.2) else None

    def source(self):
        n = self.pick(73, 74, 586, 1200, 4700, 9000) if self.long else self.pick(0, 1, *range(2, 30))
        form = self.pick("range", "range", "counter", "slices", "nest", "generator", "generator", "sequence")
        if form in ("range", "counter"):
            text = f"D.range(3, {3 + 2 * n}, 2)" if form == "range" else f"D.counter(3, 2).take({n})"
            return Stage(text, NUMBER, lambda _: list(np.arange(3, 3 + 2 * n, 2)))
        if form == "slices":
            text, kind = f"np.arange({3 * n}).reshape({n}, 3)", Kind(ints=1, rows=True)
            return Stage(f"D.from_tensor_slices({text})", kind, lambda _: list(eval(text)))
        if form == "nest" and n:
            text = f"dict(id=np.arange({n}), more=(list(map(to_text, range({n}))), np.ones(({n}, 2), 'f2')))"
            rows = [{"id": np.int64(i), "more": (to_text(i), np.ones(2, "f2"))} for i in range(n)]
            return Stage(f"D.from_tensor_slices({text})", Kind(field=True), lambda _: rows)
        make, kind = self.pick((digest, NUMBER), (to_row, ROW), (to_text, TEXT), (to_record, RECORD))
        rows = f"list(map({make.__name__}, range({n})))"
        text = f"D.from_generator({rows}.__iter__)"
        if form == "sequence":
            text = f"D.from_sequence({rows}, num_parallel_calls={self.threads()})"
        return Stage(text, kind, lambda _: eval(rows), opaque=True)

    def is_stream(self, x):
        facts = self.unread(x).explain().splitlines()[-1]
        return ", stream" in facts and "until built" not in facts

    def standing_for(self, x, ds):
        """`ds`, with `x` as an empty branch, since draws depend on the shards and random steps upstream."""
        return ds.concatenate(self.scratch(x).take(0).map(digest, element_spec=INT))

    def branches(self, x):
        """Two pipelines with elements of one type."""
        if self.rng.random() < 0.6:
            return x, self.grow(x, self.rng.randint(0, 2), only="keeps_kind")
        pair = x, self.grow(self.source(), self.rng.randint(0, 2))
        return tuple(s if s.kind == NUMBER else self.mapped(s, digest, NUMBER) for s in pair)

    def mapped(self, x, function, kind):
        text = f"map({function.__name__}, {self.threads()})"
        return x.then(text, lambda items: [call(function, item) for item in items], kind)

    # Order

    @step(3, keeps_kind=True, carries_errors=True)
    def shuffle(self, x):
        size = self.pick(None, self.size(), 4 * self.size())
        arguments, stream = (size, self.rng.randint(0, 3), self.rng.random() < 0.7), self.is_stream(x)

        def model(at):
            items = x.model(at)
            numbers = D.range(len(items))
            if stream:
                numbers = D.zip(numbers, D.counter().batch(1, True).unbatch()).map(lambda i, _: i)
            order = at.numbers(numbers.shuffle(*arguments))
            assert sorted(order) == list(range(len(items)))
            return [items[i] for i in order]

        return Stage(f"x.shuffle{arguments}", x.kind, model, (x,))

    @step(2, keeps_kind=True, carries_errors=True)
    def repeat(self, x):
        count = self.pick(0, 1, 2, 2, 3)

        def model(at):
            return [item for number in range(count) for item in x.model(at.round(number))]

        return Stage(f"x.repeat({count})", x.kind, model, (x,))

    def endless(self, x, at):
        for number in range(60):
            if not (items := x.model(at.round(number))):
                # `cardinality` calls it endless all the same, as tf.data does.
                raise Unmodelled
            yield from items
        raise Unmodelled

    @step(keeps_kind=True)
    def repeat_without_end(self, x):
        count = 2 * self.count(x)

        def model(at):
            return list(itertools.islice(self.endless(x, at), count))

        return Stage(f"x.repeat().take({count})", x.kind, model, (x,))

    @step(keeps_kind=True, carries_errors=True)
    def shard(self, x):
        shards = self.pick(1, 2, 3, 70) if self.long else self.pick(1, 2, 3)
        index = self.rng.randrange(shards)
        return x.then(f"shard({shards}, {index})", lambda items: items[index::shards])

    @step(keeps_kind=True, carries_errors=True)
    def take(self, x):
        count = self.count(x)
        return x.then(f"take({count})", lambda items: items[:count])

    @step(keeps_kind=True)
    def skip(self, x):
        count = self.count(x) // 2
        return x.then(f"skip({count})", lambda items: items[count:])

    @step(keeps_kind=True)
    def split(self, x):
        part = self.pick(0, 1)

        def model(items):
            return [items[i] for i in D.range(len(items)).split([0.4, 0.6])[part]]

        return x.then(f"split([0.4, 0.6])[{part}]", model)

    @step()
    def enumerate(self, x):
        kind = Kind(even=x.kind.even, depth=x.kind.depth)
        return x.then("enumerate(5)", lambda items: [(np.int64(i), v) for i, v in enumerate(items, 5)], kind)

    # Steps that change nothing

    @step(3, keeps_kind=True)
    def cache(self, x):
        key = f"k{next(self.keys)}" if x.opaque or self.rng.random() < 0.7 else None
        text = self.pick("x.cache()", "x.cache()", f"x.cache(folder, key={key!r})")
        return Stage(text, x.kind, lambda at: x.model(Pass(seed=at.seed)), (x,))

    @step(2, keeps_kind=True, carries_errors=True)
    def threads_and_buffers(self, x):
        pool = f"with_thread_pool(fl.ThreadPool({self.pick(1, 2, 4)}))"
        return x.then(self.pick(pool, f"prefetch({self.pick(1, 3, 100, fl.AUTOTUNE)})"), list)

    # Functions

    @step(3)
    def map(self, x):
        options = [(digest, NUMBER), (to_row, ROW), (to_row, ROW), (to_text, TEXT), (to_record, RECORD)]
        return self.mapped(x, *self.pick(*options, (to_pair, Kind()), (same, x.kind)))

    @step()
    def map_field(self, x):
        if x.kind.field:
            steps = self.pick("digest", "[fl.ops.cast('i2'), fl.ops.cast('i8'), digest]")
            text = f"map({steps}, {self.threads()}, field='id')"
            return x.then(text, lambda items: [{**item, "id": digest(item["id"])} for item in items])

    @step(2)
    def native(self, x):
        if (rank := x.kind.ints) is None:
            return None
        axes = tuple(reversed(range(rank)))
        text, function, kind = self.pick(
            ("cast('f4')", lambda v: v.astype("f4"), dataclasses.replace(x.kind, ints=None)),
            (f"transpose({axes})", np.transpose, x.kind),
            ("reshape(-1)", np.ravel, dataclasses.replace(x.kind, ints=1, rows=True)),
        )
        return x.then(f"map(fl.ops.{text})", lambda items: list(map(function, items)), kind)

    @step(2)
    def random_map(self, x):
        seed = next(self.keys)  # Its own, since equal stages in two branches are told apart by their place.

        def model(at):
            items = x.model(at)
            draws = at.numbers(self.standing_for(x, D.range(len(items))).random_map(draw, seed))
            return [call(digest, item) + number for item, number in zip(items, draws, strict=True)]

        return Stage(f"x.random_map(with_draw, {seed}, {self.threads()})", NUMBER, model, (x,))

    @step(2, keeps_kind=True)
    def filter(self, x):
        modulus = self.pick(2, 3, 10)
        text = f"filter(functools.partial(unless_multiple, {modulus}))"
        return x.then(text, lambda items: [item for item in items if call(digest, item) % modulus])

    @step(keeps_kind=True)
    def take_while(self, x):
        modulus = 997 if self.long else 17
        text = f"take_while(functools.partial(unless_multiple, {modulus}))"
        return x.then(
            text, lambda items: list(itertools.takewhile(lambda v: call(digest, v) % modulus, items))
        )

    @step(2, keeps_kind=True)
    def ignore_errors(self, x):
        modulus = self.pick(3, 10)
        failing = x.then(
            f"map(functools.partial(fragile, {modulus}), {self.threads()})",
            lambda items: [item if call(digest, item) % modulus else BAD for item in items],
        )

        def model(items):
            good = [item for item in items if item is not BAD]
            if items and not good:
                raise Unmodelled
            return good

        return self.grow(failing, self.pick(0, 0, 1, 2), only="carries_errors").then("ignore_errors()", model)

    @step(2)
    def interleave(self, x):
        function = f"functools.partial(inner_dataset, {self.pick('range', 'stream', 'unbatched')!r})"
        cycle, block, text = 1, 1, f"flat_map({function})"
        if self.rng.random() < 0.6:
            cycle, block = self.rng.randint(1, 4), self.rng.randint(1, 3)
            text = f"interleave({function}, {cycle}, {block}, {self.threads()})"

        def model(items):
            waiting, slots, out = [call(inner_numbers, item) for item in reversed(items)], [None] * cycle, []
            for turn in itertools.cycle(range(cycle)):
                if not waiting and not any(slots):
                    return list(map(np.int64, out))
                if slots[turn] is None and waiting:
                    slots[turn] = iter(waiting.pop())
                out += (taken := list(itertools.islice(slots[turn] or (), block)))
                if len(taken) < block:
                    slots[turn] = None

        return x.then(text, model, NUMBER)

    # Batches and sequences

    def batching(self, x):
        return "batch" if x.kind.even and self.rng.random() < 0.8 else "padded_batch"

    @step(3)
    def batch(self, x):
        if x.kind.depth < 2:
            size, drop = self.size(), self.rng.random() < 0.4
            text, kind = (
                f"{self.batching(x)}({size}, drop_remainder={drop})",
                x.kind.stacked(x.kind.even and drop),
            )
            return x.then(text, lambda items: list(map(stack, chunks(items, size, drop))), kind)

    @step(3)
    def unbatch(self, x):
        def model(items):
            return [leafwise(lambda a, i=i: a[i], v) for v in items for i in range(len(leaves(v)[0]))]

        if x.kind.rows:
            rank = None if x.kind.ints is None else x.kind.ints - 1
            kind = Kind(rank, x.kind.even or rank == 0, bool(rank), False, max(x.kind.depth - 1, 0))
            return x.then("unbatch()", model, kind)

    @step()
    def sliding_window(self, x):
        size, shift, stride = self.rng.randint(1, 4), self.size(), self.rng.randint(1, 3)
        span = (size - 1) * stride + 1

        def model(items):
            return [stack(items[i : i + span : stride]) for i in range(0, len(items) - span + 1, shift)]

        if x.kind.even and x.kind.depth < 2:
            return x.then(f"sliding_window({size}, {shift}, {stride})", model, x.kind.stacked(True))

    @step(3)
    def bucket(self, x):
        sizes, drop = [self.size() for _ in range(3)], self.rng.random() < 0.3

        def model(items):
            buckets, out = [[], [], []], []
            for item in items:
                number = (len(item) >= 2) + (len(item) >= 5)
                buckets[number].append(item)
                if len(buckets[number]) == sizes[number]:
                    out.append(stack(buckets[number]))
                    buckets[number] = []
            return out + [stack(bucket) for bucket in buckets if bucket and not drop]

        if x.kind.ints == 1:
            text = (
                f"bucket_by_sequence_length({self.pick('len', None)}, [2, 5], {sizes}, drop_remainder={drop})"
            )
            return x.then(text, model, x.kind.stacked(False))

    @step(3)
    def batch_by_tokens(self, x):
        budget = 5 + 3 * self.size()

        def model(items):
            batches, longest = [], 0
            for item in items:
                if len(item) > budget:
                    raise Unmodelled
                longest = max(longest, len(item), 1)
                if not batches or longest * (len(batches[-1]) + 1) > budget:
                    batches.append([])
                    longest = max(len(item), 1)
                batches[-1].append(item)
            return list(map(stack, batches))

        if x.kind.ints == 1:
            return x.then(f"batch_by_tokens({budget})", model, x.kind.stacked(False))

    @step(3)
    def pack(self, x):
        split = self.rng.random() < 0.6
        length = self.size() + (0 if split else 5)

        def packed(segments):
            padding = [0] * (length - sum(map(len, segments)))
            numbered = [(n, p) for n, segment in enumerate(segments, 1) for p in range(len(segment))]
            return {
                "tokens": np.array([token for s in segments for token in s] + [-1] * len(padding), np.int64),
                "segment_ids": np.array([n for n, _ in numbered] + padding, np.int32),
                "positions": np.array([p for _, p in numbered] + padding, np.int32),
            }

        def model(items):
            rows, room = [], 0
            for tokens in items:
                if len(tokens) > length and not split:
                    raise Unmodelled
                while len(tokens):
                    if room < (1 if split else len(tokens)):
                        rows.append([])
                        room = length
                    rows[-1].append(tokens[:room])
                    tokens, room = tokens[room:], max(room - len(tokens), 0)
            return list(map(packed, rows))

        if x.kind.ints == 1:
            return x.then(f"pack({length}, split={split}, pad_value=-1)", model, Kind(rows=True, depth=1))

    # Joins

    @step(2)
    def zip(self, x):
        x, y = self.rng.sample([x, self.pick(x, self.grow(x, 1), self.grow(self.source(), 2))], 2)
        text, join = self.pick(
            ("x, y", same), ("Pair(x, y)", Pair), ("dict(b=x, a=y)", lambda b, a: locals())
        )
        kind = Kind(even=x.kind.even and y.kind.even, depth=max(x.kind.depth, y.kind.depth))
        return Stage(f"D.zip({text})", kind, lambda at: list(map(join, x.model(at), y.model(at))), (x, y))

    @step(2)
    def concatenate(self, x):
        x, y = self.branches(x)
        return Stage("x.concatenate(y)", x.kind, lambda at: x.model(at) + y.model(at), (x, y))

    @step(2)
    def sample(self, x):
        x, y = self.branches(x)
        ending, count = self.pick("all", "first", "never"), 2 * self.count(x)
        options = {"weights": [self.pick(1, 3), 2], "seed": next(self.keys)}

        def choices(at, lengths, total):
            labels = [D.range(n, n + 1).repeat(length) for n, length in enumerate(lengths)]
            inputs = [self.standing_for(stage, ds) for stage, ds in zip((x, y), labels, strict=True)]
            return at.numbers(D.sample_from_datasets(inputs, **options).take(total))

        def model(at):
            if ending == "never":
                inputs = [self.endless(x, at), self.endless(y, at)]
                return [next(inputs[n]) for n in choices(at, [count, count], count)]
            inputs = [x.model(at), y.model(at)]
            total = sum(map(len, inputs))
            return choose(
                inputs, choices(at, map(len, inputs) if ending == "all" else [total] * 2, total), True
            )

        text = f"D.sample_from_datasets([x, y], stop_on_empty_dataset={ending == 'first'}, **{options})"
        if ending == "never":
            for stage in (x, y):
                next(self.endless(stage, Pass()))
            text = f"D.sample_from_datasets([x.repeat(), y.repeat()], **{options}).take({count})"
        return Stage(text, x.kind, model, (x, y))

    @step()
    def choose(self, x):
        x, y = self.branches(x)
        pattern, stop = [self.pick(0, 1) for _ in range(5)], self.rng.random() < 0.5
        times = self.count(x) // 2
        text = f"D.choose_from_datasets([x, y], D.from_tensor_slices({pattern}).repeat({times}), {stop})"
        return Stage(
            text, x.kind, lambda at: choose([x.model(at), y.model(at)], pattern * times, stop), (x, y)
        )

    # Ranks

    def distribute(self, x):
        world, size = self.rng.randint(1, 4), self.size()
        rank, ending = self.rng.randrange(world), self.pick("even", "even", "drop", "pad")

        def model(items):
            steps = chunks(items, world * size, ending == "drop")
            if ending == "even" and len(items) < world * len(steps):
                raise Unmodelled
            if ending == "even" and steps and (short := world - len(steps[-1])) > 0:
                steps[-2:] = steps[-2][:-short], steps[-2][-short:] + steps[-1]
            shares = [np.array_split(range(len(step)), world)[rank] for step in steps]
            batches = [[step[i] for i in share] for step, share in zip(steps, shares, strict=True)]
            return [stack(batch) if batch else np.zeros(0, np.int64) for batch in batches]

        if ending == "pad" and x.kind != NUMBER:
            x = self.mapped(x, digest, NUMBER)
        text = f"{self.batching(x)}({size}, drop_remainder={ending == 'drop'}).distribute({rank}, {world}"
        # What fills the padding is not promised, so only the real rows are compared.
        text += ", pad=True).map(lambda batch, mask: batch[mask])" if ending == "pad" else ")"
        x = x.then(text, model, x.kind.stacked(False))
        after = [Generator.repeat, Generator.take, Generator.map, Generator.threads_and_buffers]
        for method in self.rng.choices(after, k=self.rng.randint(0, 3)):
            x = method(self, x)
        return x


def choose(inputs, choices, stop_on_empty):
    inputs, out = list(map(iter, inputs)), []
    for number in choices:
        out += (taken := list(itertools.islice(inputs[number], 1)))
        if stop_on_empty and not taken:
            break
    return out
