"""The formats that open in place, and how a path is matched to one."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol

from feedline.core.errors import DataError, UsageError, check_choice, quoted
from feedline.core.source import Source
from feedline.formats.names import FORMATS, MODULES, WHOLE_FOLDERS
from feedline.formats.shards.staging import published_in
from feedline.formats.target import Location, Target
from feedline.storage.indexes import IndexCache


class Format(Protocol):
    """`detect` must be quick, and must load neither Numba nor Arrow for files that are plainly not its own."""

    def detect(self, target: Target) -> bool: ...

    def open(self, target: Target, **options: Any) -> Source: ...


def open_source(location: Location, format: str | None, options: Mapping[str, Any]) -> tuple[str, Source]:
    """The name of the format, and the source."""
    options = dict(options)
    try:
        cache = IndexCache(options.pop("cache_dir", None), options.pop("progress", None))
        format, target = _choose(Target.at(location, options.pop("split", None), cache), format)
        reader = _module(format)
        accepted = ["split", "cache_dir", "progress", *list(inspect.signature(reader.open).parameters)[1:]]
        for option in options:
            check_choice(f"option for {format}", option, accepted)
        return format, reader.open(target, **options)
    except OSError as error:
        raise DataError(f"{error.filename or location} cannot be used: {error.strerror or error}") from error


def _module(format: str) -> Format:
    return import_module(f"{__name__}.{MODULES.get(format, format)}")


def _published(target: Target) -> Target:
    path = published_in(target.path) if target.is_folder else target.path
    return target if path == target.path else replace(target, path=path)


def _choose(whole: Target, format: str | None) -> tuple[str, Target]:
    if format is not None:
        check_choice("format", format, FORMATS)
    whole = _published(whole)
    candidates = FORMATS if format is None else (format,)
    part = _published(whole.in_split_folder())
    others = [name for name in candidates if name not in WHOLE_FOLDERS]
    owners = [name for name in candidates if name in WHOLE_FOLDERS]
    # Last come the record files in subfolders, which would take long to list under a folder of images.
    deep = replace(part, is_deep=True)
    for target, names in ((whole, owners), (part, [] if part is whole else owners), (part, others), (deep, others)):
        fitting = [name for name in names if _module(name).detect(target)]
        if len(fitting) > 1:
            raise UsageError(f"{target} fits the formats {quoted(fitting)}: choose one with format=")
        if fitting:
            return fitting[0], target
    if format is not None:
        return format, part
    start = (
        f", offset 0: its first bytes, {part.head(part.files[0])[:12]!r}, are in"
        if not part.is_folder and part.files
        else " holds"
    )
    raise DataError(f"{part}{start} no format that Feedline opens. Those are {quoted(FORMATS)}")
