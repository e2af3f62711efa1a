"""What is known of a Parquet or Arrow file without decoding its data, and how that is kept as an index."""

import json
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.core.errors import DataError
from feedline.core.from_arrow import FieldPath
from feedline.core.ragged import Array
from feedline.storage.cache.indexes import Index

ARROW_ERRORS = (pa.ArrowException, OSError, ValueError)


class Nulls(IntEnum):
    """What a footer says about a column's nulls. The greatest of several stands for all of them."""

    NONE = 0
    UNKNOWN = 1
    SOME = 2


_NULLS = tuple(Nulls)


class ColumnFacts(NamedTuple):
    nulls: Nulls
    #: About how many bytes it takes once decoded.
    size: int


class TableFormat(ABC):
    """How one format's files are read. A "row group" is Parquet's, or a record batch in an Arrow file."""

    name: str

    @abstractmethod
    def read_footer(self, path: Path) -> Index:
        """Made by `footer_index`."""

    @abstractmethod
    def decode(self, path: Path, footer: Index, group: int, columns: Sequence[FieldPath], mapped: Any = None) -> Any:
        """A row group as a Table or RecordBatch that has at least those of `columns` that the file has.

        `mapped` is the file as an Arrow buffer, if it can be read in place. Offsets in the result are not yet checked.
        """


def footer_index(
    schema: Any,
    rows: Sequence[int],
    sizes: Sequence[int],
    columns: Mapping[FieldPath, ColumnFacts],
    is_mappable: bool = False,
    **arrays: Array,
) -> Index:
    """`rows` and `sizes` are of each row group. `columns` has the fields of structs, and not the structs themselves.

    A file `is_mappable` if its arrays can be used where they lie, with nothing to decode.
    """
    if any(not 0 <= number < 1 << 48 for number in (*rows, *sizes)):
        raise ValueError("a row group has an impossible size")
    # Without its metadata, the schema is the same in most files of a dataset, and is parsed once for all of them.
    arrays["schema"] = np.frombuffer(schema.remove_metadata().serialize(), np.uint8)
    arrays |= {"rows": np.array(rows, np.int64), "sizes": np.array(sizes, np.int64)}
    if counter := _range_index(schema, sum(rows)):
        columns = {**columns, (counter[0],): ColumnFacts(Nulls.NONE, 0)}
    arrays["columns"] = np.array([(nulls, min(max(size, 0), 1 << 60)) for nulls, size in columns.values()], np.int64)
    listed = json.dumps(list(columns))
    facts = {"columns": listed, "classes": _class_names(schema), "is_mappable": is_mappable, "range_index": counter}
    return Index(arrays, facts)


def nulls_in(footer: Index, column: FieldPath) -> Nulls:
    """For a column that is not a struct. One that the file lacks is all nulls."""
    number = _numbers(footer.facts["columns"]).get(column)
    return Nulls.SOME if number is None else _NULLS[footer.arrays["columns"].item(number, 0)]


def size_in(footer: Index, names: Container[str]) -> int:
    """About how many bytes these columns take once decoded."""
    numbers = [number for column, number in _numbers(footer.facts["columns"]).items() if column[0] in names]
    return int(footer.arrays["columns"][numbers, 1].sum()) if numbers else 0


@lru_cache
def _numbers(listed: str) -> dict[FieldPath, int]:
    """Most files of a dataset list the same columns, so the list is parsed once."""
    return {tuple(column): number for number, column in enumerate(json.loads(listed))}


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ARROW_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # the system's, and not Arrow's
            raise DataError(f"{path} cannot be read: {error.strerror}") from None
        raise DataError(f"{path}: the file is damaged or truncated: {error}") from None


def _range_index(schema: Any, rows: int) -> tuple[str, int, int] | None:
    """The name, start and step of a named pandas index of evenly spaced integers, which pandas stores as only those."""
    try:
        (index,) = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        # A table keeps its metadata when it is sliced or filtered, and pandas then ignores the index too.
        is_whole = len(values) == rows and max(abs(values.start), abs(values.stop), abs(values.step)) < 1 << 62
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError):
        return None
    return (
        (name, values.start, values.step) if is_whole and isinstance(name, str) and name not in schema.names else None
    )


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each column that Hugging Face has marked as a ClassLabel."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            name: list(map(str, feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return {}
