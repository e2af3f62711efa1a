"""The options that say how to open SOURCE, which every command that takes one shares."""

import ast
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Protocol

import typer

import feedline as fl
from feedline.formats import open_source, takes_columns
from feedline.plan.recipe import Recipe


def _option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Opening SOURCE", **settings)


class Opener(Protocol):
    def __call__(self, source: str, format: str | None, **more: Any) -> tuple[str, fl.Dataset]:
        """The name of the format, and the dataset."""


def opener(
    split: Annotated[str | None, _option("The part of the dataset, such as train.")] = None,
    columns: Annotated[str | None, _option("Only these, with commas between; new=old renames.")] = None,
    root: Annotated[Path | None, _option("The folder that the paths in a list start from.")] = None,
    label: Annotated[str | None, _option("The column of a list or a metadata file that holds the labels.")] = None,
    names: Annotated[str | None, _option("The columns of a file with no header, with commas between.")] = None,
    nulls: Annotated[
        list[str] | None,
        _option("A stand-in for nulls, as age=0 or city,job=none. May be repeated.", metavar="A=VALUE"),
    ] = None,
    dtype: Annotated[str | None, _option("The type of the tokens in a flat .bin file, such as uint16.")] = None,
    sequence_length: Annotated[int | None, _option("The tokens in each row of a flat .bin file.", min=1)] = None,
    option: Annotated[
        list[str] | None,
        _option("Any other option of fl.open, as header=false. May be repeated.", metavar="NAME=VALUE"),
    ] = None,
) -> Opener:
    given = {
        "split": split,
        "root": root,
        "label": label,
        "names": names and _split(names),
        "nulls": nulls and {name: value for key, value in _pairs("--nulls", nulls) for name in _split(key)},
        "dtype": dtype,
        "sequence_length": sequence_length,
    }
    options = {name: value for name, value in given.items() if value}
    options |= dict(_pairs("--option", option or [], takes_python=True))
    new_names = {entry.rpartition("=")[2]: entry.partition("=")[0] for entry in _split(columns)} if columns else None

    def open(source: str, format: str | None, **more: Any) -> tuple[str, fl.Dataset]:
        format, opened = open_source(source, format, options | more, (new_names and list(new_names)) or None)
        dataset = fl.Dataset(Recipe(opened))
        if new_names:
            dataset = (dataset if takes_columns(format) else dataset.select(list(new_names))).rename(new_names)
        return format, dataset

    return open


def with_open_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the parameters of `opener` in place of its first, which receives the `Opener`."""
    shared = inspect.signature(opener).parameters

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(opener(**{name: arguments.pop(name) for name in shared}), **arguments)

    # Typer reads both the signature and the annotations.
    _, *own = inspect.signature(command).parameters.values()
    wrapper.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *shared.values())}
    return wrapper


def _split(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",")]


def _pairs(flag: str, entries: list[str], takes_python: bool = False) -> Iterator[tuple[str, Any]]:
    """A value is JSON, such as 0, true or "7", and otherwise plain text.

    With `takes_python`, it may also be spelled as the docs and error messages spell it, such as False or ['a', 'b'].
    """
    for entry in entries:
        name, equals, text = entry.partition("=")
        if not (name and equals):
            raise fl.UsageError(f"{flag} takes NAME=VALUE, not {entry!r}")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
            if takes_python and (text in ("True", "False", "None") or text.startswith(("[", "{", "("))):
                with suppress(ValueError, SyntaxError, TypeError):
                    value = ast.literal_eval(text)
        yield name, value
