"""The stages that apply ops: to each of some columns alone, or to columns that have roles and move together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.core.columns import Columns, Names, copied
from feedline.core.errors import UsageError, check_columns, quoted
from feedline.core.image_layout import LayoutLink
from feedline.core.op import Op, Setting
from feedline.core.traits import Trait, of_python
from feedline.plan.chunk import Chunk
from feedline.plan.recipe import length_column
from feedline.plan.stages.columns import Stage, with_added


@dataclass(frozen=True)
class OpStage(Stage):
    op: Op
    op_places: tuple[int, ...]
    on: Names
    into: Names
    is_random: bool = False
    #: One for each of `on`, if they move together.
    roles: Names | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: If an earlier op of the same `map` made `on` with `into`, the columns that it made them from.
    originals: Names = ()
    #: The columns that are read after it, where that is known.
    needed: frozenset[str] | None = None
    #: For each of `into`, once it is in a plan.
    links: Mapping[str, LayoutLink] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.on) != len(self.into):
            raise UsageError(f"{self.op.name} makes a column from each: give into= {len(self.on)} names")

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def runs_python(self) -> bool:  # type: ignore[override]
        return self.op.runs_python

    @property
    def traits(self) -> Trait:
        return super().traits | (of_python(thread_safe=False) if self.runs_python else Trait.NONE)

    @property
    def places(self) -> int:
        return len(self.op_places)

    @property
    def followers(self) -> Names:
        """The columns that the op updates without being named, such as the labels of boxes that it drops."""
        return tuple(name for name in self.op.following_columns if name not in self.on) if self.roles else ()

    @property
    def _is_in_place(self) -> bool:
        return self.into == self.on and not self.originals

    def names_after(self, names: Names) -> Names:
        check_columns(self.on, names)
        given = self.on + self.originals if self.roles else ()
        left_out = [name for name in self.op.tied_columns if name in names and name not in given]
        if not self._is_in_place:
            left_out += [name for name in self.followers if name in names]
        if left_out:
            together = f"give map on={[*dict.fromkeys([*self.on, *left_out])]!r}, or "
            raise UsageError(
                f"{self.op.name} moves pixels, so {quoted(left_out)} would no longer match the image: "
                f"{'' if self.op.needs_batches else together}select the other columns first"
            )
        if self.roles and self.op.tied_columns and (padded := [n for n in self.on if length_column(n) in names]):
            raise UsageError(f"{self.op.name} would take the padding in {quoted(padded)} for data: map before batch")
        return with_added(names, self.into)

    def pruned(self, needed: set[str]) -> tuple[Stage | None, set[str]]:
        if not needed & {*self.into, *self.followers}:
            return None, needed
        return replace(self, needed=frozenset(needed)), needed - set(self.into) | set(self.on)

    def touches(self, column: str) -> bool:
        return column in self.on or column in self.into or column in self.followers

    def fused(self, following: Stage) -> Stage | None:
        if not (isinstance(following, OpStage) and following.on == following.into):
            return None
        if (following.on, following.roles) == (self.into, self.roles) or following._is_part_of(self):
            wider = self
        elif self._is_part_of(following):
            wider = following
        else:
            return None
        needed = None
        if self.needed is not None and following.needed is not None:
            if set(following.op.doubtful_columns) & (following.needed - self.needed):
                return None  # it is made between the two, so the check must come after that
            needed = following.needed | self.needed if self.op.tied_columns else following.needed
        op = self.op.fuse(following.op)
        is_random = self.is_random or following.is_random
        places = self.op_places + following.op_places
        return None if op is None else replace(wider, op=op, op_places=places, is_random=is_random, needed=needed)

    def _is_part_of(self, other: OpStage) -> bool:
        """Whether it changes only the main column of `other`, and would leave the rest alone if it were given them."""
        if self.roles or self.op.tied_columns or not other.roles or self.op.default_column not in other.roles:
            return False
        return self.on == self.into == (other.into[other.roles.index(self.op.default_column)],)

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        rows = len(columns[self.on[0]])
        keys = list(chunk.keys(self.op_places, rows))
        kept = (name for name in columns if self.needed is None or name in self.needed)
        still_right = [*self.originals, *(length_column(name) for name in self.on if name not in self.into)]
        beside = {name: columns[name] for name in kept if name not in self.on and name not in still_right}
        self.op.check_inputs({name: columns[name] for name in self.on}, self.roles, beside)
        if self.roles is None:
            made: Columns = {}
            op = self.op.for_columns({name: columns[name] for name in self.on}, keys) if len(self.on) > 1 else self.op
            for source, output in zip(self.on, self.into, strict=True):
                column = self.op.as_input(source, columns[source])
                with self.links.get(output) or LayoutLink():
                    made[output] = op.apply(column, keys, chunk.allocator((self.op_places, output), rows))
            return columns | made
        followers = {name: name for name in self.followers if name in columns and name not in self.roles}
        sources, outputs = (dict(zip(self.roles, names, strict=True)) | followers for names in (self.on, self.into))
        other = {name: column for name, column in columns.items() if name not in sources.values()}
        with self.links.get(outputs.get("image", "")) or LayoutLink():
            results = self.op.apply_together(
                {role: columns[name] for role, name in sources.items()},
                keys,
                chunk.allocator(self.op_places, rows),
                Setting(self.metadata, other if self._is_in_place else {}),
            )
        for role, name in outputs.items():
            if name != sources[role] and results[role] is columns[sources[role]]:
                results[role] = copied(results[role])  # or a function that changes one would change both
        return columns | {name: results[role] for role, name in outputs.items()}
