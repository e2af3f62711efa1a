"""Decides whether a shard from an interrupted conversion can be kept, without writing it again.

Files change, and Python code may read anything. So the shard's rows are read and fingerprinted again, just after the
last stage that holds the user's code. The stages after that are Feedline's own, and are compared by their arguments.
"""

import io
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np

import feedline
from feedline.conversion.packing import CHECKSUMS, Conform
from feedline.core.columns import Blobs, Column
from feedline.core.own_code import OwnCodePickler
from feedline.core.ragged import Array, Ragged
from feedline.core.random import derive, digest, key_of
from feedline.core.schema import BYTES
from feedline.plan.chunk import Chunk
from feedline.plan.stages.columns import Stage
from feedline.plan.stages.ops import OpStage
from feedline.storage.checksum import checksums

#: Another version of any of these may give other bytes.
LIBRARIES = ("av", "cramjam", "msgspec", "numba", "numpy", "pillow", "protobuf", "pyarrow", "simplejpeg")


def stages_to_rerun(stages: Sequence[Stage], maps_version: str | None) -> int:
    """How many of a conversion's stages come before its rows are fingerprinted."""
    foreign = [] if maps_version is not None else [n for n, stage in enumerate(stages) if _arguments(stage) is None]
    count = max(foreign, default=-1) + 1
    if any(stage.runs_python or isinstance(stage, OpStage) for stage in stages[count:]):
        return count
    # The other stages are cheap, and turn Python's values into arrays, which are fingerprinted much faster.
    number, conforming = next((n, stage) for n, stage in enumerate(stages) if isinstance(stage, Conform))
    # Packing is cheap too, unless it has JPEGs to index.
    return number + 1 if BYTES in conforming.schema.values() else len(stages)


def digest_of_stages(stages: Sequence[Stage]) -> str:
    """A stage that holds the user's code adds only its name and columns: `maps_version` vouches for the rest."""
    known = [_arguments(s) or (s.name, getattr(s, "on", None), getattr(s, "into", None)) for s in stages]
    return digest(feedline.__version__, *map(_version_of, LIBRARIES), *known)


def row_fingerprints(chunk: Chunk) -> Array:
    """A hash of each row's values, and of all else that later stages see: its random key and its indices."""
    result = chunk.picks.keys()
    for indices in chunk.numbering:
        result = derive(result, indices)
    if CHECKSUMS in chunk.rows:  # they cover every value already
        return derive(result, checksums(np.asarray(chunk.rows[CHECKSUMS])))
    for name, column in chunk.rows.items():
        result = derive(derive(result, key_of(name)), _fingerprints(column))
    return result


def _fingerprints(column: Column) -> Array:
    if isinstance(column, Blobs):
        return checksums(column.data)
    if isinstance(column, list):
        return checksums(Blobs.from_rows([_content(value) for value in column]).data)
    if isinstance(column, np.ndarray):
        shapes = np.array([column.shape[1:]], np.int64)
    elif isinstance(column.values, Ragged):
        return checksums(Ragged(_fingerprints(column.values), column.offsets))
    else:  # must match an array's, since the same rows come as an array whenever their chunk has one shape
        leading = column.lengths[:, None] if column.shapes is None else column.shapes
        shapes = np.hstack([leading, np.tile(np.array(column.values.shape[1:], np.int64), (len(column), 1))])
    return derive(derive(key_of(column.dtype.str), checksums(shapes)), checksums(column))


def _content(value: Any) -> bytes:
    if type(value) is bytes:
        return b"b" + value
    if type(value) is str:
        return b"s" + value.encode(errors="surrogatepass")
    try:
        return b"p" + pickle.dumps(value)
    except Exception:  # it cannot be compared, so it counts as changed
        return os.urandom(16)


class _OwnPickler(OwnCodePickler):
    """Trusts only what the compared versions of libraries cover."""

    packages = frozenset({"feedline", "numpy", "builtins", "copyreg", "fractions"})


def _arguments(stage: Stage) -> bytes | None:
    """All that decides what a stage does, unless it holds code that is not ours."""
    if stage.runs_python:
        return None
    pickler = _OwnPickler(buffer := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal values are one object
    try:
        pickler.dump(stage)
    except Exception:
        return None
    return buffer.getvalue()


def _version_of(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None
