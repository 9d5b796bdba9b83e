"""`Dataset`, with a method for each operator, and the five core operators as classes."""

from __future__ import annotations

import builtins
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _arguments, _ranks
from ._arguments import PathLike, flag, integer, integers, local_path, optional_flag, optional_integer
from ._base import AUTOTUNE, DatasetBase, Inputs, Options
from ._functions import UserFunction
from ._padding import PaddingArguments
from ._pool import ThreadPool
from ._spec import Spec, specs_of
from .ops import Step

Steps = Callable[..., Any] | Step | Sequence[Callable[..., Any] | Step]


def _new(constructor: str, *arguments: Any) -> Dataset:
    return object.__new__(Dataset)._make(constructor, *arguments)


def _dataset(value: Any) -> Dataset:
    if not isinstance(value, Dataset):
        raise TypeError(f"a feedline Dataset is needed here, not {type(value).__name__}.")
    return value


def _datasets(values: Any) -> Inputs:
    if not isinstance(values, list | tuple):
        raise TypeError(f"datasets must be a list of datasets, not {type(values).__name__}.")
    return Inputs(map(_dataset, values))


def _in_process(workers: int) -> None:
    if integer("workers", workers) != 0:
        raise ValueError("this version has no worker processes. Use num_parallel_calls= for threads.")


class Dataset(DatasetBase):
    """An immutable description of a sequence of elements: nests of NumPy arrays, `bytes` and `str`.

    Start from a source such as `from_tensor_slices`, add steps, and iterate. Every source and step takes
    `name=`, which shows in errors, `explain()` and `stats()`.

    Example:
        >>> [batch.tolist() for batch in fl.Dataset.range(5).map(lambda x: x * x).batch(2)]
        [[0, 1], [4, 9], [16]]
    """

    def __init__(self) -> None:
        raise TypeError("make a Dataset with a source, such as Dataset.from_tensor_slices(arrays).")

    # Sources

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> Dataset:
        """The rows of some equally long arrays, in tuples and dicts.

        C-contiguous arrays are borrowed, and must not change while the dataset is in use.

        Example:
            >>> fl.Dataset.from_tensor_slices({"word": ["a", "b"], "x": np.eye(2)})[1]
            {'word': 'b', 'x': array([0., 1.])}
        """
        return _new("from_tensor_slices", tensors, Options(name))

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> Dataset:
        """A dataset whose only element is `tensors`."""
        return _new("from_tensors", tensors, Options(name))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
        output_signature: Any = None,
        name: str | None = None,
        *,
        element_spec: Any = None,
    ) -> Dataset:
        """What `generator(*args)` yields. It is called anew for each pass, and again to resume one.

        `output_signature` is tf.data's name for `element_spec`; `output_types` with `output_shapes` is its older
        way to say the same.
        """
        if not callable(generator):
            raise TypeError(
                "from_generator needs a function that returns an iterator, to call for each pass."
            )
        function = UserFunction(generator if args is None else functools.partial(generator, *args))
        spec = output_signature if element_spec is None else element_spec
        if output_types is not None or output_shapes is not None:
            spec = specs_of(output_types, output_shapes)
        return _new("from_generator", function, Options(name, spec))

    @staticmethod
    def from_sequence(
        obj: Any,
        *,
        num_parallel_calls: int | None = None,
        workers: int = 0,
        element_spec: Any = None,
        name: str | None = None,
    ) -> Dataset:
        """`obj[0]`, `obj[1]`, ... with random access: a list, a torch or Hugging Face dataset, an HDF5 array."""
        if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
            raise TypeError(f"{type(obj).__name__} lacks __len__ or __getitem__. Use from_generator for it.")
        _in_process(workers)
        threads = optional_integer("num_parallel_calls", num_parallel_calls)
        get_item = UserFunction(obj.__getitem__, indexes=True)
        return _new("from_sequence", len(obj), get_item, threads, Options(name, element_spec))

    @staticmethod
    def range(*args: int, output_type: Any = np.int64, name: str | None = None) -> Dataset:
        """The numbers of Python's `range(*args)`."""
        if not 1 <= len(args) <= 3:
            raise TypeError(f"range takes stop, or start, stop and maybe step, not {len(args)} arguments.")
        start, stop, step, *_ = integers("range's arguments", (0, *args, 1) if len(args) == 1 else (*args, 1))
        return _new("range", start, stop, step, output_type, Options(name))

    @staticmethod
    def counter(start: int = 0, step: int = 1, dtype: Any = np.int64, name: str | None = None) -> Dataset:
        """`start`, `start + step`, ... without end."""
        return _new("counter", integer("start", start), integer("step", step), dtype, Options(name))

    @staticmethod
    def random(
        seed: int | None = 0, rerandomize_each_iteration: bool | None = None, name: str | None = None
    ) -> Dataset:
        """Endless random int64 values below 2**32. They differ in each pass, unless told not to."""
        each_pass = optional_flag("rerandomize_each_iteration", rerandomize_each_iteration, True)
        return _new("random", _arguments.seed(seed), each_pass, Options(name))

    @staticmethod
    def list_files(
        file_pattern: PathLike | Sequence[PathLike],
        shuffle: bool | None = None,
        seed: int | None = 0,
        name: str | None = None,
    ) -> Dataset:
        """The paths that match some glob patterns, as `str`. As in tf.data, they are shuffled by default."""
        from ._paths import matches

        files = Dataset.from_tensor_slices(matches(file_pattern), name)
        return files.shuffle(seed=seed) if optional_flag("shuffle", shuffle, True) else files

    @staticmethod
    def load(
        directory: PathLike, key: str | None = None, *, element_spec: Any = None, name: str | None = None
    ) -> Dataset:
        """A finished cache, or what `save` wrote, without its pipeline.

        Where the directory has several entries, `key` is one's key, or the name that `feedline cache ls` shows.
        """
        if isinstance(key, Spec | tuple | dict):  # As tf.data takes it.
            key, element_spec = None, key
        return _new("load", local_path("directory", directory), key, Options(name, element_spec))

    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> Dataset:
        """Elements of several datasets side by side, nested as the datasets are. It ends with the shortest.

        Example:
            >>> fl.Dataset.zip({"n": fl.Dataset.counter(), "x": fl.Dataset.from_tensor_slices(["a"])})[0]["x"]
            'a'
        """
        if (datasets is None) == (not args):
            raise TypeError("zip takes datasets as its arguments or as datasets=, and not both.")
        nest = datasets if datasets is not None else args[0] if len(args) == 1 else args
        return _new("zip", (nest,), Options(name))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset],
        weights: Sequence[float] | None = None,
        seed: int | None = 0,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """A random mix of datasets, each in its own order, in proportion to `weights`.

        When one runs out, the others go on, unless `stop_on_empty_dataset`. A weight of 0 leaves a dataset
        out. If all are endless and have random access, so has the mix.
        """
        return _new(
            "sample_from_datasets",
            _datasets(datasets),
            None if weights is None else _arguments.numbers("weights", weights),
            _arguments.seed(seed),
            flag("stop_on_empty_dataset", stop_on_empty_dataset),
            optional_flag("rerandomize_each_iteration", rerandomize_each_iteration, True),
            Options(name),
        )

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[Dataset],
        choice_dataset: Dataset,
        stop_on_empty_dataset: bool = True,
        name: str | None = None,
    ) -> Dataset:
        """For each number in `choice_dataset`, the next element of that one of `datasets`."""
        stop = flag("stop_on_empty_dataset", stop_on_empty_dataset)
        return _new(
            "choose_from_datasets", _datasets(datasets), _dataset(choice_dataset), stop, Options(name)
        )

    # The five core operators

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        parallel_copy: bool | None = None,
        element_spec: Any = None,
    ) -> BatchDataset:
        """Stacks consecutive elements; see `BatchDataset`. Batches are always made in parallel and in order."""
        optional_integer("num_parallel_calls", num_parallel_calls)
        return BatchDataset(
            self,
            batch_size,
            drop_remainder,
            parallel_copy=parallel_copy,
            name=name,
            element_spec=element_spec,
        )

    def repeat(
        self, count: int | None = None, name: str | None = None, *, element_spec: Any = None
    ) -> RepeatDataset:
        """Goes through the dataset `count` times, or without end; see `RepeatDataset`."""
        return RepeatDataset(self, count, name=name, element_spec=element_spec)

    def shard(
        self,
        num_shards: int,
        index: int,
        name: str | None = None,
        *,
        require_non_empty: bool = False,
        element_spec: Any = None,
    ) -> ShardDataset:
        """Every `num_shards`-th element, from `index` on; see `ShardDataset`."""
        return ShardDataset(
            self, num_shards, index, require_non_empty=require_non_empty, name=name, element_spec=element_spec
        )

    def cache(
        self,
        filename: PathLike | None = None,
        name: str | None = None,
        *,
        key: str | None = None,
        element_spec: Any = None,
    ) -> CacheDataset:
        """Computes each element once, and keeps it in memory or in a directory; see `CacheDataset`."""
        return CacheDataset(self, filename, key=key, name=name, element_spec=element_spec)

    def with_thread_pool(
        self, pool: ThreadPool, name: str | None = None, *, element_spec: Any = None
    ) -> ThreadPoolDataset:
        """Computes this dataset on `pool`; see `ThreadPoolDataset`."""
        return ThreadPoolDataset(self, pool, name=name, element_spec=element_spec)

    # Order

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = 0,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> Dataset:
        """Every element once, in a new order each pass.

        With no size, everything is permuted, in constant memory. With one, blocks of rows are, and then
        windows of about that many elements, so that reads stay sequential. A stream needs a size or a cache.
        """
        size = optional_integer("buffer_size", buffer_size)
        each_pass = optional_flag("reshuffle_each_iteration", reshuffle_each_iteration, True)
        return _new("shuffle", self, size, _arguments.seed(seed), each_pass, Options(name))

    def with_seed(self, seed: int) -> Dataset:
        """This pipeline with `seed` mixed into the seed of each of its random steps, but not of `split`."""
        return _new("with_seed", self, _arguments.seed(seed))

    def split(
        self, fractions: Sequence[float], seed: int | None = 0, name: str | None = None
    ) -> list[Dataset]:
        """Disjoint random parts, which are the same in every pass.

        Example:
            >>> [len(part) for part in fl.Dataset.range(100).split([0.9, 0.1])]
            [90, 10]
        """
        shares, key = _arguments.numbers("fractions", fractions), _arguments.seed(seed)
        return [
            _new("split", self, shares, part, key, Options(name)) for part in builtins.range(len(shares) or 1)
        ]

    def take(self, count: int, name: str | None = None) -> Dataset:
        """The first `count` elements; all of them if it is -1."""
        return _new("take", self, integer("count", count), Options(name))

    def skip(self, count: int, name: str | None = None) -> Dataset:
        """All but the first `count` elements; none if it is -1."""
        return _new("skip", self, integer("count", count), Options(name))

    def concatenate(self, dataset: Dataset, name: str | None = None) -> Dataset:
        """These elements, then those of `dataset`."""
        constructor, arguments = self._recipe
        # A loop that appends dataset after dataset makes one wide stage, not a deep chain.
        earlier = arguments[0] if constructor == "concatenate" and arguments[1].name is None else [self]
        return _new("concatenate", Inputs([*earlier, _dataset(dataset)]), Options(name))

    def enumerate(self, start: int = 0, name: str | None = None) -> Dataset:
        """Pairs of a number, counted from `start`, and an element."""
        return _new("enumerate", self, integer("start", start), Options(name))

    def distribute(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        pad: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """This rank's batches. All ranks take equally many steps, and together see each element once.

        It directly follows a batching step, whose size is per rank. Without arguments, the rank comes from
        torch.distributed, JAX, Ray Train, `RANK` and `WORLD_SIZE`, or `srun`. With `pad`, every batch is full
        and comes as `(batch, mask)`, with the mask true for real rows.

        Example:
            >>> [[b.tolist() for b in fl.Dataset.range(5).batch(2).distribute(r, 2)] for r in (0, 1)]
            [[[0, 1], [3]], [[2], [4]]]
        """
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither.")
        ranks = _ranks.find if rank is None else (integer("rank", rank), integer("world_size", world_size))
        return _new("distribute", self, ranks, flag("pad", pad), Options(name))

    # Functions

    def map(
        self,
        map_func: Steps,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool | None = None,
        name: str | None = None,
        *,
        field: str | int | None = None,
        workers: int = 0,
        element_spec: Any = None,
    ) -> Dataset:
        """Applies a function, a native step, or a list of them to each element, or to its `field`.

        A plain tuple is unpacked into arguments. A function runs on the iterating thread, unless
        `num_parallel_calls`, `prefetch` or a pool moves it. The order is always kept.
        """
        return self._mapped(map_func, None, num_parallel_calls, field, workers, Options(name, element_spec))

    def random_map(
        self,
        map_func: Steps,
        seed: int | None = 0,
        num_parallel_calls: int | None = None,
        *,
        field: str | int | None = None,
        workers: int = 0,
        element_spec: Any = None,
        name: str | None = None,
    ) -> Dataset:
        """`map`, where each function also gets `rng=`: a NumPy generator for that stage, pass and element.

        Example:
            >>> noisy = fl.Dataset.range(3).random_map(lambda x, rng: x + rng.random())
            >>> list(noisy.iterator(epoch=0)) == list(noisy.iterator(epoch=0)) != list(noisy.iterator(epoch=1))
            True
        """
        options = Options(name, element_spec)
        return self._mapped(map_func, _arguments.seed(seed), num_parallel_calls, field, workers, options)

    def _mapped(
        self, steps: Steps, seed: int | None, threads: int | None, field: Any, workers: int, options: Options
    ) -> Dataset:
        """Each function is a stage, and so is each run of native steps."""
        _in_process(workers)
        threads, stages = optional_integer("num_parallel_calls", threads), list[tuple[Any, ...]]()
        listed: Sequence[Any] = steps if isinstance(steps, list | tuple) else [steps]
        for native, run in itertools.groupby(listed, lambda step: isinstance(step, Step)):
            if native:
                stages.append(("map_native", Inputs(run), field))
            else:
                stages += [("map", UserFunction(function), threads, field, seed) for function in run]
        if not stages:
            raise ValueError("map needs at least one function or step.")
        dataset = self
        for number, (constructor, *arguments) in builtins.enumerate(stages, 1):
            dataset = _new(
                constructor, dataset, *arguments, options if number == len(stages) else Options(options.name)
            )
        return dataset

    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> Dataset:
        """The elements for which `predicate` is true."""
        return _new("filter", self, UserFunction(predicate), Options(name))

    def take_while(self, predicate: Callable[..., Any], name: str | None = None) -> Dataset:
        """The elements before the first for which `predicate` is false."""
        return _new("take_while", self, UserFunction(predicate), Options(name))

    def flat_map(self, map_func: Callable[..., Dataset], name: str | None = None) -> Dataset:
        """The elements of the dataset that `map_func` makes of each element, one dataset after another."""
        return _new("flat_map", self, UserFunction(map_func), Options(name))

    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """`flat_map` with `cycle_length` datasets open, which take turns to give `block_length` elements.

        The cycle is 16 by default, on every machine. With `num_parallel_calls`, that many datasets are
        opened ahead, and each open one is made ahead.
        """
        return _new(
            "interleave",
            self,
            UserFunction(map_func),
            optional_integer("cycle_length", cycle_length),
            optional_integer("block_length", block_length),
            optional_integer("num_parallel_calls", num_parallel_calls),
            Options(name),
        )

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        """`transformation_func(self)`, so that a function of datasets can stand in a chain."""
        return _dataset(transformation_func(self))

    def ignore_errors(
        self, max_errors: int | None = None, *, log_warning: bool = True, name: str | None = None
    ) -> Dataset:
        """Skips bad elements, logs each, and counts them in the iterator's `skipped`.

        One more than `max_errors` raises, and so does a pass that fails entirely. Damaged caches, network
        outages and memory errors are never skipped. Skips are logged whatever `log_warning` says.
        """
        # tf.data's first argument is `log_warning`.
        limit = None if isinstance(max_errors, bool) else optional_integer("max_errors", max_errors)
        return _new("ignore_errors", self, limit, Options(name))

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> Dataset:
        """Moves the Python functions upstream to a thread, and keeps at least `buffer_size` elements ready.

        A pipeline without Python functions is made ahead anyway.
        """
        size = AUTOTUNE if buffer_size is None else integer("buffer_size", buffer_size)
        return _new("prefetch", self, size, Options(name))

    # Batches and sequences

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """`batch` for elements of different shapes, each padded at the end of each dimension.

        `padded_shapes` is nested like the elements; `None` or -1 pads to the longest in the batch.
        `padding_values` is one value or a nest of them, and by default zero or the empty string.

        Example:
            >>> fl.Dataset.from_sequence([[1], [2, 3]]).padded_batch(2, padding_values=-1)[0].tolist()
            [[1, -1], [2, 3]]
        """
        size, drop = integer("batch_size", batch_size), flag("drop_remainder", drop_remainder)
        padding = PaddingArguments.unless_default(padded_shapes, padding_values)
        return _new("batch", self, size, drop, None, True, padding, Options(name))

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any] | None,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """Padded batches of elements of similar length. An element of length `n` goes in the first bucket
        whose boundary is above `n`, or else in the last, and a bucket is emptied when it has a batch.

        With `None` for the function, the length is that of the element's first array, and no Python is called.
        """
        return _new(
            "bucket_by_sequence_length",
            self,
            None if element_length_func is None else UserFunction(element_length_func),
            integers("bucket_boundaries", bucket_boundaries),
            integers("bucket_batch_sizes", bucket_batch_sizes),
            not flag("no_padding", no_padding),
            PaddingArguments.unless_default(padded_shapes, padding_values),
            flag("pad_to_bucket_boundary", pad_to_bucket_boundary),
            flag("drop_remainder", drop_remainder),
            Options(name),
        )

    def batch_by_tokens(
        self, max_tokens: int, *, padding_values: Any = None, name: str | None = None
    ) -> Dataset:
        """Padded batches of consecutive elements, as many as keep rows times longest row within `max_tokens`.

        An element's length is the longest first dimension among its arrays. One that is longer than
        `max_tokens` is a `DataError`.
        """
        padding = PaddingArguments.unless_default(None, padding_values)
        return _new("batch_by_tokens", self, integer("max_tokens", max_tokens), padding, Options(name))

    def pack(
        self,
        length: int | Mapping[str, int],
        *,
        split: bool = True,
        pad_value: Any = 0,
        name: str | None = None,
    ) -> Dataset:
        """Packs rows of tokens, in order, into `{"tokens", "segment_ids", "positions"}` of one length.

        Segments count from 1 in each row, with 0 for padding. Without `split`, no row is cut, and one that
        is too long is a `DataError`. A dict of lengths packs those fields together and drops the others.

        Example:
            >>> row = next(iter(fl.Dataset.from_sequence([[7, 8], [9]]).pack(4)))
            >>> {key: value.tolist() for key, value in row.items()}
            {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
        """
        fields = length.items() if isinstance(length, Mapping) else [(None, length)]
        lengths = [(key, integer("length", size)) for key, size in fields]
        padding = PaddingArguments.unless_default(
            None, None if pad_value is None or np.array_equal(pad_value, 0) else pad_value
        )
        return _new("pack", self, lengths, flag("split", split), padding, Options(name))

    def unbatch(self, name: str | None = None) -> Dataset:
        """The rows of each element, one by one."""
        return _new("unbatch", self, Options(name))

    def sliding_window(self, size: int, shift: int = 1, stride: int = 1, name: str | None = None) -> Dataset:
        """Full windows of `size` elements, `stride` apart, stacked. Each starts `shift` after the one before.

        Example:
            >>> [window.tolist() for window in fl.Dataset.range(6).sliding_window(3, shift=2)]
            [[0, 1, 2], [2, 3, 4]]
        """
        numbers = integer("size", size), integer("shift", shift), integer("stride", stride)
        return _new("sliding_window", self, *numbers, Options(name))


class BatchDataset(Dataset):
    """Consecutive elements of `dataset`, stacked along a new first axis.

    Args:
        batch_size: How many go in a batch.
        drop_remainder: Whether to leave out a last batch that is smaller.
        parallel_copy: Whether one batch's copy is split over the pool's threads; `None` decides by its size.
        element_spec: What the batches must be like, as for each of the core operators.

    Raises:
        DataError: When read, if the elements of a batch differ in shape.

    Example:
        >>> [batch.tolist() for batch in fl.BatchDataset(fl.Dataset.range(5), 2, drop_remainder=True)]
        [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        parallel_copy: bool | None = None,
        name: str | None = None,
        element_spec: Any = None,
    ) -> None:
        size, drop = integer("batch_size", batch_size), flag("drop_remainder", drop_remainder)
        parallel = None if parallel_copy is None else flag("parallel_copy", parallel_copy)
        self._make("batch", _dataset(dataset), size, drop, parallel, False, None, Options(name, element_spec))


class RepeatDataset(Dataset):
    """`dataset`, `count` times over; without end if that is `None` or -1. Each round is a new pass.

    Example:
        >>> [int(x) for x in fl.RepeatDataset(fl.Dataset.range(2), 2)]
        [0, 1, 0, 1]
    """

    def __init__(
        self, dataset: Dataset, count: int | None = None, *, name: str | None = None, element_spec: Any = None
    ) -> None:
        self._make("repeat", _dataset(dataset), optional_integer("count", count), Options(name, element_spec))


class ShardDataset(Dataset):
    """Every `num_shards`-th element of `dataset`, from `index` on. With random access, no other is computed.

    Args:
        require_non_empty: Whether to raise `ValueError`, on every shard, if some shard would be empty.

    Example:
        >>> [int(x) for x in fl.ShardDataset(fl.Dataset.range(10), num_shards=3, index=1)]
        [1, 4, 7]
    """

    def __init__(
        self,
        dataset: Dataset,
        num_shards: int,
        index: int,
        *,
        require_non_empty: bool = False,
        name: str | None = None,
        element_spec: Any = None,
    ) -> None:
        place = integer("num_shards", num_shards), integer("index", index)
        required = flag("require_non_empty", require_non_empty)
        self._make("shard", _dataset(dataset), *place, required, Options(name, element_spec))


class CacheDataset(Dataset):
    """`dataset`, with each element computed once. It fills as it is read, or at once with `build()`.

    Args:
        filename: The directory to keep it in, which other pipelines and processes may share. `None` or
            `""` keeps it in memory.
        key: Names the entry in that directory, in place of the pipeline's fingerprint.

    Raises:
        ValueError: If the pipeline cannot be fingerprinted and there is no `key`.
        CacheError: When read, if the entry is damaged or was made by another pipeline.

    Example:
        >>> words = fl.Dataset.from_generator(lambda: iter(["a", "b"]))
        >>> len(fl.CacheDataset(words).build())
        2
    """

    def __init__(
        self,
        dataset: Dataset,
        filename: PathLike | None = None,
        *,
        key: str | None = None,
        name: str | None = None,
        element_spec: Any = None,
    ) -> None:
        if not isinstance(key, str | None):
            raise TypeError(f"key must be a str, not {key!r}.")
        directory = None if filename in (None, "", b"") else local_path("filename", filename)
        self._make("cache", _dataset(dataset), directory, key, Options(name, element_spec))
        if random := dataset._node.random_stages():
            warnings.warn(
                f"the cache keeps what {random[0]} gives in its first pass, so every epoch will be the same. "
                "Put random steps after cache().",
                stacklevel=3,
            )


class ThreadPoolDataset(Dataset):
    """`dataset`, computed on `pool`, Python functions included. The nearest pool downstream of a stage wins.

    Example:
        >>> pool = fl.ThreadPool(2, name="loader")
        >>> len(list(fl.ThreadPoolDataset(fl.Dataset.range(4).map(np.sqrt), pool)))
        4
    """

    def __init__(
        self, dataset: Dataset, pool: ThreadPool, *, name: str | None = None, element_spec: Any = None
    ) -> None:
        if not isinstance(pool, ThreadPool):
            raise TypeError(f"pool must be a feedline.ThreadPool, such as ThreadPool(4), not {pool!r}.")
        self._make("with_thread_pool", _dataset(dataset), pool, Options(name, element_spec))
