"""How each kind of model resizes an image, cuts it into tiles, and frames those in its prompt."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL.Image import Image, Resampling

from kilnlm_runtime.chat.marks import SPAN, signed
from kilnlm_runtime.images.settings import MARKS, ImageSettings, Kind

_LOW_DETAIL_ROWS = {"qwen3vl_merger": 256, "gemma4v": 70}


class Layout(NamedTuple):
    text: str  # with a `SPAN` for each tile
    tiles: list[np.ndarray]  # uint8 [height, width, 3]


def lay_out(image: Image, settings: ImageSettings, low_detail: bool = False) -> Layout:
    return _LAYOUTS[settings.kind](image, settings, low_detail)


def _tiled(image: Image, settings: ImageSettings, low_detail: bool) -> Layout:
    """Tiles of an enlarged copy, line by line, and then the whole in one tile."""
    tile, mark = settings.tile, signed(MARKS[settings.kind].opening)
    text, tiles = "", []
    if not low_detail:
        image = image.resize(_with_longer_side(image, settings.longest_edge, 2), Resampling.LANCZOS)
        longer = math.ceil(max(image.size) / tile) * tile
        image = image.resize(_with_longer_side(image, longer, tile), Resampling.LANCZOS)
    if not low_detail and max(image.size) > tile:
        for y, line in enumerate(np.split(np.asarray(image), image.height // tile), 1):
            tiles += np.split(line, columns := image.width // tile, 1)
            text += "".join(mark + signed(f"<row_{y}_col_{x + 1}>") + SPAN for x in range(columns)) + "\n"
        text += "\n"
    whole = np.asarray(image.resize((tile, tile), Resampling.LANCZOS))
    return Layout(text + mark + signed("<global-img>") + SPAN + mark, [*tiles, whole])


def _with_longer_side(image: Image, longer: int, multiple: int) -> tuple[int, int]:
    """The other side is rounded down to a pixel, and then up to the multiple."""
    ratio = image.width / image.height
    shorter = max(math.ceil(int(longer / ratio if ratio >= 1 else longer * ratio) / multiple), 1) * multiple
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


def _squared(image: Image, settings: ImageSettings, low_detail: bool) -> Layout:
    text, tiles = _framed(image.resize((settings.tile,) * 2, Resampling.BILINEAR), settings)
    return Layout(f"\n\n{text}\n\n", tiles)


def _near_its_size(image: Image, settings: ImageSettings, low_detail: bool) -> Layout:
    unit, most = settings.patch * settings.merge, _most_rows(settings, low_detail)
    least, area = min(settings.least_rows, most), image.width * image.height
    sides = [round(side / unit) for side in image.size]
    if math.prod(sides) < least:
        sides = [math.ceil(side * math.sqrt(least * unit**2 / area) / unit) for side in image.size]
    if math.prod(sides) > most:
        sides = [math.floor(side / math.sqrt(area / (most * unit**2)) / unit) for side in image.size]
    return _in_rows(image, settings, sides, most)


def _filling_its_rows(image: Image, settings: ImageSettings, low_detail: bool) -> Layout:
    unit, most = settings.patch * settings.merge, _most_rows(settings, low_detail)
    scale = math.sqrt(most * unit**2 / (image.width * image.height))
    sides = [math.floor(scale * side / unit) for side in image.size]
    return _in_rows(image, settings, sides, min(most, settings.side // settings.merge))


def _most_rows(settings: ImageSettings, low_detail: bool) -> int:
    return min(settings.most_rows, _LOW_DETAIL_ROWS[settings.kind]) if low_detail else settings.most_rows


def _in_rows(image: Image, settings: ImageSettings, sides: list[int], longest: int) -> Layout:
    """A strip that is too thin for its share of rows is squeezed."""
    width, height = (min(max(side, 1), longest) * settings.patch * settings.merge for side in sides)
    return _framed(image.resize((width, height), Resampling.BICUBIC), settings)


def _framed(image: Image, settings: ImageSettings) -> Layout:
    marks = MARKS[settings.kind]
    return Layout(signed(marks.opening) + SPAN + signed(marks.closing), [np.asarray(image)])


_LAYOUTS: dict[Kind, Callable[[Image, ImageSettings, bool], Layout]] = {
    "idefics3": _tiled,
    "qwen3vl_merger": _near_its_size,
    "gemma3": _squared,
    "gemma4v": _filling_its_rows,
}
