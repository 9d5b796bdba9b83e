"""The methods of tf.data that feedline lacks, and how each is done here."""

ADVICE = {
    "fingerprint": "cache(directory) fingerprints its input by itself; `feedline cache ls` shows the result",
    "group_by_window": "use bucket_by_sequence_length(key_func, ...) with no_padding=True to batch by an integer "
    "key, or group inside a from_generator",
    "options": "there are no options: the order is always deterministic, and with_thread_pool sets the threads",
    "with_options": "there are no options: the order is always deterministic, and with_thread_pool sets the "
    "threads",
    "ragged_batch": "use padded_batch, batch_by_tokens or pack",
    "sparse_batch": "use padded_batch",
    "rebatch": "use unbatch().batch(batch_size)",
    "rejection_resample": "use sample_from_datasets, with one dataset for each class and the weights you want",
    "scan": "keep the running state in a generator over this dataset, and use from_generator",
    "snapshot": "use cache(directory)",
    "unique": "keep a set in a generator over this dataset, and use from_generator",
    "window": "use sliding_window(size, shift, stride), which gives arrays and not datasets",
    "make_one_shot_iterator": "use iter(dataset)",
    "make_initializable_iterator": "use iter(dataset)",
    "map_with_legacy_function": "use map",
    "filter_with_legacy_function": "use filter",
    "from_sparse_tensor_slices": "use from_sequence, with a row's indices and values as arrays",
    "output_shapes": "use element_spec",
    "output_types": "use element_spec",
    "output_classes": "use element_spec",
}


def missing(name: str) -> AttributeError:
    advice = ADVICE.get(name)
    return AttributeError(
        f"feedline has no {name}(): {advice}." if advice else f"a Dataset has no attribute {name!r}",
        name=name,
    )
