"""From an image file's bytes to RGB pixels, as a viewer shows them. It opens no path and no address."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kilnlm_runtime.errors import PromptError

MAX_PIXELS = 8192 * 8192
MAX_SIDE = 1 << 16  # Pillow's filters take memory for each line and column
# Pillow reads many more, and starts another program for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def pixel_count(data: bytes, name: str) -> int:
    """From the header alone. `name` is what a refusal calls the image."""
    with _opened(data, name) as image:
        return image.width * image.height


def decode(data: bytes, name: str) -> Image.Image:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(data, name) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            image = _in_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray((np.nan_to_num(values).clip(0, white) * (255 / white)).round().astype(np.uint8))


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    too_large = PromptError(
        f"{name} has too many pixels. The most is {MAX_PIXELS:,}, and {MAX_SIDE:,} on a side. Scale it down."
    )
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise PromptError(
            f"{name} is damaged, or not an image. Save it as one of {', '.join(_FORMATS)}."
        ) from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise PromptError(f"{name} is damaged: {error}. Save it again.") from None
