"""Turns an image file into the sRGB pixels that a person sees: upright, on white, and its first frame."""

import io
import math
import os
from functools import lru_cache
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput, NotFound, VeilsearchError
from veilsearch.client.inputs import frames
from veilsearch.client.inputs.limits import MAX_IMAGE_PIXELS
from veilsearch.client.support.extras import needs_extra

with needs_extra("images", "reading images"):
    from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

# Pillow knows dozens more, some of which start another program on the file's content.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM"]
LEAST_SIDE = 16  # of a scaled image, so that a thin strip still has neighbouring pixels to compare
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(source: Any, label: str, pixels: int | None = None) -> Image.Image:
    """An RGB image from a path, bytes, a binary file, a Pillow image or an array of pixels.

    With `pixels`, it is scaled to about that many, which lets a JPEG skip most of its decoding.
    """
    source = frames.as_array(source, label) if hasattr(source, "ndim") else source
    try:
        if isinstance(source, Image.Image | np.ndarray):
            image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
            return _as_seen(image, _scaled_size(image, label, pixels))
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as opened:
            size = _scaled_size(opened, label, pixels)
            if pixels:
                opened.draft(None, size)
            return _as_seen(opened, size)
    except VeilsearchError:
        raise
    except FileNotFoundError:
        raise NotFound(f"there is no file {os.fspath(source)!r}") from None
    except Image.DecompressionBombError:
        raise _too_large(label) from None
    except UnidentifiedImageError:
        raise InvalidInput(
            f"{label} is damaged, or is not an image in one of these formats: {', '.join(FORMATS)}"
        ) from None
    except Exception as error:  # Pillow's decoders report bad bytes with errors of many types
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"{label} cannot be read as an image: {cause}") from None


def _too_large(label: str) -> InvalidInput:
    return InvalidInput(f"{label} has more than {MAX_IMAGE_PIXELS // 10**6} megapixels; scale it down")


def _scaled_size(image: Image.Image, label: str, pixels: int | None) -> tuple[int, int]:
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise _too_large(label)
    if not pixels:
        return width, height
    scale, longest = math.sqrt(pixels / (width * height)), pixels // LEAST_SIDE
    width, height = (max(min(round(side * scale), longest), LEAST_SIDE) for side in image.size)
    return width, height


def _as_seen(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    image.load()  # first, because a TIFF turns itself upright as it loads, and drops the tag
    turn = TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":
        image = _eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    image = image.resize(size, Image.Resampling.BOX)
    to_srgb = _to_srgb(profile, image.mode) if profile else None
    image = to_srgb.apply(image) if to_srgb else image.convert("RGB")
    image.info.clear()  # what the tags asked for has been done, and must not be done again
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale to 8 bits. Sensors put 10 to 14 bits in 16-bit files, so white is the top of those in use."""
    given = np.asarray(image)
    values = np.nan_to_num(given.astype(np.float32), copy=False, posinf=0).clip(0)
    brightest = float(values.max())
    white = 1 if image.mode == "F" and brightest <= 1 else 2 ** max(8, int(brightest).bit_length()) - 1
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[given == image.info["transparency"]] = 255
    return Image.fromarray(grey)


@lru_cache(8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers, too, show an image whose profile does not fit it as sRGB
        return None
