"""The formats that open in place, and how a path is matched to one."""

import glob
import inspect
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from feedline.core.errors import DataError, UsageError, check_choice, quoted
from feedline.core.source import Source

PathLike: TypeAlias = str | os.PathLike[str]
Location: TypeAlias = PathLike | Sequence[PathLike] | Sequence[tuple[PathLike, Any]]
#: What a format is given: one file or folder, or the entries of a list or a glob.
Target: TypeAlias = Path | Sequence[Any]

#: Each format's module, which is imported only when something is opened.
FORMATS = {"feedline": "shards", "image_folder": "image_folder", "image_list": "image_list"}


class Format(Protocol):
    def detect(self, target: Target) -> bool: ...

    def open(self, target: Target, **options: Any) -> Source: ...


def open_source(location: Location, format: str | None, options: Mapping[str, Any]) -> Source:
    options = dict(options)
    try:
        target = _resolve(location, options.pop("split", None))
        if format is None:
            format = _detect(target)
        check_choice("format", format, FORMATS)
        reader = _module(format)
        accepted = ["split", *list(inspect.signature(reader.open).parameters)[1:]]
        for option in options:
            check_choice(f"option for {format}", option, accepted)
        return reader.open(target, **options)
    except OSError as error:
        raise DataError(f"{error.filename or location} cannot be read: {error.strerror or error}") from error


def _module(format: str) -> Format:
    return import_module(f"{__name__}.{FORMATS[format]}")


def _resolve(location: Location, split: str | None) -> Target:
    if not isinstance(location, str | os.PathLike):
        if not isinstance(location, list | tuple) or not location or split is not None:
            raise UsageError("open takes a path, a glob, or a list of paths that is not empty and has no split=")
        return location
    path = Path(location).expanduser().absolute() / (split or "")
    if path.exists():
        return path
    if matches := sorted(glob.glob(os.fspath(path), recursive=True)):
        return matches
    raise DataError(f"{path} does not exist" if not glob.has_magic(os.fspath(path)) else f"nothing matches {path}")


def _detect(target: Target) -> str:
    fitting = [name for name in FORMATS if _module(name).detect(target)]
    if len(fitting) == 1:
        return fitting[0]
    shown = target if isinstance(target, Path) else f"the list that starts with {target[0]}"
    if fitting:
        raise UsageError(f"{shown} fits the formats {quoted(fitting)}: choose one with format=")
    raise DataError(f"{shown} holds no images or shards: Feedline opens {quoted(FORMATS)}")
