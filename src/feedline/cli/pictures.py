"""The pictures that the command line draws: sample JPEGs, and contact sheets."""

import colorsys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDES = {"circle": 64, "hexagon": 6, "square": 4, "triangle": 3}
IMAGES_IN_A_CLASS = 32
SIZES = ((500, 375), (375, 500), (500, 333))
#: With this much grain the files are about as large, and as slow to decode, as photographs.
GRAIN, QUALITY = 6, 93
SHEET_COLUMNS, MAX_CAPTION = 8, 60
CELL, GAP, CAPTION = 224, 6, 22  # in pixels


def draw_dataset(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name in SIDES:
        (folder / name).mkdir(parents=True)
        for number in range(IMAGES_IN_A_CLASS):
            _draw_shape(name, SIZES[number % len(SIZES)], rng).save(folder / name / f"{number}.jpg", quality=QUALITY)


def _draw_shape(name: str, size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """A shape with its name on it, which shows when it has been flipped."""
    hue, (width, height) = rng.random(), size
    patches = [[_colour(hue + rng.normal(0, 0.06), rng.uniform(0.2, 0.5)) for _ in range(4)] for _ in range(4)]
    image = Image.fromarray(np.array(patches, np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    centre = (width * rng.uniform(0.4, 0.6), height * rng.uniform(0.4, 0.6))
    radius, turn = min(size) * rng.uniform(0.3, 0.42), rng.uniform(0, 360)
    pen.regular_polygon((*centre, radius), SIDES[name], turn, _colour(hue + 0.5, 0.8), "white", width=5)
    pen.text(centre, name, "black", ImageFont.load_default(32), anchor="mm")
    grainy = np.asarray(image) + rng.normal(0, GRAIN, (height, width, 1))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def _colour(hue: float, saturation: float) -> tuple[int, ...]:
    return tuple(int(level) for level in colorsys.hsv_to_rgb(hue % 1, saturation, 235))


class Picture(NamedTuple):
    image: Image.Image
    caption: str
    boxes: Sequence[tuple[list[float], str]] = ()  # pixel corners, and a name


def contact_sheet(pictures: Sequence[Picture], columns: int = SHEET_COLUMNS) -> Image.Image:
    """The pictures in a grid, each scaled to fit its cell, above its caption."""
    across = CELL + GAP
    down = CELL + CAPTION + GAP
    columns = min(max(len(pictures), 1), columns)
    sheet = Image.new("RGB", (GAP + columns * across, GAP + -(-len(pictures) // columns) * down), "white")
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        sheet.paste(_cell(picture), (GAP + column * across, GAP + row * down))
    return sheet


def _cell(picture: Picture) -> Image.Image:
    cell = Image.new("RGB", (CELL, CELL + CAPTION), "white")
    scale = CELL / max(picture.image.size)
    width, height = (max(round(side * scale), 1) for side in picture.image.size)
    cell.paste(picture.image.resize((width, height)))
    pen, font = ImageDraw.Draw(cell), ImageFont.load_default(14)
    for corners, name in picture.boxes:
        xs, ys = np.sort(np.nan_to_num(corners).reshape(2, 2).T * scale).clip(0, CELL).tolist()
        colour = _colour(zlib.crc32(name.encode()) / 2**32, 1)
        pen.rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour, width=2)
        pen.text((xs[0] + 3, ys[0] + 1), name, colour, font, stroke_width=1, stroke_fill="black")
    pen.text((2, height + 3), picture.caption[:MAX_CAPTION], "black", font)
    return cell
