"""The fused ops, in plain torch. They are the oracle for every kernel, and what stock exports compile.

Each takes its op from `kilnlm_toolchain.ir.step` and a `Call` to read from, and works in its inputs' type.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_toolchain.ir import step
from kilnlm_toolchain.ir.step import CLAMPED_LIMIT, CLAMPED_SLOPE, L2_EPSILON, Activation, Linear, Norm
from kilnlm_toolchain.ir.tensors import Weight

INDEX_LINES = {"token": 0, "position": 2, "segment": 3}  # in `Call.rows`


class Call:
    """What ops read. `rows` is [token, slot, position][row], and `weight` gives a weight's values.

    An encoder's `rows` have a fourth line, of segments, and each of its texts has a slot.
    `states` has each `layer`'s, as [slot][position, for attention][its state_shape]. Ops update them.
    """

    def __init__(self, rows: Tensor, weight: Callable[[Weight], Tensor], states: dict[int, Tensor]) -> None:
        self.rows, self.weight, self.states = rows, weight, states
        self.activations: Mapping[Activation, Tensor] = {}

    def run(self, op: step.Op, activations: Mapping[Activation, Tensor]) -> list[Tensor]:
        self.activations = activations
        return self.compute(op)

    def compute(self, op: step.Op) -> list[Tensor]:
        """A subclass may have its own way for some ops."""
        return definition(op, self)

    def __getitem__(self, value: Activation | Weight) -> Tensor:
        return self.activations[value] if isinstance(value, Activation) else self.weight(value)

    def normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return unit_rms(x, norm.epsilon) * self[norm.weight] if norm else x

    def products(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        return [
            F.linear(
                x, torch.atleast_2d(self[each.matrix].to(x.dtype)), self[each.bias] if each.bias else None
            )
            for each in linears
        ]


def new_states(
    ops: Sequence[step.Op], slots: int, context: int, dtype: torch.dtype, cache_dtype: torch.dtype
) -> dict[int, Tensor]:
    return {
        op.layer: torch.zeros(slots, context, *op.state_shape, dtype=cache_dtype)
        if isinstance(op, step.Attend)
        else torch.zeros(slots, *op.state_shape, dtype=dtype)
        for op in step.stateful(ops)
    }


@singledispatch
def definition(op: Any, call: Call) -> list[Tensor]:
    """The op's outputs."""
    raise NotImplementedError(type(op).__name__)


def unit_rms(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)


def opened(gate: str, x: Tensor) -> Tensor:
    if gate == "clamped":
        x = x.clamp(max=CLAMPED_LIMIT)
        return x * (x * CLAMPED_SLOPE).sigmoid()
    if gate in ("gelu", "exact_gelu"):
        return F.gelu(x, approximate="tanh" if gate == "gelu" else "none")
    if gate == "tanh":
        return x.tanh()
    return x if gate == "identity" else x.sigmoid() if gate == "sigmoid" else F.silu(x)


def gated(gate: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        return opened(gate, x)
    return opened(gate, x) * (up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1 if gate == "clamped" else up)


def capped(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


@definition.register
def embed(op: step.Embed, call: Call) -> list[Tensor]:
    table, ids = call[op.table], call.rows[INDEX_LINES[op.by]]
    tokens = ids.where(ids < op.table.rows, ids - op.table.rows)  # without LongRope's mark
    x = F.embedding(tokens, table).to(torch.promote_types(table.dtype, torch.float32)) * op.scale
    return [call[op.residual] + x if op.residual else x]


@definition.register
def rotation(op: step.Rotation, call: Call) -> list[Tensor]:
    frequencies = call[op.frequencies]
    if op.long:
        long = (call.rows[0] >= op.long.mark).logical_or(call.rows[2] >= op.long.short_context)
        frequencies = call[op.long.frequencies].where(long[:, None], frequencies)
    angles = call.rows[2].to(frequencies.dtype)[:, None] * frequencies
    return [torch.cat([angles.cos(), angles.sin()], -1) * op.magnitude]


@definition.register
def project(op: step.Project, call: Call) -> list[Tensor]:
    outs = call.products(call.normed(call[op.x], op.norm), op.linears)
    if op.gate:
        return [gated(op.gate, *outs)]
    return [call[op.residual] + outs[0]] if op.residual else outs


def rotate(heads: Tensor, rotation: Tensor, pairing: str) -> Tensor:
    """Turn the leading pairs of each of `heads`, which is [rows, heads, head_size]."""
    cos, sin = rotation[:, None].chunk(2, -1)
    turned, kept = heads[..., : rotation.shape[1]], heads[..., rotation.shape[1] :]
    a, b = turned.chunk(2, -1) if pairing == "halves" else turned.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -2 if pairing == "halves" else -1)
    return torch.cat([pairs.flatten(-2), kept], -1)


def queries_and_entries(op: step.Attend, call: Call) -> tuple[Tensor, Tensor]:
    """Queries as [rows, heads, size], and what the cache keeps as [rows, 2, kv_heads, size]."""
    q, k, v = (call[each].unflatten(1, (-1, op.head_size)) for each in (op.q, op.k, op.v))
    q, k = call.normed(q, op.q_norm), call.normed(k, op.k_norm)
    if op.rotation:
        q, k = (rotate(each, call[op.rotation], op.pairing) for each in (q, k))
    if op.growth:
        periods = call.rows[2].div(op.growth.period, rounding_mode="trunc").to(q.dtype)
        q = q * (1 + op.growth.rate * (1 + periods).log())[:, None, None]
    return q, torch.stack([k, v if op.v_epsilon is None else unit_rms(v, op.v_epsilon)], 1)


def visible(own: Tensor, positions: Tensor, places: Tensor, window: int) -> Tensor:
    """Which `places` each row sees from its `own`. A place is `slot * context + position`."""
    age = own[:, None] - places
    seen = (age >= 0).logical_and(age <= positions[:, None])
    return seen.logical_and(age < window) if window else seen


def mix(op: step.Attend, call: Call, q: Tensor, entries: Tensor, seen: Tensor) -> Tensor:
    """Each row is scored against every entry, and masked. That spares a copy of the cache for each row."""
    keys, values = entries.to(q.dtype).unbind(1)
    scores = torch.einsum("rhgd,phd->rhgp", q.unflatten(1, (keys.shape[1], -1)), keys) * op.scale
    scores = capped(scores, op.cap).masked_fill(~seen[:, None, None], -torch.inf)
    weights = scores.softmax(-1)
    if op.sinks:
        top = scores.amax(-1, keepdim=True)
        total = (scores - top).exp().sum(-1, keepdim=True)
        weights = weights * total / (total + (call[op.sinks].view(*scores.shape[1:3], 1) - top).exp())
    return torch.einsum("rhgp,phd->rhgd", weights, values).flatten(1)


def store_and_mix(op: step.Attend, call: Call, q: Tensor, entries: Tensor) -> Tensor:
    """A layer that shares another's keys and values stores the same again."""
    (_, slots, positions, *_), cache = call.rows, call.states[op.layer]
    count, context = cache.shape[:2]
    call.states[op.layer] = cache = cache.index_put((slots, positions), entries.to(cache.dtype))
    seen = visible(slots * context + positions, positions, torch.arange(count * context), op.window)
    return mix(op, call, q, cache.flatten(0, 1), seen)


@definition.register
def attend(op: step.Attend, call: Call) -> list[Tensor]:
    if op.causal:
        return [store_and_mix(op, call, *queries_and_entries(op, call))]
    slots, positions = call.rows[1:3]
    near = (positions[:, None] - positions).abs() < (op.window or torch.inf)
    return [mix(op, call, *queries_and_entries(op, call), near.logical_and(slots[:, None] == slots))]


@definition.register
def add_norm(op: step.AddNorm, call: Call) -> list[Tensor]:
    if op.bias:
        return [F.layer_norm(call[op.x], [op.x.width], call[op.norm.weight], call[op.bias], op.norm.epsilon)]
    x = call.normed(call[op.x].unflatten(1, (-1, op.norm.weight.columns)), op.norm).flatten(1)
    x = call[op.residual] + x if op.residual else x
    return [x * call[op.scale] if op.scale else x]


@definition.register
def multiply(op: step.Multiply, call: Call) -> list[Tensor]:
    return [call[op.x][:, op.start : op.start + op.out.width] * opened(op.gate, call[op.by])]


@definition.register
def route(op: step.Route, call: Call) -> list[Tensor]:
    """By counting, since `topk` promises nothing about ties. The lowest number wins one."""
    scores = call[op.scores]
    numbers = torch.arange(scores.shape[1], device=scores.device)
    own, other = scores[..., None], scores[:, None]
    ahead = (other > own).logical_or((other == own).logical_and(numbers < numbers[:, None]))
    chosen = (ahead.int().sum(-1)[:, None] == numbers[: op.used, None]).to(
        scores.dtype
    )  # [row, rank, expert]
    shares = scores.softmax(-1)[:, None] * chosen
    if op.normalise:
        shares = shares / shares.sum((1, 2), keepdim=True)
    shares = shares * call[op.scales] if op.scales else shares
    return [torch.cat([(chosen * numbers).amax(-1), shares.sum(-1)], 1)]


@definition.register
def experts(op: step.Experts, call: Call) -> list[Tensor]:
    """Every expert is computed for every row, and those that the row did not choose get no weight."""
    x, down = call[op.x], op.linears[2]
    matrices = call[down.matrix].to(x.dtype).unflatten(0, (-1, op.x.width))
    count, (numbers, shares) = len(matrices), call[op.routes][..., None].chunk(2, 1)
    weights = (shares * (numbers == torch.arange(count, dtype=x.dtype, device=x.device))).sum(1)
    hidden = gated(op.gate, *call.products(call.normed(x, op.norm), op.linears[:2]))
    outs = torch.einsum("reh,ewh->rew", hidden.unflatten(1, (count, -1)), matrices)
    outs = outs + call[down.bias].unflatten(0, (count, -1)) if down.bias else outs
    mixed = (outs * weights[..., None]).sum(1)
    return [call[op.residual] + mixed if op.residual else mixed]


@definition.register
def convolve(op: step.Convolve, call: Call) -> list[Tensor]:
    states, weights, sums = call.states[op.layer], call[op.weights], []
    for row, slot, position in zip(call[op.x], *call.rows[1:].tolist(), strict=True):
        window = torch.cat([states[slot] if position else torch.zeros_like(states[slot]), row[None]])
        states[slot] = window[1:]
        sums.append((window * weights.view(window.shape)).sum(0))
    return [opened(op.gate, torch.stack(sums))]


def delta_inputs(op: step.DeltaRule, call: Call) -> list[Tensor]:
    """Each head's query, key and value, the logarithm of its decay, and its strength."""
    heads, key_heads = op.decays.width, op.key_heads
    parts = call[op.qkv].unflatten(1, (2 * key_heads + heads, -1)).split([key_heads, key_heads, heads], 1)
    q, k = (
        torch.cat([x * torch.rsqrt((x * x).sum(-1, keepdim=True) + L2_EPSILON)] * (heads // key_heads), 1)
        for x in parts[:2]
    )
    logs = call[op.rates] * F.softplus(call[op.decays] + call[op.biases])
    return [q * q.shape[2] ** -0.5, k, parts[2], logs, call[op.strengths].sigmoid()]


def delta_output(op: step.DeltaRule, call: Call, read: Tensor) -> Tensor:
    return call.normed(read, op.norm).flatten(1) * F.silu(call[op.gates])


@definition.register
def delta_rule(op: step.DeltaRule, call: Call) -> list[Tensor]:
    """A head's state is [key elements, value elements]."""
    states, reads = call.states[op.layer], []
    for slot, position, q, k, v, log, strength in zip(
        *call.rows[1:].tolist(), *delta_inputs(op, call), strict=True
    ):
        state = states[slot].mul_(log.exp()[:, None, None]) if position else states[slot].zero_()
        state.baddbmm_(k[..., None], (v[:, None] - k[:, None] @ state) * strength[:, None, None])
        reads.append((q[:, None] @ state)[:, 0])
    return [delta_output(op, call, torch.stack(reads))]


@definition.register
def pool(op: step.Pool, call: Call) -> list[Tensor]:
    texts = call[op.x].split(call.rows[1].unique_consecutive(return_counts=True)[1].tolist())
    kept = {"mean": slice(None), "cls": slice(1), "last": slice(-1, None)}[op.pooling]
    return [torch.stack([text[kept].mean(0) for text in texts])]


@definition.register
def head(op: step.Head, call: Call) -> list[Tensor]:
    return [capped(call.products(call.normed(call[op.x], op.norm), [op.linear])[0], op.cap)]
