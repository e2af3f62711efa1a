"""The pictures that the command line draws: sample JPEGs, and contact sheets."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.core.ragged import Array

SIDES = {"circle": 64, "hexagon": 6, "square": 4, "triangle": 3}
IMAGES_IN_A_CLASS = 32
SIZES = ((500, 375), (375, 500), (500, 333))
#: With this much grain the files are about as large, and as slow to decode, as photographs.
GRAIN, QUALITY = 6, 93
SHEET_COLUMNS, GAP, CAPTION = 8, 6, 22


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
    pen, centre = ImageDraw.Draw(image), (width * rng.uniform(0.4, 0.6), height * rng.uniform(0.4, 0.6))
    radius, turn = min(size) * rng.uniform(0.3, 0.42), rng.uniform(0, 360)
    pen.regular_polygon((*centre, radius), SIDES[name], turn, _colour(hue + 0.5, 0.8), "white", width=5)
    pen.text(centre, name, "black", ImageFont.load_default(32), anchor="mm")
    grainy = np.asarray(image) + rng.normal(0, GRAIN, (height, width, 1))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def _colour(hue: float, saturation: float) -> tuple[int, ...]:
    return tuple(int(level) for level in colorsys.hsv_to_rgb(hue % 1, saturation, 235))


def contact_sheet(images: Array, captions: Sequence[str]) -> Image.Image:
    """(N, H, W, 3) uint8 images in a grid, each above its caption."""
    count, height, width, _ = images.shape
    across, down = width + GAP, height + CAPTION + GAP
    sheet = Image.new("RGB", (GAP + SHEET_COLUMNS * across, GAP + -(-count // SHEET_COLUMNS) * down), "white")
    for number, (pixels, caption) in enumerate(zip(images, captions, strict=True)):
        cell = Image.new("RGB", (width, height + CAPTION), "white")
        cell.paste(Image.fromarray(pixels))
        ImageDraw.Draw(cell).text((2, height + 3), caption, "black", ImageFont.load_default(14))
        row, column = divmod(number, SHEET_COLUMNS)
        sheet.paste(cell, (GAP + column * across, GAP + row * down))
    return sheet
