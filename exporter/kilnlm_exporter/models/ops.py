"""The fused ops, in plain torch. They are the oracle for every kernel, and what stock exports compile.

Each works in the type of its inputs. `kilnlm_toolchain.ir.step` has the matching records.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_toolchain.ir.step import CLAMPED_LIMIT, CLAMPED_SLOPE, L2_EPSILON


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


def opened(gate: str, x: Tensor) -> Tensor:
    if gate == "clamped":
        x = x.clamp(max=CLAMPED_LIMIT)
        return x * (x * CLAMPED_SLOPE).sigmoid()
    if gate == "gelu":
        return F.gelu(x, approximate="tanh")
    return x if gate == "identity" else x.sigmoid() if gate == "sigmoid" else F.silu(x)


def gated(gate: str, x: Tensor, up: Tensor) -> Tensor:
    return opened(gate, x) * (up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1 if gate == "clamped" else up)


def capped(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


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
    outs = [
        F.linear(x, torch.atleast_2d(matrix), bias) for matrix, bias in zip(matrices, biases, strict=True)
    ]
    if gate is not None:
        return [gated(gate, *outs)]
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
    v_norm: bool,
) -> tuple[Tensor, Tensor]:
    """Queries as [rows, heads, size], and what the cache keeps as [rows, 2, kv_heads, size]."""
    q = rotate(rms_norm(q.unflatten(1, (-1, size)), q_norm, epsilon), rotation, pairing)
    k = rotate(rms_norm(k.unflatten(1, (-1, size)), k_norm, epsilon), rotation, pairing)
    v = v.unflatten(1, (-1, size))
    return q, torch.stack([k, rms_norm(v, v.new_ones(size) if v_norm else None, epsilon)], 1)


def visible(own: Tensor, positions: Tensor, places: Tensor, window: int) -> Tensor:
    """Which `places` each row sees from its `own`. A place is `slot * context + position`."""
    age = own[:, None] - places
    seen = (age >= 0).logical_and(age <= positions[:, None])
    return seen.logical_and(age < window) if window else seen


def mix(q: Tensor, entries: Tensor, seen: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
    """Each row is scored against every entry, and masked. That spares a copy of the cache for each row."""
    keys, values = entries.to(q.dtype).unbind(1)
    scores = torch.einsum("rhgd,phd->rhgp", q.unflatten(1, (keys.shape[1], -1)), keys) * scale
    scores = capped(scores, cap).masked_fill(~seen[:, None, None], -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        top = scores.amax(-1, keepdim=True)
        total = (scores - top).exp().sum(-1, keepdim=True)
        weights = weights * total / (total + (sinks.view(*scores.shape[1:3], 1) - top).exp())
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
    cap: float,
    sinks: Tensor | None,
    v_norm: bool,
) -> tuple[Tensor, Tensor]:
    """Return the mixed values and the layer's new cache, which is [slots, context, 2, kv_heads, size].

    A layer that shares another's keys and values is given those, and its cache. It stores the same again.
    """
    count, context = cache.shape[:2]
    q, entries = queries_and_entries(q, k, v, size, rotation, pairing, q_norm, k_norm, epsilon, v_norm)
    cache = cache.index_put((slots, positions), entries.to(cache.dtype))
    places = torch.arange(count * context, device=q.device)
    seen = visible(slots * context + positions, positions, places, window)
    return mix(q, cache.flatten(0, 1), seen, scale, cap, sinks), cache


def add_norm(
    x: Tensor, norm: Tensor, epsilon: float, residual: Tensor | None, scale: Tensor | None
) -> Tensor:
    x = rms_norm(x.unflatten(1, (-1, norm.shape[0])), norm, epsilon).flatten(1)
    x = x if residual is None else residual + x
    return x if scale is None else x * scale


def multiply(x: Tensor, start: int, width: int, by: Tensor, gate: str) -> Tensor:
    return x[:, start : start + width] * opened(gate, by)


def route(scores: Tensor, used: int, normalise: bool, scales: Tensor | None) -> Tensor:
    """By counting, since `topk` promises nothing about ties. The lowest number wins one."""
    numbers, own, other = (
        torch.arange(scores.shape[1], device=scores.device),
        scores[..., None],
        scores[:, None],
    )
    ahead = (other > own).logical_or((other == own).logical_and(numbers < numbers[:, None]))
    chosen = (ahead.int().sum(-1)[:, None] == numbers[:used, None]).to(scores.dtype)  # [row, rank, expert]
    shares = scores.softmax(-1)[:, None] * chosen
    if normalise:
        shares = shares / shares.sum((1, 2), keepdim=True)
    shares = shares if scales is None else shares * scales
    return torch.cat([(chosen * numbers).amax(-1), shares.sum(-1)], 1)


def experts(
    x: Tensor,
    norm: Tensor,
    epsilon: float,
    routes: Tensor,
    matrices: list[Tensor],
    biases: list[Tensor | None],
    gate: str,
    residual: Tensor | None,
) -> Tensor:
    """Every expert is computed for every row, and those that the row did not choose get no weight."""
    count = matrices[2].shape[0] // x.shape[1]
    numbers, shares = routes[..., None].chunk(2, 1)
    weights = (shares * (numbers == torch.arange(count, dtype=x.dtype, device=x.device))).sum(1)
    (hidden,) = project(x, norm, epsilon, matrices[:2], biases[:2], gate, None)
    outs = torch.einsum(
        "reh,ewh->rew", hidden.unflatten(1, (count, -1)), matrices[2].unflatten(0, (count, -1))
    )
    outs = outs if biases[2] is None else outs + biases[2].unflatten(0, (count, -1))
    mixed = (outs * weights[..., None]).sum(1)
    return mixed if residual is None else residual + mixed


def convolve(
    x: Tensor, weights: Tensor, gate: str, slots: Tensor, positions: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """Also returns the new `states`, which are [slots, taps - 1, channels]."""
    states, sums = states.clone(), []
    for row, slot, position in zip(x, slots.tolist(), positions.tolist(), strict=True):
        window = torch.cat([states[slot] if position else torch.zeros_like(states[slot]), row[None]])
        states[slot] = window[1:]
        sums.append((window * weights.view(window.shape)).sum(0))
    return opened(gate, torch.stack(sums)), states


def delta_inputs(
    qkv: Tensor, decays: Tensor, strengths: Tensor, rates: Tensor, biases: Tensor, key_heads: int
) -> list[Tensor]:
    """Each head's query, key and value, the logarithm of its decay, and its strength."""
    heads = decays.shape[1]
    parts = qkv.unflatten(1, (2 * key_heads + heads, -1)).split([key_heads, key_heads, heads], 1)
    q, k = (
        torch.cat([x * torch.rsqrt((x * x).sum(-1, keepdim=True) + L2_EPSILON)] * (heads // key_heads), 1)
        for x in parts[:2]
    )
    return [q * q.shape[2] ** -0.5, k, parts[2], rates * F.softplus(decays + biases), strengths.sigmoid()]


def delta_output(read: Tensor, gates: Tensor, norm: Tensor, epsilon: float) -> Tensor:
    return rms_norm(read, norm, epsilon).flatten(1) * F.silu(gates)


def delta_rule(
    qkv: Tensor,
    decays: Tensor,
    strengths: Tensor,
    gates: Tensor,
    rates: Tensor,
    biases: Tensor,
    norm: Tensor,
    epsilon: float,
    slots: Tensor,
    positions: Tensor,
    states: Tensor,
) -> tuple[Tensor, Tensor]:
    """Also returns the new `states`, which are [slots, heads, key elements, value elements]."""
    states, reads, key_heads = states.clone(), [], (qkv.shape[1] - gates.shape[1]) // (2 * norm.shape[0])
    inputs = delta_inputs(qkv, decays, strengths, rates, biases, key_heads)
    for slot, position, q, k, v, log, strength in zip(
        slots.tolist(), positions.tolist(), *inputs, strict=True
    ):
        state = states[slot].mul_(log.exp()[:, None, None]) if position else states[slot].zero_()
        state.baddbmm_(k[..., None], (v[:, None] - k[:, None] @ state) * strength[:, None, None])
        reads.append((q[:, None] @ state)[:, 0])
    return delta_output(torch.stack(reads), gates, norm, epsilon), states


def head(x: Tensor, norm: Tensor, epsilon: float, matrix: Tensor, bias: Tensor | None, cap: float) -> Tensor:
    return capped(F.linear(rms_norm(x, norm, epsilon), matrix, bias), cap)
