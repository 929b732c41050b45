"""The fused ops, in plain torch. They are the oracle for every kernel, and what stock exports compile.

Each works in the type of its inputs. `kilnlm_toolchain.step` has the matching records.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


def embed(tokens: Tensor, table: Tensor, scale: float) -> Tensor:
    return F.embedding(tokens, table).to(torch.promote_types(table.dtype, torch.float32)) * scale


def rotation(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    angles = positions.to(frequencies.dtype)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * magnitude


def project(
    x: Tensor,
    norm: Tensor | None,
    epsilon: float,
    matrices: list[Tensor],
    biases: list[Tensor | None],
    gate: str | None,
    residual: Tensor | None,
) -> list[Tensor]:
    x = rms_norm(x, norm, epsilon)
    outs = [F.linear(x, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]
    if gate is not None:
        opened = F.silu(outs[0]) if gate == "silu" else F.gelu(outs[0], approximate="tanh")
        return [opened * outs[1]]
    return outs if residual is None else [residual + outs[0]]


def rotate(heads: Tensor, rotation: Tensor | None, pairing: str) -> Tensor:
    """Turn the leading pairs of each of `heads`, which is [rows, heads, head_size]."""
    if rotation is None:
        return heads
    cos, sin = rotation[:, None].chunk(2, -1)
    turned, kept = heads[..., : rotation.shape[1]], heads[..., rotation.shape[1] :]
    a, b = turned.chunk(2, -1) if pairing == "halves" else turned.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -2 if pairing == "halves" else -1)
    return torch.cat([pairs.flatten(-2), kept], -1)


def queries_and_entries(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    size: int,
    rotation: Tensor | None,
    pairing: str,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Queries as [rows, heads, size], and what the cache keeps as [rows, 2, kv_heads, size]."""
    q = rotate(rms_norm(q.unflatten(1, (-1, size)), q_norm, epsilon), rotation, pairing)
    k = rotate(rms_norm(k.unflatten(1, (-1, size)), k_norm, epsilon), rotation, pairing)
    return q, torch.stack([k, v.unflatten(1, (-1, size))], 1)


def visible(own: Tensor, positions: Tensor, places: Tensor, window: int) -> Tensor:
    """Which `places` each row sees from its `own`. A place is `slot * context + position`."""
    age = own[:, None] - places
    seen = (age >= 0).logical_and(age <= positions[:, None])
    return seen.logical_and(age < window) if window else seen


def mix(q: Tensor, entries: Tensor, seen: Tensor, scale: float) -> Tensor:
    """Each row is scored against every entry, and masked. That spares a copy of the cache for each row."""
    keys, values = entries.to(q.dtype).unbind(1)
    scores = torch.einsum("rhgd,phd->rhgp", q.unflatten(1, (keys.shape[1], -1)), keys) * scale
    weights = scores.masked_fill(~seen[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("rhgp,phd->rhgd", weights, values).flatten(1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    positions: Tensor,
    cache: Tensor,
    size: int,
    rotation: Tensor | None,
    pairing: str,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    epsilon: float,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Return the mixed values and the layer's new cache, which is [slots, context, 2, kv_heads, size]."""
    count, context = cache.shape[:2]
    q, entries = queries_and_entries(q, k, v, size, rotation, pairing, q_norm, k_norm, epsilon)
    cache = cache.index_put((slots, positions), entries.to(cache.dtype))
    places = torch.arange(count * context, device=q.device)
    seen = visible(slots * context + positions, positions, places, window)
    return mix(q, cache.flatten(0, 1), seen, scale), cache


def add_norm(x: Tensor, norm: Tensor, epsilon: float, residual: Tensor) -> Tensor:
    return residual + rms_norm(x, norm, epsilon)


def head(x: Tensor, norm: Tensor, epsilon: float, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(rms_norm(x, norm, epsilon), matrix, bias)
