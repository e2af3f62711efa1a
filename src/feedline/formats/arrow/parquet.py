"""Parquet files, and the folders that Spark, Hive, Dask and pyarrow write."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feedline.core.source import Source
from feedline.formats.common.partitions import folders_below, with_deep_partitions
from feedline.formats.common.target import Target

#: These hold the other files' footers, and no rows.
SUMMARIES = ("_metadata", "_common_metadata")


def _fits(path: Path, head: bytes) -> bool:
    return head.startswith(b"PAR1") and path.name not in SUMMARIES


def detect(target: Target) -> bool:
    return bool(_with_data_files(target).matching(_fits))


def open(target: Target, columns: Sequence[str] | None = None, nulls: Mapping[str, Any] | None = None) -> Source:
    from feedline.formats.arrow.parquet_file import Parquet
    from feedline.formats.arrow.table_logs import current_files
    from feedline.formats.arrow.tables import Tables

    found = _with_data_files(target)
    return Tables(Parquet(), target, current_files(found, found.matching(_fits) or found.files), columns, nulls)


def _with_data_files(target: Target) -> Target:
    """Without the writer's bookkeeping: its summaries, its mark of success, and folders such as `_temporary`."""
    target = with_deep_partitions(target)
    if not (target.is_folder or target.entries) or not any("/_" in str(path) for path in target.files):
        return target
    found = target.without(())
    found.files = [
        path
        for path, folders in zip(target.files, folders_below(target, target.files), strict=True)
        if path.name not in (*SUMMARIES, "_SUCCESS")
        and not (target.is_folder and any(name.startswith("_") and "=" not in name for name in folders))
    ]
    return found
