"""The `feedline` command."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import feedline as fl

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Workers = Annotated[int | None, typer.Option(help="Threads to use.", show_default="one for each CPU")]


@app.callback()
def _feedline() -> None:
    """Fast, exact and resumable training data for any framework."""


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="An image folder, a list of paths and labels, a glob, or shards.")],
    output: Annotated[Path, typer.Argument(help="The folder to write the shards to.")],
    shards: Annotated[int | None, typer.Option(help="How many.", show_default="one for each 512 MiB")] = None,
    prefix: Annotated[str, typer.Option(help="The start of each shard's name.")] = "data",
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Store the records in a random order.")] = False,
    seed: Annotated[int, typer.Option(help="The seed for --shuffle.")] = 0,
    split: Annotated[str | None, typer.Option(help="Convert only this subfolder, such as train.")] = None,
    root: Annotated[Path | None, typer.Option(help="The folder that a list's paths start from.")] = None,
    workers: Workers = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the dataset in OUTPUT.")] = False,
) -> None:
    """Convert a dataset to checksummed Arrow shards, with a crop index for its JPEGs."""
    started = time.perf_counter()
    options = {name: value for name, value in (("split", split), ("root", root)) if value is not None}
    result = fl.convert(
        fl.open(source, format=None, columns=None, **options),
        output,
        shards=shards,
        prefix=prefix,
        shuffle=shuffle,
        seed=seed,
        workers=workers,
        overwrite=overwrite,
        progress=True,
    )
    say(f"Wrote {len(result):,} records to {output} in {time.perf_counter() - started:.1f} s")


@app.command()
def demo(
    folder: Annotated[Path | None, typer.Argument(help="Your images.", show_default="draws its own")] = None,
    sheet: Annotated[Path, typer.Option(help="Where to save the contact sheet.")] = Path("feedline-demo.png"),
    images: Annotated[int, typer.Option(min=1, help="Use at most this many of FOLDER's images.")] = 5000,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time the pipeline for.")] = 3.0,
    workers: Workers = None,
) -> None:
    """Convert some JPEGs, time the ImageNet training pipeline on them, and save a picture of its output."""
    from feedline.cli.demo import run_demo

    for line in run_demo(folder, sheet, images, seconds, workers):
        say(line)


def say(text: str, error: bool = False) -> None:
    """Print text as text: a file's name may hold terminal escapes."""
    typer.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), err=error)


def main() -> None:
    try:
        app()
    except (fl.FeedlineError, OSError) as error:
        say(f"feedline: {error}", error=True)
        sys.exit(1)
