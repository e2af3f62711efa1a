"""Opens files in place, as a source. `registry.py` holds the formats, and `choosing.py` matches a path to one."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

from feedline.core.errors import DataError, UsageError, check_choice
from feedline.core.source import Source
from feedline.core.user_source import as_source
from feedline.formats import builtin as builtin  # importing it registers the formats
from feedline.formats.choosing import choose_format
from feedline.formats.common.braces import with_braces_expanded
from feedline.formats.common.cached_crops import with_cached_crops
from feedline.formats.common.listing import VirtualPath
from feedline.formats.common.nested_outputs import opened_from
from feedline.formats.common.target import Location, PathLike, Target
from feedline.formats.common.urls import has_urls, remote_target
from feedline.formats.files.archived_folders import as_folder, through_archive
from feedline.formats.files.archives import ArchivePath
from feedline.formats.files.ids import kind_of_ids
from feedline.formats.files.labels import class_names
from feedline.formats.files.pairs import open_pairs, root_of_pairs
from feedline.formats.files.read_files import remember_origin
from feedline.formats.registry import Format, format_named
from feedline.storage.cache.disk import Cache
from feedline.storage.cache.indexes import IndexCache
from feedline.storage.remote.client import is_url, without_credentials
from feedline.storage.remote.path import Remotes

#: The options of every format.
COMMON_OPTIONS = ("split", "storage_options", "cache_dir", "cache_limit", "store_index", "progress")
#: The annotations of an option that is on or off, evaluated or not.
_FLAG_TYPES = (bool, bool | None, "bool", "bool | None")
#: What stands for the format of a dict of folders.
PAIRS = "pairs"


def open_source(
    location: Location | Mapping[str, PathLike],
    format: str | None,
    options: Mapping[str, Any],
    columns: Sequence[str] | None = None,
) -> tuple[str, Source]:
    """The name of the format, and the source. `columns` is passed on only if the format `takes_columns`."""
    common = {name: options.get(name) for name in COMMON_OPTIONS}
    options = {name: value for name, value in options.items() if name not in common}
    if not isinstance(common["split"], str | None):
        raise UsageError(f"split= takes one name, not {common['split']!r}: open each, and join them with fl.concat")
    cache = Cache(common["cache_dir"], common["cache_limit"])
    indexes = IndexCache(cache, common["progress"], bool(common["store_index"]))
    remotes = Remotes(common["storage_options"], cache)

    def locate(place: PathLike) -> Path:
        """A path or a URL, which may lead into an archive. It need not exist."""
        return through_archive(
            remotes.path(str(place)) if is_url(place) else Path(place).expanduser().absolute(), indexes
        )

    try:
        root = options.get("root")
        if isinstance(root, str | os.PathLike) and isinstance(root := as_folder(locate(root), indexes), VirtualPath):
            options["root"] = root
        if isinstance(location, Mapping):
            blank = Target(Path(), (), common["split"], indexes)
            return PAIRS, with_cached_crops(_open_pairs(location, format, blank, locate, options), cache)
        if getattr(location, "ndim", 0) == 1:  # a column of a data frame, or an array
            location = list(cast(Sequence[PathLike], location))
        location = with_braces_expanded(location)
        if isinstance(location, str | os.PathLike) and isinstance(path := locate(location), ArchivePath):
            if not path.exists():
                raise DataError(f"{path} does not exist")
            whole = Target(path, (), common["split"], indexes)
        elif has_urls(location):
            whole = remote_target(location, common["split"], indexes, remotes)
        else:
            whole = Target.at(location, common["split"], indexes)
        format, target = choose_format(whole, format)
        if target.is_detected and format in ("csv", "jsonl") and options.keys() & {"root", "suffix"}:
            format = f"{kind_of_ids(options.get('root'), options.get('suffix')).column}_list"
        if columns is not None and takes_columns(format):
            options["columns"] = columns
        source = _open(format_named(format), target, options)
        if format not in ("feedline", "video_folder", "video_list"):  # a look at clips' schema would read every video
            source = with_cached_crops(source, cache)
        opened_from[source] = target.path
        remember_origin(source, target, options.get("root"), remotes, indexes)
        return format, source
    except OSError as error:
        name = error.filename or without_credentials(str(location))
        raise DataError(f"{name} cannot be used: {error.strerror or error}") from error


def takes_columns(format: str) -> bool:
    """Whether the format's `open` picks the columns itself, so that it is given `fl.open`'s `columns`."""
    return format != PAIRS and "columns" in inspect.signature(format_named(format).load_reader().open).parameters


def _open_pairs(
    places: Mapping[str, PathLike],
    format: str | None,
    blank: Target,
    locate: Callable[[PathLike], Path],
    options: dict[str, Any],
) -> Source:
    if format is not None:
        raise UsageError("paired files have no format: leave out format=")
    _check_options("paired files", options, ["root", *list(inspect.signature(open_pairs).parameters)[2:]])
    root = options.pop("root", None) or ""
    if root:
        found = root_of_pairs(blank.within(root if isinstance(root, VirtualPath) else locate(root)), places)
        root, blank = found.path, replace(blank, split=found.split)

    def target_at(place: PathLike) -> Target:
        if isinstance(root, VirtualPath) and not is_url(place):
            return blank.within(root / os.fspath(place))
        return blank.within(locate(place if is_url(place) else Path(root) / Path(place).expanduser()))

    return open_pairs(places, target_at, **options)


def _check_options(owner: str, options: Mapping[str, Any], own: Sequence[str]) -> None:
    for option in options:
        check_choice(f"option for {owner}", option, [*COMMON_OPTIONS, *own])


def _open(format: Format, target: Target, options: Mapping[str, Any]) -> Source:
    reader = format.load_reader()
    parameters = list(inspect.signature(reader.open).parameters.values())[1:]
    if format.is_built_in and "classes" in options:
        options = {**options, "classes": class_names(options["classes"])}
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        _check_options(format.name, options, [each.name for each in parameters])
    for name in (each.name for each in parameters if each.annotation in _FLAG_TYPES):
        if isinstance(options.get(name), str):  # any text counts as true, even "no"
            raise UsageError(f"{name} must be True or False, not the text {options[name]!r}")
    if format.is_built_in or target.split is None:
        return as_source(reader.open(target, **options))
    watched = _WatchedTarget(**{field.name: getattr(target, field.name) for field in fields(target)})
    source = as_source(reader.open(watched, **options))
    if not watched.was_split_read:  # so the source holds every split
        raise UsageError(f"the format {format.name!r} does not choose a split: open the files of {target.split!r}")
    return source


class _WatchedTarget(Target):
    """Notes whether an outside format looks at `split`, itself or through one of the methods that apply it."""

    was_split_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "split":
            self.was_split_read = True
        return super().__getattribute__(name)
