"""Captions and transcripts in text files, each named after the image or sound that it lies beside."""

from collections.abc import Sequence

from feedline.core.errors import DataError
from feedline.formats.files.kinds import AUDIO, Kind, stem_of
from feedline.formats.files.loose_files import first_text, is_numbers
from feedline.formats.files.source import Files, TextFiles


def add_captions(kind: Kind, files: Files, texts: Sequence[str], is_required: bool, encoding: str) -> None:
    """Annotate `files` with those of the text files `texts` that are theirs.

    Unless captions are required, a few text files are taken for notes, and so are any that only some of a folder of
    classes has.
    """
    if 2 * len(texts) <= files.length and not is_required:
        return
    by_stem = {stem_of(name): name for name in texts}
    names = [by_stem.get(name) or by_stem.get(stem_of(name), "") for name in map(files.name, range(files.length))]
    found = list(filter(None, names))
    missing = files.length - len(found)
    are_notes = missing >= len(found) or (missing and files.labels is not None)
    if not is_required and (are_notes or is_numbers(first_text(files.folder / name for name in found))):
        return
    if missing:
        raise DataError(
            f"{files.file(names.index(''))} has no text file beside it. {missing} of {files.length} files lack one: "
            "add those, or pass captions=False to open the files alone"
        )
    files.annotate(TextFiles(files.folder, names, "text" if kind is AUDIO else "caption", encoding))
