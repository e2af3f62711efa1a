"""The stages that rearrange columns. Each says what it needs, so that nothing else is read or computed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from feedline.core.columns import Columns, Names
from feedline.core.errors import UsageError, check_columns
from feedline.core.schema import TEXT, Field, Schema
from feedline.core.traits import Trait
from feedline.plan.chunk import Chunk
from feedline.plan.stages.cast import cast

T = TypeVar("T")


def with_added(names: Names, outputs: Names) -> Names:
    return (*names, *(name for name in outputs if name not in names))


class Stage(ABC):
    """One transformation of a chunk's columns."""

    is_random = False
    runs_python = False
    #: Whether it needs the chunk's `paths`.
    needs_paths = False

    @property
    def traits(self) -> Trait:
        return Trait.RANDOM if self.is_random else Trait.NONE

    @property
    def places(self) -> int:
        """How many ops and functions it holds. Each one's position in the pipeline is part of its random keys."""
        return 0

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def names_after(self, names: Names) -> Names | None:
        """The columns that come out, if that is known. Raises if the stage does not fit those that go in."""

    @abstractmethod
    def pruned(self, needed: set[str]) -> tuple[Stage | None, set[str] | None]:
        """This stage cut down to the `needed` columns, or None if none needs it; and the columns that it then needs."""

    @abstractmethod
    def run(self, columns: Columns, chunk: Chunk) -> Columns: ...

    def touches(self, column: str) -> bool:
        """Whether the stage reads, changes or drops `column`."""
        return True

    def carried(self, facts: Mapping[str, T]) -> dict[str, T]:
        """Of some facts by column, those about the columns that it leaves as they are, under their names after it."""
        return {name: fact for name, fact in facts.items() if not self.touches(name)}

    def known_after(self, known: Schema) -> Schema:
        """The fields that are certain without running the stage."""
        return self.carried(known)

    def fused(self, following: Stage) -> Stage | None:
        """One stage that does the work of this one and then `following`, if there is one."""
        return None


@dataclass(frozen=True)
class Select(Stage):
    columns: Names

    def names_after(self, names: Names) -> Names:
        check_columns(self.columns, names)
        return self.columns

    def pruned(self, needed: set[str]) -> tuple[Stage, set[str]]:
        kept = tuple(name for name in self.columns if name in needed) or self.columns[:1]
        return Select(kept), set(kept)

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        return {name: columns[name] for name in self.columns}

    def touches(self, column: str) -> bool:
        return column not in self.columns


@dataclass(frozen=True)
class Rename(Stage):
    new_names: Mapping[str, str]

    def names_after(self, names: Names) -> Names:
        check_columns(self.new_names, names)
        renamed = tuple(self.new_names.get(name, name) for name in names)
        if clash := next((name for name, count in Counter(renamed).items() if count > 1), None):
            raise UsageError(f"renaming would give two columns the name {clash!r}: select one of them first")
        return renamed

    def pruned(self, needed: set[str]) -> tuple[Stage, set[str]]:
        kept = {old: new for old, new in self.new_names.items() if new in needed}
        return Rename(kept), needed - set(kept.values()) | set(kept)

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        return self.carried(columns)

    def carried(self, facts: Mapping[str, T]) -> dict[str, T]:
        # The column that had a new name before is gone, or `names_after` would have refused the clash.
        gone = set(self.new_names.values()).difference(self.new_names)
        return {self.new_names.get(name, name): fact for name, fact in facts.items() if name not in gone}

    def inverse(self) -> Rename:
        return Rename({new: old for old, new in self.new_names.items()})

    def touches(self, column: str) -> bool:
        return column in self.new_names or column in self.new_names.values()


@dataclass(frozen=True)
class Cast(Stage):
    """Each target is a type's name, or a Field, which declares the shape too."""

    targets: Mapping[str, str | Field]

    def names_after(self, names: Names) -> Names:
        check_columns(self.targets, names)
        return names

    def pruned(self, needed: set[str]) -> tuple[Stage, set[str]]:
        return Cast({name: target for name, target in self.targets.items() if name in needed}), needed

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        return columns | {name: cast(name, columns[name], target) for name, target in self.targets.items()}

    def known_after(self, known: Schema) -> Schema:
        after = dict(known)
        for name, target in self.targets.items():
            if isinstance(target, Field):
                after[name] = target
            elif name in known:
                after[name] = replace(known[name], dtype=target, arrow_type=None)
        return after

    def touches(self, column: str) -> bool:
        return column in self.targets


@dataclass(frozen=True)
class WithIndex(Stage):
    column: str
    subsets_before: int

    def names_after(self, names: Names) -> Names:
        if self.column in names:
            raise UsageError(f"there is already a column {self.column!r}: give with_index another name")
        return (*names, self.column)

    def pruned(self, needed: set[str]) -> tuple[Stage | None, set[str]]:
        return self if self.column in needed else None, needed - {self.column}

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        return columns | {self.column: chunk.numbering[self.subsets_before].copy()}

    def known_after(self, known: Schema) -> Schema:
        return known | {self.column: Field("int64")}

    def touches(self, column: str) -> bool:
        return column == self.column


@dataclass(frozen=True)
class WithPath(Stage):
    column: str
    #: Whether it may take the place of a column of that name.
    replaces: bool
    needs_paths = True

    def names_after(self, names: Names) -> Names:
        if self.column in names and not self.replaces:
            raise UsageError(f"there is already a column {self.column!r}: give with_path another name")
        return with_added(names, (self.column,))

    def pruned(self, needed: set[str]) -> tuple[Stage | None, set[str]]:
        return self if self.column in needed else None, needed - {self.column}

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        return columns | {self.column: list(chunk.paths)}

    def known_after(self, known: Schema) -> Schema:
        return known | {self.column: TEXT}

    def touches(self, column: str) -> bool:
        return column == self.column
