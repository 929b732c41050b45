"""Cuts pixels into what a tower takes. The patches that make one of the decoder's rows are neighbours."""

import numpy as np

from kilnlm_runtime.images.settings import ImageSettings


def tower_inputs(pixels: np.ndarray, settings: ImageSettings) -> tuple[np.ndarray, np.ndarray]:
    """The `tokens` and `floats` for uint8 [height, width, 3], whose sides hold whole squares of patches."""
    patch, merge = settings.patch, settings.merge
    lines, columns = (extent // patch for extent in pixels.shape[:2])
    squares = np.arange(lines * columns, dtype=np.int32).reshape(lines // merge, merge, -1, merge)
    y, x = np.divmod(order := squares.swapaxes(1, 2).ravel(), columns)
    patches = pixels[: lines * patch, : columns * patch].reshape(lines, patch, columns, -1)[y, :, x]
    mean, deviation = (
        np.tile(np.array(each, np.float32), patch**2) for each in (settings.mean, settings.deviation)
    )
    floats = np.zeros((len(order), settings.floats), np.float32)
    colours, rotation, shares = np.split(floats, np.cumsum([settings.pixel_floats, settings.head_size]), 1)
    np.divide(patches.reshape(colours.shape) - 255 * mean, 255 * deviation, out=colours)
    if count := settings.head_size // 4:
        angles = np.stack([y, x], 1)[..., None] * settings.theta ** (np.arange(count) / -count)
        rotation[:] = np.concatenate([np.cos(angles), np.sin(angles)], 1).reshape(rotation.shape)
    if settings.interpolates:
        for line, line_share in _neighbours(y, lines, settings.side):
            for column, column_share in _neighbours(x, columns, settings.side):
                shares[np.arange(len(order)), line * settings.side + column] += line_share * column_share
        return np.zeros((2, len(order)), np.int32), floats
    # With RoPE there is a table for each axis, and else one for every patch of a tile.
    return np.stack([x, y] if settings.head_size else [order, 0 * order]), floats


def _neighbours(places: np.ndarray, count: int, side: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The two entries of a table that each place lies between, with their shares. The ends meet."""
    below, past = np.divmod(places * (side - 1), last := max(count - 1, 1))
    return [(below, 1 - past / last), (np.minimum(below + 1, side - 1), past / last)]
