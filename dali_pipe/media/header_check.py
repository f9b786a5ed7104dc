"""Deciding from an image's header whether DALI can take it as it is. Everything else goes through Pillow."""

import io
import struct
import warnings
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from dali_pipe.base import format_1
from dali_pipe.base.errors import Unusable

Bytes = bytes | memoryview
MAX_PIXELS = 64_000_000
PixelRange = tuple[float, ...] | Literal["format 1"]  # the values for black and white in deep images, or nothing
_DARKEST = 1 / 16  # of the usual range: what 12 bits reach of 16
# JFIF, two quantisation tables, a baseline frame, the four standard Huffman tables, and the scan.
_USUAL_JPEG = struct.Struct(">6s14x4s65x4s65x5sHHB9x4s29x4s179x4s29x4s179x2s")
_USUAL_BEFORE = (b"\xff\xd8\xff\xe0\x00\x10", b"\xff\xdb\x00\x43", b"\xff\xdb\x00\x43", b"\xff\xc0\x00\x11\x08")
_USUAL_AFTER = (3, *[b"\xff\xc4\x00\x1f", b"\xff\xc4\x00\xb5"] * 2, b"\xff\xda")
_TABLES_AND_NOTES = frozenset([0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE])
_FRAME = struct.Struct(">BHHB")


def check_image(
    data: Bytes, max_pixels: int, distrust: bool = False, pixel_range: PixelRange = ()
) -> tuple[Bytes, int, int]:
    """Bytes that DALI decodes to the right pixels, with their upright height and width."""
    size = None if distrust else _usual_jpeg_size(data) or plain_size(data)
    if size is None:
        image = decode_with_pillow(data, max_pixels, pixel_range)
        encoded = io.BytesIO()
        image.save(encoded, "BMP")  # lossless, and almost free to write
        return encoded.getvalue(), image.height, image.width
    if size[0] * size[1] > max_pixels:
        raise _too_large(size[1], size[0], max_pixels)
    return data, size[0], size[1]


def _too_large(width: int, height: int, max_pixels: int) -> Unusable:
    return Unusable(f"too many pixels: {width} x {height} is over the limit of {max_pixels:,}")


def _usual_jpeg_size(data: Bytes) -> tuple[int, int] | None:
    """A short cut for the header that libjpeg writes by default, which is what resized web images have."""
    if len(data) < _USUAL_JPEG.size or data[-1] != 0xD9 or data[-2] != 0xFF:
        return None
    fields = _USUAL_JPEG.unpack_from(data)
    return (
        fields[4:6] if fields[:4] == _USUAL_BEFORE and fields[6:] == _USUAL_AFTER and fields[4] and fields[5] else None
    )


def plain_size(data: Bytes) -> tuple[int, int] | None:
    """Height and width of a complete, opaque, 8-bit JPEG, PNG or WebP."""
    try:
        if data[0] == 0xFF and data[1] == 0xD8:
            size = _jpeg_size(data)
        elif data[:8] == b"\x89PNG\r\n\x1a\n":
            size = _png_size(data)
        elif data[8:16] == b"WEBPVP8 " and struct.unpack_from("<I", data, 4)[0] + 8 <= len(data):
            width, height = struct.unpack_from("<HH", data, 26)
            size = height & 0x3FFF, width & 0x3FFF
        else:
            return None
    except (IndexError, struct.error):
        return None
    return size if size and size[0] and size[1] else None


def _jpeg_size(data: Bytes) -> tuple[int, int] | None:
    """Reads up to the scan, as decoders do. They disagree on which of two frames or EXIF blocks counts."""
    at, frame, orientation = 2, None, None
    while data[at] == 0xFF and (marker := data[at + 1]) != 0xDA:
        if 0xC0 <= marker <= 0xC2 and frame is None:
            frame = _FRAME.unpack_from(data, at + 4)
        elif marker == 0xE1 and data[at + 4 : at + 10] == b"Exif\0\0":
            if orientation or not (orientation := _orientation(data, at + 10)):
                return None
        elif marker not in _TABLES_AND_NOTES:
            return None
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    if data[at] != 0xFF or frame is None:
        return None
    bits, height, width, channels = frame
    # A thumbnail's end marker comes before the scan, so any later one is the image's own.
    complete = (data[-1] == 0xD9 and data[-2] == 0xFF) or b"\xff\xd9" in bytes(data[at:])
    if bits != 8 or channels not in (1, 3) or not complete:
        return None
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def _orientation(data: Bytes, tiff: int) -> int | None:
    """None, if it is stored in some other way than as one 16-bit number."""
    order = {b"II*\0": "<", b"MM\0*": ">"}.get(bytes(data[tiff : tiff + 4]))
    if order is None:
        return None
    directory = tiff + struct.unpack_from(order + "I", data, tiff + 4)[0]
    for number in range(struct.unpack_from(order + "H", data, directory)[0]):
        tag, kind, count, value = struct.unpack_from(order + "HHIH", data, directory + 2 + 12 * number)
        if tag == 0x0112:
            return (value or 1) if (kind, count) == (3, 1) else None
    return 1


def _png_size(data: Bytes) -> tuple[int, int] | None:
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    at = 8
    while bits == 8 and colour_type in (0, 2, 3):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            return height, width
        if kind in (b"tRNS", b"eXIf", b"acTL"):
            break
        at += 12 + length
    return None


def decode_with_pillow(data: Bytes, max_pixels: int, pixel_range: PixelRange = ()) -> Image.Image:
    """Upright 8-bit RGB of the first frame, with transparency composited on white."""
    if not len(data):
        raise Unusable("empty file")
    if bytes(data[:64]).lstrip()[:1] == b"<":
        raise Unusable("a web page or other markup, not an image")
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        image = Image.open(io.BytesIO(data))
        if image.format == "EPS":  # decoding it would run the file as a PostScript program
            raise Unusable("not an image")
        if image.width * image.height > max_pixels:
            raise _too_large(image.width, image.height, max_pixels)
        if image.mode in ("RGB", "RGBA") and ";16" in _raw_mode(image) and pixel_range != "format 1":
            return _of_deep_colours(data, image, pixel_range)
        return _to_rgb(ImageOps.exif_transpose(image), pixel_range)
    except Unusable:
        raise
    except Image.DecompressionBombError as error:
        raise Unusable("too many pixels: Pillow refuses to open it") from error
    except Image.UnidentifiedImageError as error:
        if data[4:8] == b"ftyp" or data[4:7] == b"JXL" or data[:2] == b"\xff\x0a":
            raise Unusable("HEIC or JPEG XL, which Pillow does not decode: convert it to JPEG") from error
        raise Unusable("not an image") from error
    except Exception as error:  # Pillow's plugins raise all sorts
        raise Unusable(f"damaged or cut short: {error}") from error


def _raw_mode(image: Any) -> str:
    arguments = image.tile[0].args if image.format in ("PNG", "TIFF") and image.tile else ""
    return arguments if isinstance(arguments, str) else arguments[0]


def _of_deep_colours(data: Bytes, image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    """Pillow keeps the high byte of each value. Told the other byte order, it keeps the low one."""
    swapped: Any = Image.open(io.BytesIO(data))
    mode = _raw_mode(image)
    mode = mode[:-1] + ("L" if mode.endswith("B") else "B")
    swapped.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:])) for tile in swapped.tile
    ]
    upright = ImageOps.exif_transpose(image)
    pixels = np.array(upright)
    is_grey = mode.startswith("LA")  # which Pillow reads in one byte order only
    low = pixels if is_grey else np.asarray(ImageOps.exif_transpose(swapped))
    pixels[..., :3] = _to_8_bits(pixels[..., :3].astype(np.uint16) << 8 | low[..., :3], pixel_range)
    result = Image.fromarray(pixels)
    result.info = upright.info
    return _to_rgb(result, ())


def _to_8_bits(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """One range holds for a whole set, or images of different brightness would look alike."""
    if pixel_range == "format 1":
        black, white = format_1.pixel_range(values)
    elif pixel_range:
        black, white = pixel_range
    else:
        black, white = 0, 1 if values.dtype.kind == "f" else 65535
        known = values[np.isfinite(values)]
        least, most = (known.min(), known.max()) if known.size else (0, 0)
        is_dark = most > 0 and np.percentile(known[known > 0], 90) < _DARKEST * white  # whatever a few hot pixels say
        if least < -0.01 * white or most > 1.01 * white or is_dark:
            raise Unusable(
                f"its range is not known: it holds values from {least:g} to {most:g}. Give the values for black and "
                "white in this set, as in --pixel-range 0 4095"
            )
    return np.rint(np.clip(np.nan_to_num((values - float(black)) / (white - black)), 0, 1) * 255).astype(np.uint8)


def _to_rgb(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        grey = _to_8_bits(values := np.asarray(image), pixel_range)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")
