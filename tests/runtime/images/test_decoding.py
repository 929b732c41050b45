"""Files as people really save them give the pixels that a viewer shows."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.images.attachments import attachment, image_part
from kilnlm_runtime.images.decoding import decode, pixel_count

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8).repeat(16, 0).repeat(16, 1)
CLEAN, GREY = Image.fromarray(PIXELS), PIXELS[..., 0]


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def error_from(wanted, data):
    return np.abs(np.asarray(decode(data, "It"), int) - wanted).max()


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    data = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "GIF", "WEBP"])
def test_lossless_formats(format):
    assert error_from(PIXELS, saved(CLEAN, format, lossless=True)) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, np.rot90(PIXELS, 2)), (6, np.rot90(PIXELS)), (8, np.rot90(PIXELS, -1)), (2, PIXELS[:, ::-1])],
)
def test_a_photo_is_turned_as_its_exif_says(format, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    exact = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})
    assert error_from(PIXELS, saved(Image.fromarray(stored), format, exif=exif, **exact)) <= 1


def test_what_is_transparent_is_white():
    clear = GREY[..., None] == GREY[0, 0]
    wanted, alpha = np.where(clear, 255, PIXELS), np.where(clear, 0, 255).astype(np.uint8)
    assert error_from(wanted, saved(Image.fromarray(np.dstack([PIXELS, alpha])))) == 0
    assert error_from(wanted, saved(CLEAN, transparency=tuple(PIXELS[0, 0].tolist()))) == 0
    palette = CLEAN.quantize()
    assert error_from(wanted, saved(palette, "GIF", transparency=palette.getpixel((0, 0)))) == 0
    grey = Image.fromarray(np.dstack([GREY, alpha]))
    assert error_from(np.where(clear, 255, GREY[..., None]), saved(grey)) == 0


def test_grey_of_any_depth_and_cmyk():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    floats = Image.fromarray(GREY.astype(np.float32) / 255)
    for data in (saved(Image.fromarray(GREY)), saved(deep), saved(deep, "TIFF"), saved(floats, "TIFF")):
        assert error_from(GREY[..., None], data) == 0
    assert error_from(255 * (GREY[..., None] > 99), saved(Image.fromarray(GREY > 99))) == 0
    assert error_from(PIXELS, saved(CLEAN.convert("CMYK"), "JPEG", quality=100, subsampling=0)) <= 1


def test_of_an_animation_the_first_frame():
    assert error_from(PIXELS, saved(CLEAN, "GIF", save_all=True, append_images=[CLEAN.rotate(90)])) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8193, 8192), (10_000, 10_000), (60_000, 60_000), (70_000, 1)])
def test_too_many_pixels_show_in_the_header(size):
    with pytest.raises(PromptError, match="It has too many pixels"):
        pixel_count(claiming(*size), "It")


@pytest.mark.parametrize(
    "data", [b"", b"<svg/>", saved(CLEAN, "EPS"), saved(CLEAN)[:-60], saved(CLEAN, "JPEG")[:-60]], ids=len
)
def test_a_damaged_file_is_refused(data):
    with pytest.raises(PromptError, match="It is damaged"):
        decode(data, "It")


def test_base64_as_programs_write_it():
    data = saved(CLEAN, "JPEG")
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert attachment(image_part(text.decode(), "image/png"), "It").data == data
    with pytest.raises(PromptError, match="not in base64"):
        attachment(image_part("photo.jpg"), "It")
