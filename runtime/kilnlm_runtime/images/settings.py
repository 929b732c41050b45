"""What a bundle's manifest says of the images that its tower takes."""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from kilnlm_runtime.bundle.manifest import REMEDY, Manifest, Strict
from kilnlm_runtime.errors import BundleError

Kind = Literal["idefics3", "qwen3vl_merger", "gemma3", "gemma4v"]  # as llama.cpp names projectors
Size = Annotated[int, Meta(ge=1, le=1 << 26)]


class Marks(NamedTuple):
    opening: str
    closing: str
    placeholder: str  # the token that an image's rows have, for any table but the embeddings


MARKS: dict[Kind, Marks] = {
    "idefics3": Marks("<fake_token_around_image>", "<fake_token_around_image>", "<image>"),
    "qwen3vl_merger": Marks("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    "gemma3": Marks("<start_of_image>", "<end_of_image>", "<pad>"),
    "gemma4v": Marks("<|image>", "<image|>", "<pad>"),
}


class ImageSettings(Strict, frozen=True, kw_only=True):
    """A patch's floats are its pixels as [y][x][colour], its rotation, and its shares of a position table."""

    kind: Kind
    patch: Size  # pixels on a side
    merge: Size  # patches on a side of the square that makes one of the decoder's rows
    side: Size  # patches on a side of the position table
    tile: Size = 1  # pixels on a side, where all spans have one size
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    placeholder: int
    most_rows: Size  # of one span
    least_rows: Size = 1
    longest_edge: Size = 1  # in pixels, of an image that is cut into tiles
    head_size: int = 0  # unless 0, RoPE turns each head by the patch's line and column
    theta: float = 0.0
    interpolates: bool = False  # whether the position table is stretched over the image
    sees_ahead: bool = False

    @property
    def pixel_floats(self) -> int:
        return 3 * self.patch**2

    @property
    def floats(self) -> int:
        return self.pixel_floats + self.head_size + self.side**2 * self.interpolates


def image_settings(manifest: Manifest) -> ImageSettings | None:
    try:
        return msgspec.convert(manifest.vision.settings, ImageSettings) if manifest.vision else None
    except msgspec.ValidationError as error:
        raise BundleError(f"The bundle's settings for images are damaged: {error}. {REMEDY}") from None
