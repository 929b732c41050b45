"""The launches of each op."""

from dataclasses import replace
from enum import IntFlag

from kilnlm_runtime.bundle import abi
from kilnlm_toolchain.backends.vulkan import formats, projections
from kilnlm_toolchain.backends.vulkan.launch import THREADS, Address, Base, Launch, on_matrices
from kilnlm_toolchain.backends.vulkan.places import TURN, Mode, Places
from kilnlm_toolchain.backends.vulkan.traits import PAGING
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.paging import cached_bytes
from kilnlm_toolchain.ir.tensors import Weight

_SPLITS = 32  # the most workgroups that share out the positions of a row and head
_GROUP_HEADS, _GROUP_FLOATS = 8, 2048  # the most queries in a workgroup
_FLASH_LINES, _FLASH_HEADS, _FLASH_HEAD_SIZE = 64, 16, 256  # of a workgroup in flash.comp
_SCORING_GROUPS = 32


class Phase(IntFlag):
    """A row may need what the call's other rows store. So only a single row does both in one launch."""

    STORES = 1
    COMPUTES = 2


def launches(op: ir.Op, places: Places, mode: Mode) -> list[Launch]:
    match op:
        case ir.Project():
            return projections.project(op, places, mode)
        case ir.Experts():
            return projections.experts(op, places, mode)
        case ir.Head():
            return projections.head(op, places, mode)
        case ir.LookUp():
            return _look_up(op, places)
    fields = places.fields(op)
    match op:
        case ir.Attend():
            return _attend(op, fields, places, mode)
        case ir.Index():
            return _index(op, fields | places.layer(op.layer), places, mode)
        case ir.Route():
            return [Launch("route", fields)]
        case ir.AddNorm():
            return [_runs(fields, op.x.width, op.norm.weight.columns)]
        case ir.Inject():
            return [_runs(fields, op.width, op.width // op.count)]
        case ir.Match():
            return [_runs(fields, op.x.width, op.x.width // op.out.width)]
        case ir.DeltaRule() | ir.Scan():
            heads, keys, values = op.state_shape
            sizes = {"KEYS": keys, "VALUES": values, "KEY_HEADS": op.key_heads, "norm_weight": None}
            scan = Launch("recurrent", fields | sizes | places.layer(op.layer), heads, -(-values // 32))
            return [
                scan,
                _runs(
                    fields, op.out.width, op.out.width // (op.key_heads if isinstance(op, ir.Scan) else heads)
                ),
            ]
        case ir.Convolve() | ir.Recent():
            reach, width = op.state_shape
            fields |= places.layer(op.layer) | {"RING": reach + PAGING.rewind, "RING_WIDTH": width}
            phases = [Phase.COMPUTES | Phase.STORES] if mode.rows == 1 else [Phase.COMPUTES, Phase.STORES]
            return [_elements(fields | {"phase": phase}, op.out.width) for phase in phases]
    return [_elements(fields, op.out.width, *([op.table.type] if isinstance(op, ir.Embed) else []))]


def report(value: ir.Activation, norm: ir.Norm | None, places: Places) -> Launch:
    """Copies the wanted rows to the call's output."""
    fields = {"OP_REPORT": 1, "IN_TAIL": 1, **places.fields(value, "x")}
    return _runs(fields | (places.fields(norm, "norm") if norm else {}), value.width, value.width)


def _runs(fields: dict[str, object], width: int, size: int) -> Launch:
    return Launch("runs", fields | {"SIZE": size}, width // size)


def _elements(fields: dict[str, object], width: int, *types: str) -> Launch:
    return Launch("elements", fields | formats.declarations(list(types)), -(-width // THREADS))


def _look_up(op: ir.LookUp, places: Places) -> list[Launch]:
    """The host answers between the two."""
    table, mailbox = op.table, {"mailbox": Address(Base.MAILBOX)}
    asking = {"OP_ASK": 1, "TOKENS_AT": abi.Mailbox.TOKENS, **mailbox, **places.fields(op.x, "x")}
    taking = {"OP_LOOKUP": 1, "TABLE_TYPE": table.type, **mailbox, **places.fields(op.out, "y")}
    taking["ROWS_AT"] = abi.mailbox_rows_at(places.chunk, op.x.width)
    taking["BYTES_OF_32"] = Weight(table.name, 1, 32, table.type).row_bytes
    return [_runs(asking, op.x.width, op.x.width), _elements(taking, op.out.width, table.type)]


def _padded(size: int) -> int:
    return size + -size % PAGING.head_multiple


def _largest_factor(number: int, most: int) -> int:
    return max(factor for factor in range(1, most + 1) if number % factor == 0)


def _suits_flash(op: ir.Attend, step: ir.Step) -> bool:
    """A cache that was left in F32 keeps its precision."""
    return step.cache_type == "f16" and not op.chosen and op.head_size in range(4, _FLASH_HEAD_SIZE + 1, 4)


def _attend(op: ir.Attend, fields: dict[str, object], places: Places, mode: Mode) -> list[Launch]:
    step, padded, sharing = places.step, _padded(op.head_size), op.heads // op.kv_heads
    group = _largest_factor(sharing, min(_GROUP_HEADS, _GROUP_FLOATS // padded))
    epsilons = [*(norm and norm.epsilon for norm in (op.q_norm, op.k_norm)), op.v_epsilon]
    fields |= {f"{name}_EPSILON": -1 if x is None else x for name, x in zip("QKV", epsilons, strict=True)}
    fields |= {"HEADS": op.heads, "KV_HEADS": op.kv_heads, "GROUP": group, "PADDED": padded}
    fields |= {
        "HALVES": op.pairing == "halves",
        "PARTS": min(1 << (2 * THREADS // padded).bit_length() - 1, 16),
    }
    if step.encodes:
        fields["entries"] = places.area(
            "entries", cached_bytes(2 * op.kv_heads * padded, step.cache_type) // 4
        )
    else:
        fields |= places.layer(op.layer)
    if op.q and not mode.prompt:
        splits = places.area("splits", op.heads * _SPLITS * (op.head_size + 2), in_all=TURN)
        fields |= {"splits": splits, "arrivals": places.arrivals, "SPLITS": _SPLITS}
    stores = Phase.STORES if op.k and (step.encodes or not op.shared) else Phase(0)
    storing = Launch("attend", fields | {"phase": stores}, op.heads // group)
    if not op.q:
        return [storing]
    if mode.matrices and _suits_flash(op, step):
        fields |= {"phase": stores, "readied": places.area("readied", op.heads * padded // 2)}
        size, subgroup = mode.matrices
        group = _largest_factor(sharing, _FLASH_HEADS)
        flash = fields | on_matrices(mode.matrices, _FLASH_LINES // size * subgroup)
        return [replace(storing, given=fields), Launch("flash", flash | {"GROUP": group}, op.heads // group)]
    computing = replace(storing, given=fields | {"phase": Phase.COMPUTES | (stores if mode.rows == 1 else 0)})
    before = [storing] if stores and mode.rows > 1 else []
    if mode.prompt:
        return [*before, computing]
    count = min(_SPLITS, -(-min(op.window or step.context, step.context) // 64))
    return [*before, *(replace(computing, z=count, rows=rows) for rows in projections.turns(places, mode))]


def _index(op: ir.Index, fields: dict[str, object], places: Places, mode: Mode) -> list[Launch]:
    fields |= {"HEADS": op.heads, "PADDED": _padded(op.k.width)}
    if not op.q:
        return [Launch("index", fields | {"STAGE_HEADS": 1})]
    blocks = places.step.context // op.block + 1
    fields["queries"] = places.area("queries", op.heads * _padded(op.k.width))
    fields["scores"] = places.area("scores", blocks, in_all=TURN)
    found = [Launch("index", fields | {"STAGE_HEADS": 1}, op.heads + 1)]
    for rows in projections.turns(places, mode):
        groups = min(-(-blocks // THREADS), _SCORING_GROUPS)
        found += [
            Launch("index", fields | {"STAGE_SCORES": 1}, groups, rows=rows),
            Launch("index", fields, rows=rows),
        ]
    return found
