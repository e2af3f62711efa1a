"""The stages that `map` adds: ops on whole columns, and Python functions of samples or batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from feedline.core import user_lock
from feedline.core.arrays import as_columns, table_library
from feedline.core.columns import Columns, Names, copied, from_samples, to_samples
from feedline.core.errors import UsageError, check_columns, quoted
from feedline.core.functions import Function, TransformWatch, is_transform_class
from feedline.core.image_layout import LayoutLink
from feedline.core.op import Op, flattened
from feedline.core.ragged import Array, Ragged
from feedline.core.random import derive
from feedline.core.traits import Trait, of_python
from feedline.plan.chunk import Chunk
from feedline.plan.stages.columns import Stage, with_added
from feedline.plan.stages.ops import OpStage
from feedline.plan.stages.reused_buffers import BufferWatch
from feedline.plan.stages.token_rows import check_not_repeated, guarded, has_token_rows, unguarded


def map_stages(
    steps: Sequence[Any],
    on: Names | None,
    into: Names | None,
    place: int,
    batched: bool,
    roles: Names | None = None,
    metadata: Mapping[str, Any] | None = None,
    thread_safe: bool = False,
) -> list[Stage]:
    """The stages for one call of `map`. `place` is the number of ops and functions before it."""
    stages: list[Stage] = []
    steps = flattened(steps)
    if on is None and (op := next((step for step in steps if isinstance(step, Op)), None)):
        on = (op.default_column,)
    if on is None and into is not None:
        raise UsageError("map(into=...) needs on=, the columns to pass to the function")
    if on is not None and into is not None and len(on) == 1 < len(into) and steps and isinstance(steps[0], Op):
        # Several views of one column, each with draws of its own. One that replaces it must come last.
        for number, view in sorted(enumerate(into), key=lambda pair: (pair[1],) == on):
            stages += map_stages(steps, on, (view,), place + number * len(steps), batched, thread_safe=thread_safe)
        return stages
    if on and into and len(on) == len(into) and (op := next((step for step in steps if isinstance(step, Op)), None)):
        # The new names would no longer say which column is a mask, unless a function has just given them.
        keeps_roles = op is steps[0] or op.roles_of(into, None) is None
        roles = roles or (op.roles_of(on, None) if keeps_roles and len(steps) > 1 else None)
    originals: Names = ()
    for is_op, group in groupby(steps, lambda step: isinstance(step, Op)):
        for part in ([op] for op in group) if is_op else [list(group)]:
            if is_op:
                assert on is not None
                stage = _op_stage(part[0], place, on, into, batched, roles, metadata or {})
                stages.append(replace(stage, originals=originals) if stage.roles else stage)
            else:
                counts = [len(on) if on else 1] + [1] * (len(part) - 1)
                functions = tuple(map(_function, part, counts))
                stages.append(FunctionStage(functions, place, on, into, batched, thread_safe))
            if is_op and on and into and not set(on) & set(into):
                originals = on
            on, into, place = into or on, None, place + len(part)
    return stages


def _op_stage(
    op: Op, place: int, on: Names, into: Names | None, batched: bool, roles: Names | None, metadata: Mapping[str, Any]
) -> OpStage:
    if op.needs_batches and not batched:
        raise UsageError(f"{op.name} mixes the samples of a batch: put it after batch")
    if len(on) == 1 and op.other_default_columns:
        on, roles = (*on, *op.other_default_columns), None
    return OpStage(op, (place,), on, into or on, op.is_random, op.roles_of(on, roles), metadata)


def _function(call: Any, arguments: int) -> Function:
    is_class = isinstance(call, type) and (issubclass(call, Op) or is_transform_class(call))
    if is_class or not callable(call):
        raise UsageError(f"map takes functions and ops such as Decode(), not {call!r}")
    return Function.of(call, arguments)


@dataclass(frozen=True)
class FunctionStage(Stage):
    """Functions applied in turn, to each sample or to a whole batch. Without `on`, each takes and returns a dict."""

    functions: tuple[Function, ...]
    place: int
    on: Names | None
    into: Names | None
    batched: bool
    thread_safe: bool = False
    #: The columns that are read after it, where that is known.
    needed: frozenset[str] | None = None
    #: For each column that it may change, once it is in a plan.
    links: Mapping[str, LayoutLink] = field(default_factory=dict, compare=False, repr=False)
    _watch: TransformWatch = field(default_factory=TransformWatch, init=False, repr=False, compare=False)
    _buffers: BufferWatch = field(default_factory=BufferWatch, init=False, repr=False, compare=False)
    runs_python = True

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return any(function.takes_rng or function.takes_epoch for function in self.functions)

    @property
    def traits(self) -> Trait:
        takes_epoch = any(function.takes_epoch for function in self.functions)
        return super().traits | of_python(self.thread_safe) | (Trait.TAKES_EPOCH if takes_epoch else Trait.NONE)

    @property
    def name(self) -> str:
        return f"map({', '.join(function.name for function in self.functions)})"

    @property
    def places(self) -> int:
        return len(self.functions)

    @property
    def outputs(self) -> Names:
        return self.into or self.on or ()

    def names_after(self, names: Names) -> Names | None:
        check_columns(self.on or (), names)
        return None if self.on is None else with_added(names, self.outputs)

    def pruned(self, needed: set[str]) -> tuple[Stage | None, set[str] | None]:
        if self.on is None:
            return self, None
        if not needed & set(self.outputs):
            return None, needed
        return replace(self, needed=frozenset(needed)), needed - set(self.outputs) | set(self.on)

    def touches(self, column: str) -> bool:
        return self.on is None or column in self.on or column in self.outputs

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        # A function may change what it is given, and the inputs that it does not replace must stay as they are.
        kept = {name: columns[name] for name in self.on or () if self._outlasts(name)}
        given = columns | {name: copied(column) for name, column in kept.items()}
        with nullcontext() if self._watch.has_passed else self._watch.watching():
            result = self._run_guarded(given, chunk) | kept
        for name, link in self.links.items():
            link.follow(_rows_of(given.get(self.source_of(name))), _rows_of(result.get(name)))
        return result

    def _outlasts(self, column: str) -> bool:
        return column not in self.outputs and (self.needed is None or column in self.needed)

    def source_of(self, output: str) -> str:
        """The column that `output` is taken to be made from."""
        return output if self.on is None or output in self.on else self.on[0]

    def _run_guarded(self, columns: Columns, chunk: Chunk) -> Columns:
        tokens = {name: guarded(columns[name]) for name in self.on or columns if has_token_rows(columns[name])}
        results = (self._run_on_batch if self.batched else self._run_on_samples)(columns | tokens, chunk)
        if tokens:
            # `unbatch` tells by identity which columns a function has handed on.
            given = {id(view): columns[name] for name, view in tokens.items()}
            results = {
                name: given[id(rows)] if id(rows) in given else unguarded(rows) for name, rows in results.items()
            }
        results = results if self.on is None else columns | results
        if not self.batched:
            return results
        check_not_repeated(columns, results)
        return {name: value.checked() if isinstance(value, Ragged) else value for name, value in results.items()}

    def _run_on_samples(self, columns: Columns, chunk: Chunk) -> Columns:
        inputs: list[Any] = [to_samples(columns)] if self.on is None else [columns[name] for name in self.on]
        call = self.functions[0].call
        if self.is_random or len(self.functions) > 1:
            keys = chunk.keys(range(self.place, self.place + len(self.functions)), len(inputs[0])).T
            call, inputs = self._call, [zip(*inputs, strict=True), keys, [chunk.picks.draw.loader_epoch] * len(keys)]
        results = user_lock.call_each(self._buffers.around(call), *inputs, thread_safe=self.thread_safe)
        if self.on is None:
            return from_samples([result if type(result) is dict else self._as_dict(result) for result in results])
        if len(self.outputs) == 1 and not any(issubclass(kind, tuple) for kind in set(map(type, results))):
            return {self.outputs[0]: results}
        outputs = map(list, zip(*map(self._as_tuple, results), strict=True))
        return dict(zip(self.outputs, outputs, strict=True))

    def _run_on_batch(self, columns: Columns, chunk: Chunk) -> Columns:
        keys = derive(chunk.batch_key(), self.place + np.arange(len(self.functions))) if self.is_random else None
        arguments = (dict(columns),) if self.on is None else tuple(columns[name] for name in self.on)
        with nullcontext() if self.thread_safe else user_lock.held():
            returned = self._buffers.around(self._call)(arguments, keys, chunk.picks.draw.loader_epoch)
        if self.on is not None:
            return dict(zip(self.outputs, self._as_tuple(returned), strict=True))
        if table_library(returned):
            return {name: column[:] for name, column in as_columns(returned).items()}
        return self._as_dict(returned)

    def _call(self, arguments: tuple[Any, ...], keys: Array | None, epoch: int) -> Any:
        for number, function in enumerate(self.functions):
            extras: dict[str, Any] = {"epoch": epoch} if function.takes_epoch else {}
            if function.takes_rng and keys is not None:
                extras["rng"] = np.random.default_rng(int(keys[number]))
            result = function.call(*arguments, **extras)
            arguments = result if isinstance(result, tuple) else (result,)
        return result

    def _as_dict(self, result: Any) -> dict[str, Any]:
        if not isinstance(result, Mapping):
            raise UsageError(
                f"{self.name} returned {type(result).__name__}: without on=, a function must return a dict"
            )
        return dict(result)

    def _as_tuple(self, result: Any) -> tuple[Any, ...]:
        is_one_value = not isinstance(result, tuple | list) or (
            len(self.outputs) == 1 and (self.into is not None or isinstance(result, list))
        )
        values = (result,) if is_one_value else tuple(result)
        if len(values) != len(self.outputs):
            raise UsageError(
                f"{self.name} returned {len(values)} value(s) for the column(s) {quoted(self.outputs)}: "
                "name one column for each value with into="
            )
        return values


def _rows_of(column: Any) -> Any:
    """A function of batches may return anything at all."""
    return column if isinstance(column, list | Ragged) or getattr(column, "ndim", 0) > 0 else ()
