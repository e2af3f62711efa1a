"""The Dataset: an immutable, lazy description of records and of what to do with them."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from feedline import rules
from feedline.combine import samplers
from feedline.combine.cache import Cached
from feedline.combine.concat_zip import OnePartPerRow
from feedline.combine.mix import Mix
from feedline.combine.nested import RecipeSource, passing_indices, with_verdicts
from feedline.combine.packing.source import MAX_LENGTH as MAX_PACKED_LENGTH
from feedline.combine.packing.source import POSITIONS, SEGMENTS, Packed
from feedline.combine.streams import FilteredStream
from feedline.combine.unbatch import Unbatched
from feedline.core.columns import Names, Sample, to_samples
from feedline.core.errors import (
    OutOfRangeError,
    RowError,
    UsageError,
    check_choice,
    check_columns,
    check_count,
    quoted,
)
from feedline.core.functions import Function, is_transform
from feedline.core.lazy import lazy
from feedline.core.numbers import is_number
from feedline.core.op import Op, flattened
from feedline.core.random import key_of
from feedline.core.schema import Field, Schema
from feedline.core.source import Draw, Picks, Stream, nested_in
from feedline.core.traits import Trait
from feedline.core.user_source import as_source
from feedline.engine.column_scan import ColumnValues
from feedline.engine.launcher import process_key
from feedline.engine.padding import as_padding
from feedline.engine.scan import schedule_for
from feedline.engine.workers.choice import Workers
from feedline.formats.common.target import PathLike
from feedline.formats.files.kinds import column_for
from feedline.formats.files.read_files import ReadFiles
from feedline.iteration.seeds import call_site, next_number
from feedline.loader import Loader, steps_of
from feedline.order.spec import (
    FILLS,
    LAST_POLICIES,
    SHARD_MODES,
    Batch,
    BatchByLength,
    BatchByValue,
    Keep,
    Order,
    PlannedBatch,
    Repeat,
    RepeatEach,
    Shard,
    Shuffle,
    Slice,
)
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import Recipe
from feedline.plan.stages.columns import Cast, Rename, Select, Stage, WithIndex, WithPath
from feedline.plan.stages.functions import map_stages
from feedline.rules import sortedness, videos
from feedline.rules.box_formats import check_box_formats
from feedline.rules.sample_rates import check_sample_rates

ColumnNames = str | Sequence[str]


class Dataset:
    """Every method returns a new dataset. Start from `open`, `from_arrays`, `from_items` or `from_generator`."""

    def __init__(self, recipe: Recipe | Any) -> None:
        if not isinstance(recipe, Recipe):  # a source, as for `from_source`
            recipe = Recipe(as_source(recipe))
        self.recipe = recipe
        self._names = recipe.names  # which also checks that every stage fits its columns
        self._site = call_site() if recipe.order.shard else ""

    def __len__(self) -> int:
        """The records that this rank reads in an epoch, or the batches once batched."""
        return steps_of(schedule_for(self._pipeline, 0), 0)

    def __bool__(self) -> bool:
        return True  # or `if dataset` would run filters, and fail on streams

    def __getitem__(self, index: int) -> Sample:
        if isinstance(index, slice):
            raise UsageError("ds[i] takes one index: use skip and take for a range")
        records, length = self._indexed, self._indexed.length
        if not -length <= operator.index(index) < length:
            raise OutOfRangeError(f"index {index} is out of range for {length} records")
        # There is no epoch here, so each call has random values of its own.
        nonce = key_of(*process_key(), next_number("item")) if Trait.RANDOM in records.traits else 0
        picks = replace(Picks.of([operator.index(index) % length]), draw=Draw(nonce=nonce))
        try:
            return to_samples(records.read(picks, None))[0]
        except RowError as failure:
            raise Pipeline(Recipe(records)).blame(failure, picks) from failure.error.__cause__

    def __iter__(self) -> Iterator[Sample]:
        """The next epoch of a default loader."""
        return iter(self._loader)

    def __repr__(self) -> str:
        return f"<Dataset of {'columns not yet known' if self._names is None else quoted(self._names)}>"

    def __reduce__(self) -> tuple[type[Dataset], tuple[Recipe]]:
        return Dataset, (self.recipe,)

    @property
    def schema(self) -> Schema:
        """The form of each column in one record, before any batching."""
        return Pipeline(self.recipe.unbatched()).sample_schema()

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, where the source knows them."""
        return None if self.recipe.source.classes is None else list(self.recipe.source.classes)

    @property
    def metadata(self) -> dict[str, Any]:
        """Whatever else the source knows, such as COCO's `category_ids`."""
        return copy.deepcopy(dict(self.recipe.source.metadata))

    # Columns

    def select(self, *columns: ColumnNames) -> Dataset:
        """Keep these columns, in this order. What only the others need is never read or computed.

        Args:
            columns: Names, or lists of names.

        Example:
            ds.select("image", "label")
        """
        return self._then(Select(as_names([name for group in columns for name in as_names(group)])))

    def rename(self, names: Mapping[str, str] | str | None = None, new: str = "", /, **more: str) -> Dataset:
        """Give columns new names.

        Args:
            names: A dict from old names to new ones, or one old name followed by its `new` one.
            **more: The same as keywords.

        Example:
            ds.rename({"image/encoded": "image"})
            ds.rename("text", "caption")
        """
        new_names = ({names: new} if isinstance(names, str) else dict(names or {})) | more
        as_names(list(new_names.values()))
        return self._then(Rename(new_names))

    def cast(self, types: Mapping[str, Any] | ColumnNames = (), dtype: Any = None, /, **more: Any) -> Dataset:
        """Change columns' types. A cast that would change an integer's value raises.

        Args:
            types: A dict of NumPy types by column, or columns that all get `dtype`. A `Field` declares the shape too.
            **more: The same as keywords.

        Example:
            ds.cast(label="int32")
            ds.cast(["x", "y"], "float32")
        """
        targets = dict(types) if isinstance(types, Mapping) else dict.fromkeys(as_names(types) if types else (), dtype)
        return self._then(Cast({name: _cast_target(target) for name, target in (targets | more).items()}))

    def with_index(self, name: str = "index") -> Dataset:
        """Add each record's index in this dataset, which later shuffles and subsets keep.

        Args:
            name: The new column.

        Example:
            ds.with_index().shuffle()
        """
        rules.check_no_batch_maps(self.recipe, "with_index")
        stage = WithIndex(as_names(name)[0], len(self.recipe.selection))
        return self._with(stages=(*self.recipe.stages, stage))

    def with_path(self, name: str = "path") -> Dataset:
        """Add each record's file: its full path or URL, or its name in an archive.

        Converted shards have the paths only if they were converted with them, and are then returned as they are.

        Args:
            name: The new column.

        Example:
            fl.open("photos").with_path().shuffle()
        """
        rules.check_no_batch_maps(self.recipe, "with_path")
        source, (name,) = self.recipe.source, as_names(name)
        if not source.has_paths:
            if name in (self.recipe.sample_names or ()):
                return self
            raise UsageError(
                "these records are not files of their own. If they were, call with_path() before you convert them or "
                "make a stream of them. For the name of a row's table, open each table, add its name with map, and "
                "use fl.concat. For a number that identifies each record, use with_index()"
            )
        stage = WithPath(name, replaces=any(part.path_column == name for part in nested_in(source)))
        return self._with(stages=(*self.recipe.stages, stage))

    def map(
        self,
        fn: Any,
        on: ColumnNames | Mapping[str, str] | None = None,
        into: ColumnNames | None = None,
        *,
        thread_safe: bool = False,
    ) -> Dataset:
        """Apply a function, an op or a list of them to each sample, or to each batch after `batch`.

        A function with an `rng` parameter is given its own `numpy.random.Generator`, and one with an `epoch` parameter
        is given the epoch.

        Args:
            fn: A function, an op, a transform of torchvision's or timm's, or a list that is applied in turn.
            on: The columns to pass. Without it, a function takes and returns a dict. For ops, a dict such as
                `{"image": "img", "boxes": "bbox"}` says which column has which role.
            into: The names of the results, which otherwise replace `on`.
            thread_safe: Lets several threads call `fn` at once. By default they take turns.

        Example:
            ds.map([V.Decode(), V.RandomResizedCrop(224)], on="image")
            ds.map(len, on="text", into="length")
        """
        steps = list(fn) if isinstance(fn, list | tuple) else [fn]
        if (recipe := videos.for_map(self.recipe, steps)) is not self.recipe:
            return Dataset(recipe).map(fn, on, into, thread_safe=thread_safe)
        if any(map(is_transform, steps := flattened(steps))):
            from feedline.vision.translate.chain import with_ops_for_transforms  # only now, since it loads Numba

            steps = with_ops_for_transforms(steps, recipe.order.batch is not None, thread_safe, on)
        if on is None and (op := next((step for step in flattened(steps) if isinstance(step, Op)), None)):
            names = self._names or ()
            if op.default_column not in names and (field := column_for(op.default_column, names)):
                return self.rename(field, op.default_column).map(fn, on, into, thread_safe=thread_safe)
            if op.default_column == "image" and "image" not in names and "video" in names:
                on = "video"
        place = sum(stage.places for stage in recipe.stages + recipe.batch_stages)
        roles, on = (tuple(on), list(on.values())) if isinstance(on, Mapping) else (None, on)
        inputs, outputs = (None if names is None else as_names(names) for names in (on, into))
        is_batched, metadata = recipe.order.batch is not None, recipe.source.metadata
        stages = map_stages(steps, inputs, outputs, place, is_batched, roles, metadata, thread_safe)
        check_box_formats(recipe, stages)
        check_sample_rates(recipe, stages)
        return self._then(*stages)

    def read_files(
        self,
        on: ColumnNames,
        into: ColumnNames,
        root: PathLike | None = None,
        suffix: str = "",
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Add a column with the bytes of the files that another column names.

        Args:
            on: A column of paths or ids, or several.
            into: The new column, or one for each.
            root: The folder or URL that the files are in, and may not lie outside. By default, the table's own.
            suffix: Added to each value, as in `root/<value><suffix>`.
            storage_options: For a URL. By default, the table's.

        Example:
            fl.open("train.csv").read_files("id", "image", root="train", suffix=".jpg")
        """
        return self.map(ReadFiles(self.recipe.source, root, suffix, storage_options), on=on, into=into)

    # Subsets

    def take(self, n: int) -> Dataset:
        """The first `n` records: of the rank's share after `shard`, and `n` batches after `batch`.

        Args:
            n: How many to keep. After `shuffle`, they are others in each epoch.

        Example:
            ds.shuffle().take(100)
        """
        return self._slice("take", 0, check_count("n", n, least=0))

    def skip(self, n: int) -> Dataset:
        """All but what `take(n)` gives. It is refused where the two could share records.

        Args:
            n: How many to leave out.

        Example:
            train, valid = ds.skip(1000), ds.take(1000)
        """
        return self._slice("skip", check_count("n", n, least=0), None)

    def subset(self, indices: Sequence[int] | Any) -> Dataset:
        """These records, in this order. One that is named twice comes twice, with random values of its own.

        Args:
            indices: A list, an array or a tensor of indices, or a mask with a boolean for each record.

        Example:
            ds.subset([4, 0, 7])
        """
        recipe = rules.for_subset(self.recipe)
        return Dataset(replace(recipe, selection=(*recipe.selection, samplers.subset_of(recipe, indices))))

    def split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        stratify: str | None = None,
        group: str | Literal[False] | None = None,
    ) -> list[Dataset]:
        """Random subsets that never overlap, and are the same for every epoch, rank and loader.

        Args:
            fractions: The share of each subset. They add up to 1.
            seed: Chooses the subsets.
            stratify: A column, each of whose values is split by the same fractions.
            group: A column, none of whose values is in two subsets, such as a patient's or a speaker's id. Clips of
                videos need one, or False to let the subsets share videos.

        Example:
            train, valid = ds.split([0.9, 0.1], stratify="label")
        """
        rules.check_split(self.recipe)
        selection = self.recipe.selection + (videos.for_split(self.recipe) if group is None else ())
        group = None if group is False else group
        if not (isinstance(stratify, str | None) and isinstance(group, str | None)):
            raise UsageError(
                "stratify= and group= each take one column's name. To go by several, map them to one text first; "
                "for an array, add it with fl.zip([ds, fl.from_arrays({'fold': values})])"
            )
        self._check_columns(*(name for name in (stratify, group) if name is not None))
        parts = samplers.parts_of(self.recipe, fractions, check_count("seed", seed, least=0), stratify, group)
        return [self._with(selection=selection + part) for part in parts]

    def filter(self, fn: Callable[..., Any], on: ColumnNames | None = None, *, thread_safe: bool = False) -> Dataset:
        """Keep the records for which `fn` is true. It runs once, when the length is first needed.

        Args:
            fn: The test.
            on: The columns to pass, which are then the only ones read. Without it, `fn` takes a dict.
            thread_safe: Lets several threads call `fn` at once. By default they take turns.

        Example:
            ds.filter(lambda label: label != 0, on="label")
        """
        if not callable(fn):
            raise UsageError(f"filter takes a function, not {fn!r}")
        names = None if on is None else as_names(on)
        test = Function.of(fn, len(names or [None]))
        recipe = rules.for_filter(self.recipe, is_random=test.takes_rng or test.takes_epoch)
        judged = Dataset(with_verdicts(recipe, fn, names, thread_safe)).recipe  # which checks `on`
        if isinstance(recipe.source, Stream):
            return Dataset(Recipe(FilteredStream(recipe, judged, self._pipeline.fingerprint)))
        if Trait.MIX in recipe.traits:
            return self._in_each_part("filter", lambda part: part.filter(fn, on, thread_safe=thread_safe))
        return Dataset(replace(recipe, selection=(*recipe.selection, Keep(partial(passing_indices, judged)))))

    def cache(self, *, workers: int | None = None, processes: bool = False, engine: str = "local") -> Dataset:
        """Keep every record in memory, as the maps so far leave it. A cached stream has random access.

        The maps run once, when the records are first needed. `workers`, `processes` and `engine` are as for `loader`.

        Example:
            ds.map(V.Decode()).cache().shuffle()
        """
        recipe = rules.for_cache(self.recipe)
        if Trait.MIX in recipe.traits and not isinstance(recipe.source, Stream):
            return self._in_each_part(
                "cache", partial(Dataset.cache, workers=workers, processes=processes, engine=engine)
            )
        return Dataset(
            Recipe(Cached(recipe, Workers.of(workers, processes, engine)), order=recipe.order, pad=recipe.pad)
        )

    def pack(
        self, columns: ColumnNames, length: int, split: bool = True, pad: float | Mapping[str, float] = 0
    ) -> Dataset:
        """Join sequences into rows of exactly `length`, with no token lost. The result has random access.

        Rows gain `segment_ids`, which count their documents from 1, and `position_ids`, which count from 0 within each.
        Both are 0 in padding. Other columns are dropped. After `shuffle`, each epoch packs anew.

        Args:
            columns: The sequences to pack, which are equally long in each record, such as tokens and their loss mask.
            length: The length of every row.
            split: Whether a document may run on into the next row. If not, documents are kept whole and placed by best
                fit, and one that is longer than `length` is an error.
            pad: The value after a row's last document, or a dict of them by column, in which the default is 0.

        Example:
            documents.pack("tokens", 2048).shuffle()
        """
        from feedline.formats.files.read_files import cache_of
        from feedline.storage.cache.arrays import cached_arrays

        names = as_names(columns)
        check_columns(names, self._names or names)
        if taken := {POSITIONS, SEGMENTS} & set(names):
            raise UsageError(f"pack adds a column {taken.pop()!r}, but there is one already: rename it first")
        if check_count("length", length) > MAX_PACKED_LENGTH:
            raise UsageError(f"length is over the limit of {MAX_PACKED_LENGTH:,}")
        check_columns(pad if isinstance(pad, Mapping) else (), names)
        pads = {name: pad.get(name, 0) if isinstance(pad, Mapping) else pad for name in names}
        recipe = rules.for_pack(self.recipe, names)
        repacks, order = recipe.order.reshuffles, Order()
        if repacks and not split:  # the number of rows must not change, so the shuffle moves rows and not documents
            recipe, order = replace(recipe, order=order), recipe.order
        cache = partial(cached_arrays, cache=cache_of(recipe.source))
        return Dataset(Recipe(Packed(recipe, pads, int(length), bool(split), repacks, cache), order=order))

    # Order

    def shuffle(self, buffer: int | None = None, locality: int | None = None, reshuffle: bool = True) -> Dataset:
        """A random order of all records, new in each epoch.

        Args:
            buffer: For a stream, how many records to shuffle among. Other data ignores it.
            locality: Give each rank whole files, and mix about this many at a time. That is the default for remote data
                and very large tables, and 0 turns it off.
            reshuffle: False keeps one order for all epochs.

        Example:
            ds.shuffle().shard().batch(256)
        """
        recipe = self.recipe
        if isinstance(mix := recipe.source, Mix) and rules.shuffles_parts(recipe):
            parts = [RecipeSource(_shuffled(part.recipe, locality, reshuffle)) for part in mix.every_part]
            return self._with(source=mix.with_parts(parts, mix.as_written))
        if is_default := locality is None:
            # Not where locality has no meaning, nor for a fixed order: its subsets must be the same wherever data lies.
            is_first = not (self.recipe.order.moves or self.recipe.order.batch)
            locality = self.recipe.source.default_locality if is_first and reshuffle else None
            sortedness.check_mixes_classes(recipe.source, locality)
        elif not check_count("locality", locality, least=0):
            locality = None
        number = sum(isinstance(move, Shuffle) for move in self.recipe.selection + self.recipe.order.moves)
        shuffle = Shuffle(_optional("buffer", buffer), _optional("locality", locality), bool(reshuffle), number)
        shuffle = replace(shuffle, has_default_locality=is_default and locality is not None)
        rules.check_shuffle(self.recipe, shuffle)
        return self._with(order=self.recipe.order.then(shuffle))

    def sample(self, weights: str | Sequence[float] | Any, size: int | None = None) -> Dataset:
        """Independent draws in proportion to a weight for each record, new in each epoch. It needs no `shuffle`.

        Args:
            weights: A number of 0 or more for each record, or the name of a column of them.
            size: The draws in an epoch, over all ranks. By default, as many as there are records.

        Example:
            ds.sample("weight").shard().batch(256)
        """
        if is_column := isinstance(weights, str):
            self._check_columns(str(weights))
        recipe = rules.for_sampler(self.recipe, "sample", is_by_index=not is_column)
        return Dataset(replace(recipe, order=Order((samplers.by_weight(recipe, weights, _optional("size", size)),))))

    def balance(self, column: str, power: float = 1.0, size: int | None = None) -> Dataset:
        """A random order in which a column's values come equally often. It needs no `shuffle`.

        Within a value no record comes again until all have come, and the next epoch goes on where this one stopped.

        Args:
            column: Such as the labels.
            power: 1 gives each value the same share, 0 the share that it has in the data, and 0.5 goes by square roots.
            size: The draws in an epoch, over all ranks. By default, as many as there are records.

        Example:
            ds.balance("label").shard().batch(256)
        """
        self._check_columns(column)
        recipe = rules.for_sampler(self.recipe, "balance", is_by_index=False)
        balance = samplers.balanced(recipe, column, power, _optional("size", size))
        return Dataset(replace(recipe, order=Order((balance,))))

    def repeat(self, n: int | None = None, each: bool = False) -> Dataset:
        """Several passes over the records in each epoch. Each is shuffled and augmented anew.

        Args:
            n: The number of passes. By default they never end.
            each: Give each record `n` times in a row instead, augmented anew each time. After `batch`, each batch.

        Example:
            ds.shuffle().repeat().batch(256)
            ds.shuffle().repeat(3, each=True).shard().batch(256)
        """
        rules.check_finite(self.recipe, "repeat")
        times = _optional("n", n)
        if each:
            rules.check_repeat_each(self.recipe, times)
        return self._with(order=self.recipe.order.then(RepeatEach(times) if each and times else Repeat(times)))

    def shard(
        self, rank: int | None = None, world: int | None = None, mode: str = "global", size: int | None = None
    ) -> Dataset:
        """This rank's share of each epoch.

        Args:
            rank: From 0. By default, it and `world` come from the process group or the launcher.
            world: The number of ranks that share the data.
            mode: "global" shares out each epoch's order. "stick" keeps each rank to one range of the records, and
                "rotate" moves it to the next range in each epoch.
            size: Makes each rank's epoch this many samples long.

        Example:
            ds.shuffle().shard().batch(256)
        """
        check_choice("mode", mode, SHARD_MODES)
        if rank is not None or world is not None:
            rank = check_count("rank", rank, least=0)
            world = check_count("world", world)
            if rank >= world:
                raise UsageError(f"rank must be below world, but they are {rank} and {world}")
        shard = Shard(rank, world, mode, _optional("size", size))
        rules.check_shard(self.recipe, shard)
        return self._with(order=replace(self.recipe.order, shard=shard))

    def batch(
        self,
        size: int,
        last: str = "partial",
        fill: str | Mapping[str, Any] = "wrap",
        pad: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Group the samples into batches. All ranks take the same number of steps.

        Args:
            size: The rows in a batch.
            last: "partial" lets the last batch be short, "drop" leaves it out, and "fill" fills it up and adds the
                column `valid`, which is false for filler.
            fill: The filler: "wrap", "last", or a sample as the source gives them.
            pad: A value or a `Padding` for each column to make dense, which adds `<name>_length`. Other columns of
                varying length become `Ragged`.

        Example:
            ds.batch(64, last="drop", pad={"tokens": 0})
        """
        if isinstance(fill, Mapping):
            fill = dict(fill)
        else:
            check_choice("fill", fill, FILLS)
        if fill != "wrap" and last != "fill":
            raise UsageError('fill= has no effect without last="fill": add that')
        batched = self._batched(Batch(check_count("size", size), last, fill), pad)
        if isinstance(fill, dict):
            check_columns(fill, self.recipe.source.names or fill)
        return batched

    def batch_by_length(
        self,
        column: str,
        *,
        max_tokens: float | None = None,
        size: int | None = None,
        boundaries: Sequence[float] | None = None,
        lengths: str | None = None,
        pad: Mapping[str, Any] | None = None,
        last: str = "partial",
    ) -> Dataset:
        """Batches of records with similar lengths, planned for all ranks together.

        Args:
            column: The sequences whose lengths count.
            max_tokens: The most that a batch may hold once it is padded.
            size: The most rows that a batch may have.
            boundaries: Lengths at which buckets start. A batch keeps within one. Without, records are sorted by length.
            lengths: A column of numbers to go by, such as "duration", so that `column` is not read to plan the batches
                and may have random maps. `max_tokens` and `boundaries` are then in its units, and may be floats.
            pad: As for `batch`.
            last: As for `batch`.

        Example:
            ds.shuffle().batch_by_length("tokens", max_tokens=8192, pad={"tokens": 0})
        """
        if max_tokens is None and size is None:
            raise UsageError("batch_by_length needs max_tokens=, size= or both")
        is_real = lengths is not None
        edges = tuple(
            sorted({_amount("boundary", edge, is_real) for edge in (() if boundaries is None else boundaries)})
        )
        budget = None if max_tokens is None else _amount("max_tokens", max_tokens, is_real)
        self._check_columns(column, *(() if lengths is None else [lengths]))
        rules.check_planned(self.recipe, "batch_by_length")
        padding = as_padding(pad.get(column, 0) if isinstance(pad, Mapping) else 0)
        size = _optional("size", size)
        rule = BatchByLength(column, budget, size, edges or None, last, lengths, padding.multiple, padding.length)
        return self._batched(rule, pad)

    def batch_by(
        self,
        column: str,
        size: int,
        per_group: int | None = None,
        *,
        last: str | None = None,
        pad: Mapping[str, Any] | None = None,
        dense: ColumnNames | None = None,
    ) -> Dataset:
        """Batches that each hold one value of a column, or a few records of each of several values.

        Args:
            column: Such as an aspect-ratio bucket, or an identity.
            size: The rows in a batch.
            per_group: Make each batch of `size / per_group` values with this many records each, as metric learning
                needs. These batches are all full, and are drawn anew in each epoch.
            last: As for `batch`, for the last batch of each value. The default is "partial".
            pad: As for `batch`.
            dense: The columns whose shape the value decides, which become arrays and not `Ragged`. By default, those
                that have one shape in a few records of each value.

        Example:
            ds.shuffle().shard().batch_by("bucket", 32)
            ds.shard().batch_by("person", 64, per_group=4)
        """
        self._check_columns(column)
        rules.check_planned(self.recipe, "batch_by")
        size, per_group = check_count("size", size), _optional("per_group", per_group)
        if per_group and size % per_group:
            raise UsageError(f"size must be a multiple of per_group, but they are {size} and {per_group}")
        if per_group and (last not in (None, "drop") or dense is not None):
            raise UsageError("with per_group, every batch is full and holds several values: leave out last= and dense=")
        names = None if dense is None else as_names(dense) if dense else ()
        values = ColumnValues(self.recipe, column, "batch_by", takes_lists=True)
        last = "drop" if per_group else last or "partial"
        return self._batched(BatchByValue(column, size, per_group, last, values, names), pad)

    def unbatch(self) -> Dataset:
        """Rows again, as many as the maps of batches returned: more than went in, fewer, or none.

        A map may return lists, arrays or `Ragged`s, with as many rows in each column. Padding is cut off again.
        The result is a stream: `fl.convert` or `cache` it for a length and random access.

        Example:
            fl.open("corpus.jsonl").batch(1000).map(lambda batch: tokenizer(batch["text"])).unbatch()
        """
        return Dataset(Recipe(Unbatched(self.recipe)))

    def loader(
        self,
        workers: int | None = None,
        seed: int | None = None,
        output: str = "numpy",
        device: Any = None,
        processes: bool = False,
        on_error: str = "raise",
        max_errors: int = 100,
        *,
        engine: str = "local",
        dtype: Any = None,
        channels_last: bool = False,
        decode_on: str = "host",
    ) -> Loader:
        """Make a `Loader`, each iteration of which is one epoch. Its batches never depend on `workers`.

        Args:
            workers: How many threads or processes. By default, this rank's share of the CPUs. 0 runs on your thread.
            seed: Decides every order and random value. Without, each loader has an order of its own, which is the same
                on every rank and in every run.
            output: "numpy", "torch" or "jax".
            device: Where to put the batches, which are copied there ahead of the step.
            processes: Run Python functions in worker processes, outside the GIL.
            on_error: "replace" puts another record in a bad one's place, with the column `valid` false.
            max_errors: How many records may be replaced in an epoch.
            engine: "ray" reads and maps on a Ray cluster.
            dtype: A float type for the column "image", or a dict of them by column.
            channels_last: Give tensors with four axes torch's memory format of that name.
            decode_on: "device" decodes, crops, resizes and scales JPEGs on the GPU. It needs the `cuda` extra.

        Example:
            for batch in ds.shuffle().shard().batch(256).loader(seed=0, output="torch", device="cuda"):
                train_step(batch)
        """
        by_keyword = (engine, dtype, channels_last, decode_on)
        return Loader(self.recipe, workers, seed, output, device, processes, on_error, max_errors, *by_keyword)

    @lazy
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.recipe)

    @lazy
    def _loader(self) -> Loader:
        return Loader(self.recipe, site=self._site)

    @lazy
    def _indexed(self) -> RecipeSource:
        rules.check_indexing(self.recipe)
        return RecipeSource(self.recipe)

    def _with(self, **changes: Any) -> Dataset:
        return Dataset(replace(self.recipe, **changes))

    def _check_columns(self, *names: str) -> None:
        for name in names:
            check_columns(as_names([name]), self._names or names)

    def _then(self, *stages: Stage) -> Dataset:
        if self.recipe.order.batch is None:
            return self._with(stages=self.recipe.stages + stages)
        return self._with(batch_stages=self.recipe.batch_stages + stages)

    def _in_each_part(self, method: str, change: Callable[[Dataset], Dataset]) -> Dataset:
        """A mix holds other records at each position in each epoch, so what runs only once must run on its parts."""
        recipe, source = self.recipe, self.recipe.source
        if not isinstance(source, OnePartPerRow) or recipe.selection or WithIndex in map(type, recipe.stages):
            raise UsageError(f"a mix holds other records in each epoch: {method} each dataset before you mix them")
        mapped = [replace(part.recipe, stages=part.recipe.stages + recipe.stages) for part in source.every_part]
        parts = [RecipeSource(change(Dataset(part)).recipe) for part in mapped]
        return self._with(source=source.with_parts(parts), stages=())

    def _slice(self, method: str, start: int, stop: int | None) -> Dataset:
        recipe = rules.for_slice(self.recipe, method)
        if recipe.order.is_plain:
            return Dataset(replace(recipe, selection=(*recipe.selection, Slice(start, stop))))
        return Dataset(replace(recipe, order=recipe.order.then(Slice(start, stop))))

    def _batched(self, batch: Batch | PlannedBatch, pad: Mapping[str, Any] | None) -> Dataset:
        check_choice("last", batch.last, LAST_POLICIES)
        rules.check_unbatched(self.recipe, "batch")
        if not isinstance(pad, Mapping | None):
            raise UsageError(f'pad takes a value for each column, such as {{"tokens": 0}}, not {pad!r}')
        return self._with(order=replace(self.recipe.order, batch=batch), pad=dict(pad or {}))


def as_names(columns: ColumnNames) -> Names:
    names = (columns,) if isinstance(columns, str) else columns
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) and name for name in names)):
        raise UsageError(f"expected a column's name or a list of names, not {columns!r}")
    if len(set(names)) < len(names):
        raise UsageError(f"a column is named twice in {columns!r}")
    return tuple(names)


def _shuffled(part: Recipe, locality: int | None, reshuffle: bool) -> Recipe:
    """A part of a mix, shuffled unless it is already."""
    if part.order.reshuffles or isinstance(part.source, Stream):
        return part
    return Dataset(part).shuffle(None, None if part.order.moves else locality, reshuffle).recipe


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)


def _amount(name: str, value: float, may_be_float: bool) -> float:
    if may_be_float and isinstance(value, float | np.floating) and 0 < value < math.inf:
        return float(value)
    return check_count(name, value)


def _cast_target(target: Any) -> str | Field:
    if isinstance(target, Field):
        return target
    if target is None or not Field(target).is_numeric or not is_number(np.dtype(target)):
        raise UsageError(f"cast takes a numeric NumPy type or a Field, not {target!r}")
    return Field(target).dtype
