"""The fused ops, in plain torch. They are the oracle for every kernel, and what stock exports compile.

Each takes its op from `kilnlm_toolchain.ir.step` and a `Call` to read from, and works in its inputs' type.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_runtime.bundle.state import Detail
from kilnlm_toolchain.ir import step
from kilnlm_toolchain.ir.step import (
    CLAMPED_LIMIT,
    CLAMPED_SLOPE,
    L2_EPSILON,
    MATCH_FLOOR,
    Activation,
    Linear,
    Norm,
)
from kilnlm_toolchain.ir.tensors import Weight

INDEX_LINES = {"token": 0, "position": 2, "segment": 3}  # in `Call.rows`


class Call:
    """What ops read. `rows` is [token, slot, position][row], and `weight` gives a weight's values.

    An encoder's `rows` have a fourth line, of segments, and each of its texts has a slot.
    `states` has each `layer`'s, as [slot][position, for attention][its state_shape]. Ops update them.
    """

    given: Tensor | None = None  # floats: an encoder's for each row, or those that `details` name
    details: Tensor | None = None  # [row][`Detail`]
    drafted = 0  # how many rows of a draft came before these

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

    def looked_up(self, table: NGrams, indices: Tensor) -> Tensor:
        return self.weight(Weight(table.name, table.rows, table.columns, table.type))[indices]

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
        if isinstance(op, step.Attend | step.Index)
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
    if gate == "squared_relu":
        return x.relu() * x.relu()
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
    return [embedded(op, call, x)]


def embedded(op: step.Embed, call: Call, x: Tensor) -> Tensor:
    """From the table's scaled rows."""
    if op.given and call.details is not None and call.given is not None:
        named = call.details[:, Detail.GIVEN]
        x = call.given[named - 1].to(x.dtype).where(named[:, None] > 0, x)
    return call[op.residual] + x if op.residual else x


@definition.register
def given(op: step.Given, call: Call) -> list[Tensor]:
    assert call.given is not None
    return [call.given[:, op.start : op.start + op.out.width]]


@definition.register
def recent(op: step.Recent, call: Call) -> list[Tensor]:
    states, rows = call.states[op.layer], []
    for token, slot, position in call.rows.T.tolist():
        earlier = states[slot, :, 0].tolist() if position else [op.end] * (op.out.width - 1)
        rows.append([token, *earlier])
        kept = [op.end] * len(earlier) if token == op.end else rows[-1][:-1]
        states[slot, :, 0] = torch.tensor(kept)
    return [torch.tensor(rows, dtype=states.dtype)]


@definition.register
def look_up(op: step.LookUp, call: Call) -> list[Tensor]:
    indices = torch.tensor(op.table.indices(call[op.x].numpy()))
    return [call.looked_up(op.table, indices).flatten(1).to(call[op.x].dtype)]


@definition.register
def rotation(op: step.Rotation, call: Call) -> list[Tensor]:
    frequencies = call[op.frequencies]
    if op.long:
        long = (call.rows[0] >= op.long.mark).logical_or(call.rows[2] >= op.long.short_context)
        frequencies = call[op.long.frequencies].where(long[:, None], frequencies)
    positions = (call.rows[2] - call.drafted if op.anchored else call.rows[2])[:, None]
    if op.axes and call.details is not None:
        positions = positions + call.details[:, Detail.OFFSETS + call[op.axes].long()]
    angles = positions.to(frequencies.dtype) * frequencies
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
    present = op.q or op.k  # what an op lacks is not used, so anything can stand for it
    assert present
    q, k, v = (call[each or present].unflatten(1, (-1, op.head_size)) for each in (op.q, op.k, op.v))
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
    if op.k:
        call.states[op.layer] = cache = cache.index_put((slots, positions), entries.to(cache.dtype))
    else:
        positions = positions - call.drafted - 1
    own, places = slots * context + positions, torch.arange(count * context)
    seen = visible(own, positions, places, op.window)
    if op.ahead and call.details is not None:
        lead = places - own[:, None]
        seen = seen | ((lead > 0) & (lead <= call.details[:, Detail.AHEAD, None]))
    if op.chosen:
        blocks, finished = places % context // op.block, (positions[:, None] + 1) // op.block
        picked = torch.stack([torch.isin(blocks, each.long()) for each in call[op.chosen]])
        seen = seen & (picked | (blocks >= finished) | (finished <= op.chosen.width))
    return mix(op, call, q, cache.flatten(0, 1), seen)


@definition.register
def index(op: step.Index, call: Call) -> list[Tensor]:
    """Every row stores a key at its own position, and those at the ends of blocks count."""
    _, slots, positions = call.rows
    keys = rotate(call.normed(call[op.k], op.k_norm)[:, None], call[op.k_rotation], "halves")[:, 0]
    cache = call.states[op.layer]
    cache[slots, positions] = keys.to(cache.dtype)
    if not op.q:
        return []
    queries = call.normed(call[op.q].unflatten(1, (op.heads, -1)), op.q_norm)
    chosen = torch.zeros(len(keys), op.count, dtype=keys.dtype)
    for row, q in enumerate(rotate(queries, call[op.rotation], "halves")):
        if positions[row] >= op.dense_positions:
            finished = cache[slots[row], op.block - 1 : positions[row] + 1 : op.block].to(q.dtype)
            best = (q @ finished.T).relu().sum(0).argsort(descending=True, stable=True)
            chosen[row] = best[: op.count].sort().values
    return [chosen]


@definition.register
def attend(op: step.Attend, call: Call) -> list[Tensor]:
    if op.causal:
        return [store_and_mix(op, call, *queries_and_entries(op, call))][: len(op.widths)]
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
def inject(op: step.Inject, call: Call) -> list[Tensor]:
    x = call[op.x].repeat(1, op.width // op.x.width).unflatten(1, (op.count, -1))
    x = x * (op.scale * call[op.by].sigmoid())[..., None] if op.by else x
    x = x + call[op.residual].unflatten(1, (op.count, -1)) if op.residual else x
    normed = [unit_rms(x, op.norm.epsilon).flatten(1) * call[op.norm.weight]] if op.norm else []
    return [x.flatten(1), *normed]


@definition.register
def match(op: step.Match, call: Call) -> list[Tensor]:
    products = (call[op.x] * call[op.by]).unflatten(1, (op.out.width, -1))
    dots = products.sum(2) * products.shape[2] ** -0.5
    return [dots.abs().clamp(min=MATCH_FLOOR).sqrt() * dots.sign()]


@definition.register
def join(op: step.Join, call: Call) -> list[Tensor]:
    return [torch.cat([call[each.x][:, each.start : each.start + each.width] for each in op.slices], 1)]


@definition.register
def clamp(op: step.Clamp, call: Call) -> list[Tensor]:
    return [call[op.x].clamp(*call[op.bounds])]


@definition.register
def multiply(op: step.Multiply, call: Call) -> list[Tensor]:
    products = call[op.x][:, op.start : op.start + op.folds * op.out.width] * opened(op.gate, call[op.by])
    return [products.unflatten(1, (op.folds, -1)).sum(1) if op.folds > 1 else products]


@definition.register
def route(op: step.Route, call: Call) -> list[Tensor]:
    """By counting, since `topk` promises nothing about ties. The lowest number wins one."""
    scores = call[op.scores]
    shares = scores.sigmoid() if op.sigmoid else scores.softmax(-1)
    scores = shares + call[op.biases] if op.biases else scores
    numbers = torch.arange(scores.shape[1], device=scores.device)
    own, other = scores[..., None], scores[:, None]
    ahead = (other > own).logical_or((other == own).logical_and(numbers < numbers[:, None]))
    chosen = (ahead.int().sum(-1)[:, None] == numbers[: op.used, None]).to(
        scores.dtype
    )  # [row, rank, expert]
    shares = shares[:, None] * chosen
    if op.normalise:
        shares = shares / shares.sum((1, 2), keepdim=True)
    shares = shares * call[op.scales] if op.scales else shares
    return [torch.cat([(chosen * numbers).amax(-1), shares.sum(-1)], 1)]


@definition.register
def experts(op: step.Experts, call: Call) -> list[Tensor]:
    """Every expert is computed for every row, and those that the row did not choose get no weight."""
    x, down = call[op.x], op.linears[-1]
    matrices = call[down.matrix].to(x.dtype).unflatten(0, (-1, op.x.width))
    count, (numbers, shares) = len(matrices), call[op.routes][..., None].chunk(2, 1)
    weights = (shares * (numbers == torch.arange(count, dtype=x.dtype, device=x.device))).sum(1)
    hidden = gated(op.gate, *call.products(call.normed(x, op.norm), op.linears[:-1]))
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
        sums.append((window[:: op.dilation] * weights.view(op.taps, -1)).sum(0))
    return [opened(op.gate, torch.stack(sums) + (call[op.bias] if op.bias else 0))]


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
    return call.normed(read, op.norm).flatten(1) * opened(op.gate, call[op.gates])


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
def scan(op: step.Scan, call: Call) -> list[Tensor]:
    (heads, size, _), states, reads = op.state_shape, call.states[op.layer], []
    values, *others = call[op.qkv].split([op.gates.width, op.key_heads * size, op.key_heads * size], 1)
    keys, queries = (x.unflatten(1, (-1, size)).repeat_interleave(heads // op.key_heads, 1) for x in others)
    times = F.softplus(call[op.decays] + call[op.biases])[..., None]
    for slot, position, q, k, v, time in zip(
        *call.rows[1:].tolist(), queries, keys, values.unflatten(1, (heads, -1)), times, strict=True
    ):
        decay = (call[op.rates][:, None] * time).exp()
        state = states[slot].mul_(decay[..., None]) if position else states[slot].zero_()
        state.baddbmm_(k[..., None], (v * time)[:, None])
        reads.append((q[:, None] @ state)[:, 0] + call[op.skips][:, None] * v)
    groups = (torch.stack(reads).flatten(1) * F.silu(call[op.gates])).unflatten(1, (op.key_heads, -1))
    return [unit_rms(groups, op.norm.epsilon).flatten(1) * call[op.norm.weight]]


@definition.register
def pool(op: step.Pool, call: Call) -> list[Tensor]:
    if op.group:
        groups = call[op.x].unflatten(0, (-1, op.group))
        return [groups.flatten(1) if op.pooling == "join" else groups.mean(1)]
    texts = call[op.x].split(call.rows[1].unique_consecutive(return_counts=True)[1].tolist())
    kept = {"mean": slice(None), "cls": slice(1), "last": slice(-1, None)}[op.pooling]
    return [torch.stack([text[kept].mean(0) for text in texts])]


@definition.register
def head(op: step.Head, call: Call) -> list[Tensor]:
    return [capped(call.products(call.normed(call[op.x], op.norm), [op.linear])[0], op.cap)]
