"""Contact sheets, for people to look at."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

from dali_pipe.base.errors import InputError
from dali_pipe.storage.transfer import output_file
from dali_pipe.tools.outputs import SIGNATURE

_SIDE, _MARGIN, _LINE, _CHARACTERS = 144, 10, 15, 23


class Tile(NamedTuple):
    image: Image.Image | None  # without one, the text takes its place
    text: str
    frame: str | None = None


def to_picture(pixels: np.ndarray) -> Image.Image:
    """Normalised floats [3, height, width], stretched to the full range."""
    scaled = (pixels - pixels.min()) / max(float(np.ptp(pixels)), 1e-9)
    return Image.fromarray((255 * scaled).astype(np.uint8).transpose(1, 2, 0))


def draw_sheet(tiles: Sequence[Tile], columns: int, title: str, text_lines: int = 3) -> Image.Image:
    width, height, top = _SIDE + _MARGIN, _SIDE + text_lines * _LINE + _MARGIN + 4, 36
    sheet = Image.new("RGB", (columns * width + _MARGIN, top + -(-len(tiles) // columns) * height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    draw.text((_MARGIN, _MARGIN), title, "black", ImageFont.load_default(15))
    for number, tile in enumerate(tiles):
        x, y = _MARGIN + number % columns * width, top + number // columns * height
        if tile.image:
            sheet.paste(ImageOps.pad(tile.image, (_SIDE, _SIDE), color="white"), (x, y))
        if tile.frame:
            draw.rectangle((x - 2, y - 2, x + _SIDE + 1, y + _SIDE + 1), outline=tile.frame, width=3)
        lines = textwrap.wrap(
            tile.text, _CHARACTERS, max_lines=text_lines if tile.image else _SIDE // _LINE, placeholder=" ..."
        )
        for row, line in enumerate(lines):
            draw.text((x, y + (_SIDE + 3 if tile.image else 0) + row * _LINE), line, "black", font)
    return sheet


def picture_format(path: str) -> str:
    if (kind := Image.registered_extensions().get(Path(path).suffix.lower())) not in ("PNG", "JPEG", "WEBP", "TIFF"):
        raise InputError(f"{path}: cannot be written as a picture: its name should end in .png or .jpg")
    return kind


def save_picture(picture: Image.Image, path: str) -> None:
    exif, kind = Image.Exif(), picture_format(path)
    exif[ExifTags.Base.Software] = SIGNATURE
    with output_file(path) as file:
        picture.save(file, kind, exif=exif)


def literally(text: str) -> str:
    """For matplotlib, which takes $...$ for a formula."""
    return text.replace("$", r"\$")


def picture_of_figure(figure: Any) -> Image.Image:
    """From one of matplotlib's."""
    figure.savefig(encoded := io.BytesIO(), dpi=100)
    return Image.open(encoded).convert("RGB")
