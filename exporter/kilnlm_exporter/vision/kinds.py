"""The forward pass of each kind of tower, from a patch's floats to the decoder's rows."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from kilnlm_exporter.models.family import MAX_LAYERS
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.recorder import Recorder
from kilnlm_exporter.vision.projector import Projector
from kilnlm_runtime.images.settings import Kind
from kilnlm_toolchain.ir.step import (
    Activation,
    AddNorm,
    Attend,
    Clamp,
    Embed,
    Gate,
    Given,
    Linear,
    Multiply,
    Norm,
    Op,
    Pool,
    Project,
    unnumbered,
)
from kilnlm_toolchain.ir.tensors import Weight

_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_MOST_PIXELS = 4096  # on a side of a tile, or of an image that is cut into tiles


class Tower(ABC):
    """Its layers are SigLIP's, unless a kind has its own."""

    decoders: ClassVar[tuple[str, ...]]  # how the names of their architectures start
    output: ClassVar[str]  # its last matrix
    usual_merge: ClassVar[int]
    merge_key = "projector.scale_factor"
    theta = 0.0

    def __init__(self, file: Projector, keys: Hyperparameters, text_width: int) -> None:
        self.file, self.text_width, self.recorder = file, text_width, Recorder()
        self.width = keys.integer("embedding_length", most=1 << 16)
        self.depth = keys.integer("block_count", most=MAX_LAYERS)
        self.heads = keys.integer("attention.head_count")
        self.head_size = self.width // self.heads
        self.epsilon = keys.real("attention.layer_norm_epsilon", 1e-6)
        self.patch = keys.integer("patch_size", most=128)
        self.merge = keys.integer(self.merge_key, self.usual_merge, most=64)
        # Some converters wrote the decoder's feed_forward_length.
        self.ffn_width = (file.shape("v.blk.0.ffn_up.weight") or (1,))[0]
        keys.expect("attention.head_count_kv", self.heads)
        keys.expect("attention.head_dim", self.head_size)
        if self.width % (self.heads * (4 if self.theta else 1)):
            keys.refuse(f"a width of {self.width} cannot have {self.heads} heads")
        self.settings: dict[str, Any] = {"patch": self.patch, "merge": self.merge}
        self.settings |= {"head_size": self.head_size, "theta": self.theta} if self.theta else {}
        self.settings |= self.read_sizes(keys)
        self.rotation: Activation | None = None

    @abstractmethod
    def read_sizes(self, keys: Hyperparameters) -> dict[str, Any]:
        """Its further `ImageSettings`."""

    @abstractmethod
    def with_positions(self, x: Activation) -> Activation: ...

    @abstractmethod
    def merged(self, x: Activation) -> Activation: ...

    def forward(self) -> list[Op]:
        pixels = self.given(0, 3 * self.patch**2)
        x = self.with_positions(self.apply(Project(x=pixels, linears=(self.patch_linear(),))))
        if self.theta:
            self.rotation = self.given(pixels.width, self.head_size)
        for index in range(self.depth):
            x = self.layer(x, f"v.blk.{index}", index)
        self.merged(x)
        return self.recorder.ops

    def patch_linear(self) -> Linear:
        kernels = self.patch_kernels()
        shape = self.width, 3 * self.patch**2
        matrix = self.file.derive(_PATCHES, shape, lambda: np.moveaxis(kernels(), 1, -1))
        return Linear(matrix, self.bias("v.patch_embd", self.width))

    def patch_kernels(self) -> Any:
        """What computes them, as [width, colour, y, x]."""
        self.file.required[_PATCHES] = (self.width, 3, self.patch, self.patch)
        return lambda: self.file.floats(_PATCHES)

    def layer(self, x: Activation, at: str, index: int) -> Activation:
        normed = self.layer_norm(x, f"{at}.ln1")
        q, k, v = self.recorder.add(Project(x=normed, linears=self.attention_linears(at)))
        mixed = self.attend(q, k, v, index, scale=self.head_size**-0.5)
        x = self.dense(mixed, f"{at}.attn_out", self.width, residual=x)
        hidden = self.dense(self.layer_norm(x, f"{at}.ln2"), f"{at}.ffn_up", self.ffn_width, gate="gelu")
        return self.dense(hidden, f"{at}.ffn_down", self.width, residual=x)

    def attention_linears(self, at: str) -> tuple[Linear, ...]:
        width, fused = self.width, f"{at}.attn_qkv"
        if not self.file.has(f"{fused}.weight"):
            return tuple(self.linear(f"{at}.attn_{part}", width, width) for part in "qkv")
        return tuple(
            Linear(
                self.file.need(f"{fused}.weight", 3 * width, width, part=f".{part}", rows=rows),
                self.file.need(f"{fused}.bias", 3 * width, part=f".{part}", rows=rows),
            )
            for part, rows in zip("qkv", np.arange(3 * width).reshape(3, -1), strict=True)
        )

    def attend(self, q: Activation, k: Activation, v: Activation, index: int, **fields: Any) -> Activation:
        fields |= {"rotation": self.rotation, "pairing": "halves", "head_size": self.head_size}
        return self.apply(Attend(q=q, k=k, v=v, layer=index, causal=False, **fields))

    def given(self, start: int, width: int) -> Activation:
        return self.apply(Given(out=unnumbered(width), start=start))

    def pooled(self, x: Activation, pooling: Any) -> Activation:
        return self.apply(Pool(x=x, pooling=pooling, group=self.merge**2))

    def layer_norm(self, x: Activation, name: str) -> Activation:
        bias = self.file.need(f"{name}.bias", x.width)
        return self.apply(AddNorm(x=x, norm=self.norm(name, x.width), residual=None, bias=bias))

    def norm(self, name: str, size: int, order: np.ndarray | None = None) -> Norm:
        return Norm(self.file.need(f"{name}.weight", size, rows=order), self.epsilon)

    def dense(
        self,
        x: Activation,
        name: str,
        width: int,
        gate: Gate | None = None,
        residual: Activation | None = None,
    ) -> Activation:
        linears = (self.linear(name, width, x.width),)
        return self.apply(Project(x=x, linears=linears, gate=gate, residual=residual))

    def linear(self, name: str, rows: int, columns: int) -> Linear:
        return Linear(self.file.need(f"{name}.weight", rows, columns), self.bias(name, rows))

    def bias(self, name: str, size: int) -> Weight | None:
        return self.file.need(f"{name}.bias", size) if self.file.has(f"{name}.bias") else None

    def apply(self, op: Op) -> Activation:
        (out,) = self.recorder.add(op)
        return out


class Siglip(Tower):
    """It takes square tiles of one size."""

    def read_sizes(self, keys: Hyperparameters) -> dict[str, Any]:
        tile = keys.integer("image_size", least=self.patch * self.merge, most=_MOST_PIXELS)
        if (side := tile // self.patch) % self.merge:
            keys.refuse(f"a side of {side} patches cannot be merged by {self.merge}")
        return {"tile": tile, "side": side, "most_rows": (side // self.merge) ** 2}

    def with_positions(self, x: Activation) -> Activation:
        table = self.file.need(_POSITIONS, self.settings["side"] ** 2, self.width)
        return self.apply(Embed(table=table, scale=1.0, residual=x))


class Idefics3(Siglip):
    decoders, output, usual_merge = ("llama",), "mm.model.fc.weight", 2

    def read_sizes(self, keys: Hyperparameters) -> dict[str, Any]:
        sizes = super().read_sizes(keys)
        return sizes | {"longest_edge": keys.integer("preproc_image_size", sizes["tile"], most=_MOST_PIXELS)}

    def merged(self, x: Activation) -> Activation:
        return self.dense(
            self.pooled(self.layer_norm(x, "v.post_ln"), "join"), "mm.model.fc", self.text_width
        )


class Gemma3(Siglip):
    decoders, output, usual_merge = ("gemma3",), "mm.input_projection.weight", 4

    def merged(self, x: Activation) -> Activation:
        x, file = self.pooled(self.layer_norm(x, "v.post_ln"), "mean"), self.file
        file.required[self.output] = self.width, self.text_width
        matrix = file.derive(self.output, (self.text_width, self.width), lambda: file.floats(self.output).T)
        return self.apply(
            Project(x=x, norm=self.norm("mm.soft_emb_norm", x.width), linears=(Linear(matrix),))
        )


class Qwen(Tower):
    decoders, output, usual_merge = ("qwen35", "qwen4"), "mm.2.weight", 2
    merge_key, theta = "spatial_merge_size", 1e4
    most_rows = 4096  # as in llama.cpp. Qwen allows four times as many, and attention's cost is their square

    def read_sizes(self, keys: Hyperparameters) -> dict[str, Any]:
        if keys.get("is_deepstack_layers"):
            keys.refuse("it has DeepStack layers, as Qwen3-VL's does")
        row = (self.patch * self.merge) ** 2  # pixels
        least = math.ceil(keys.integer("image_min_pixels", 256 * 256) / row)
        most = min(keys.integer("image_max_pixels", self.most_rows * row, least=row) // row, self.most_rows)
        side = math.isqrt((self.file.shape(_POSITIONS) or (1,))[0])
        return {"side": side, "least_rows": least, "most_rows": most, "interpolates": True}

    def patch_kernels(self) -> Any:
        """There is one for each of two frames, and an image is both."""
        file, second, patch = self.file, f"{_PATCHES}.1", self.patch
        if file.shape(_PATCHES) == (3 * self.width, 2, patch, patch):  # Ollama's
            file.required[_PATCHES] = file.shape(_PATCHES)
            return lambda: file.floats(_PATCHES).sum(1).reshape(self.width, 3, patch, patch)
        file.required |= dict.fromkeys([_PATCHES, second], (self.width, 3, patch, patch))
        return lambda: file.floats(_PATCHES) + file.floats(second)

    def with_positions(self, x: Activation) -> Activation:
        file, entries = self.file, self.settings["side"] ** 2
        file.required[_POSITIONS] = entries, self.width
        table = file.derive(_POSITIONS, (self.width, entries), lambda: file.floats(_POSITIONS).T)
        shares = self.given(3 * self.patch**2 + self.head_size, entries)
        return self.apply(Project(x=shares, linears=(Linear(table),), residual=x))

    def merged(self, x: Activation) -> Activation:
        x = self.pooled(self.layer_norm(x, "v.post_ln"), "join")
        return self.dense(self.dense(x, "mm.0", x.width, "exact_gelu"), "mm.2", self.text_width)


class Gemma4(Tower):
    decoders, output, usual_merge = ("gemma4",), "mm.input_projection.weight", 3
    theta = 100.0

    def read_sizes(self, keys: Hyperparameters) -> dict[str, Any]:
        row = (self.patch * self.merge) ** 2
        # A span that sees ahead must fit in one of the decoder's calls.
        most = min(keys.integer("image_max_pixels", 280 * row, least=row) // row, 280)
        self.table_rows = (0, *self.file.shape(_POSITIONS), 0, 0)[2] or self.merge
        return {"side": min(self.table_rows, most * self.merge), "most_rows": most}

    def with_positions(self, x: Activation) -> Activation:
        for axis, by in enumerate(("token", "segment")):
            rows = axis * self.table_rows + np.arange(self.settings["side"])
            table = self.file.need(_POSITIONS, 2, self.table_rows, self.width, part=f".{axis}", rows=rows)
            x = self.apply(Embed(table=table, scale=1.0, by=by, residual=x))  # type: ignore[arg-type]
        return x

    def layer(self, x: Activation, at: str, index: int) -> Activation:
        # Gemma turns each half of a head by itself, the first by the column. These are the usual halves.
        order = np.arange(self.head_size).reshape(4, -1)[[2, 0, 3, 1]].ravel()
        rows = (np.arange(0, self.width, self.head_size)[:, None] + order).ravel()
        normed = self.rms_norm(x, f"{at}.ln1")
        q, k, v = (
            self.clamped(normed, f"{at}.attn_{part}", self.width, None if part == "v" else rows)
            for part in "qkv"
        )
        norms = {f"{part}_norm": self.norm(f"{at}.attn_{part}_norm", self.head_size, order) for part in "qk"}
        mixed = self.attend(q, k, v, index, scale=1.0, v_epsilon=self.epsilon, **norms)
        x = self.rms_norm(self.clamped(mixed, f"{at}.attn_out", self.width), f"{at}.attn_post_norm", x)
        normed = self.rms_norm(x, f"{at}.ln2")
        gate, up = (self.clamped(normed, f"{at}.ffn_{part}", self.ffn_width) for part in ("gate", "up"))
        hidden = self.apply(Multiply(out=unnumbered(up.width), x=up, by=gate, gate="gelu"))
        return self.rms_norm(self.clamped(hidden, f"{at}.ffn_down", self.width), f"{at}.ffn_post_norm", x)

    def merged(self, x: Activation) -> Activation:
        """The mean is scaled by the root of the width, which before a norm only makes the epsilon smaller."""
        x, file, width, root = self.pooled(x, "mean"), self.file, self.width, math.sqrt(self.width)
        if file.has("v.std_scale"):
            file.required |= dict.fromkeys(["v.std_scale", "v.std_bias"], (width,))
            scale = file.derive("v.std_scale", (width, width), lambda: np.diag(file.floats("v.std_scale")))
            shift = file.derive(
                "v.std_bias",
                (1, width),
                lambda: file.floats("v.std_bias") * file.floats("v.std_scale") / -root,
            )
            x = self.apply(Project(x=x, linears=(Linear(scale, shift),)))
        norm = Norm(file.derive("ones", (1, width), lambda: np.ones(width)), self.epsilon / width)
        x = self.apply(AddNorm(x=x, norm=norm, residual=None))
        return self.clamped(x, "mm.input_projection", self.text_width)

    def rms_norm(self, x: Activation, name: str, residual: Activation | None = None) -> Activation:
        return self.apply(AddNorm(x=x, norm=self.norm(name, x.width), residual=residual))

    def clamped(self, x: Activation, name: str, width: int, rows: np.ndarray | None = None) -> Activation:
        """The smaller models bound what each matrix takes and gives."""
        linear = Linear(self.file.need(f"{name}.weight", width, x.width, rows=rows))
        return self.bounded(
            self.apply(Project(x=self.bounded(x, f"{name}.input"), linears=(linear,))), f"{name}.output"
        )

    def bounded(self, x: Activation, name: str) -> Activation:
        file, names, most = self.file, [f"{name}_min", f"{name}_max"], np.finfo(np.float32).max
        if not any(map(file.has, names)):
            return x
        file.required |= dict.fromkeys(names, (1,))
        bounds = file.derive(name, (1, 2), lambda: np.clip(list(map(file.floats, names)), -most, most))
        return self.apply(Clamp(x=x, bounds=bounds))


KINDS: dict[Kind, type[Tower]] = {
    "idefics3": Idefics3,
    "qwen3vl_merger": Qwen,
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
}
