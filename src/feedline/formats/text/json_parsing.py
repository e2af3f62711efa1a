"""Parses JSON records with msgspec, and finds the values that dotted names lead to."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec

from feedline.core.errors import DataError
from feedline.formats.text.files import NOT_UTF8

BAD_JSON = (msgspec.DecodeError, ValueError, RecursionError)  # UnicodeError is a ValueError
any_object = msgspec.json.Decoder(dict[str, Any])
ABSENT = object()
#: Python's json module writes these words and lone surrogates, and only it reads them.
_PYTHONS_OWN = re.compile(rb"NaN|Infinity|\\u[dD][89a-fA-F]")


def parse_one(decoder: Any, text: memoryview) -> Any:
    try:
        try:
            return decoder.decode(text)
        except msgspec.DecodeError:
            if not _PYTHONS_OWN.search(line := bytes(text)):
                raise
            return msgspec.convert(json.loads(line.decode()), decoder.type)
    except BAD_JSON as error:
        if isinstance(error, UnicodeError) or b"\0" in bytes(text[:8]):
            raise DataError(f"it is not UTF-8: {NOT_UTF8}") from None
        raise DataError(f"it is not a valid JSON object: {error}. It starts {bytes(text[:40])!r}") from None


def value_at(value: Any, name: str, default: Any = None) -> Any:
    """What a name such as "meta.lang" leads to in an object. A key may have dots in its own name."""
    if type(value) is not dict:
        return default
    if name in value:
        return value[name]
    for cut in dots_in(name):
        if (found := value_at(value.get(name[:cut]), name[cut + 1 :], ABSENT)) is not ABSENT:
            return found
    return default


@lru_cache(1024)
def dots_in(name: str) -> tuple[int, ...]:
    return tuple(at for at, letter in enumerate(name) if letter == ".")


@lru_cache(64)
def parser(keys: tuple[str, ...], is_strict: bool) -> tuple[Any, Callable[[list[Any], str], list[Any]]]:
    """A decoder that builds only the values of `keys`, and a function that takes one key's from what it decoded."""
    names = {f"key{number}": key for number, key in enumerate(keys)}
    getters = {key: attrgetter(name) for name, key in names.items()}
    fields = [(name, Any, None) for name in names]
    try:
        record = msgspec.defstruct("Record", fields, rename=names, forbid_unknown_fields=is_strict, gc=False)
    except ValueError:  # a struct's keys cannot have quotes, backslashes or control characters
        return any_object, lambda records, key: [record.get(key) for record in records]
    return msgspec.json.Decoder(record), lambda records, key: list(map(getters[key], records))
