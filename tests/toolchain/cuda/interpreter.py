"""Run the CUDA task table on the CPU, reading weights and activations only through its offsets."""

import ml_dtypes
import numpy as np
import torch

from kilnlm_toolchain.cuda.formats import FORMATS, SPAN, TILE, packed_size, spans, tiles
from kilnlm_toolchain.cuda.table import activation_bytes
from kilnlm_toolchain.step import Activation, Embed, Head, Norm, Rotation, linears, outputs, parts
from tests.support.plain_steps import PlainSteps

# Where each element of a span is held, in the letters of formats.cuh; e is its place in its pair.
R, G, H, T, F, J, E = np.indices((2, 8, 2, 4, 2, 2, 2)).reshape(7, TILE, SPAN)
LANE, PAIR, BYTE = 4 * G + T, 8 * H + 4 * F + 2 * J + R, J + 2 * E


def lane_word(index):
    return (index // 4 * 32 + LANE) * 4 + index % 4


def unpack_spans(data, type):
    """[span, bytes] to [span, TILE, SPAN], as formats.cuh describes it."""
    if type == "F32":
        return data.view(np.float32)[:, lane_word(2 * PAIR + E)]
    if type in ("F16", "BF16"):
        return data.view(np.float16 if type == "F16" else ml_dtypes.bfloat16)[:, 2 * lane_word(PAIR) + E]
    if type == "Q8_0":
        codes, scales = data[:, 4 * lane_word(4 * H + 2 * F + R) + BYTE].astype(np.float32), data[:, 1024:]
    else:
        upper = int(type[1]) - 4
        field = (4 * H + 2 * F + R) * upper
        high = data[:, 512 + 4 * (LANE * upper + field // 8) + BYTE] >> field % 8 & 2**upper - 1
        low = data[:, 4 * lane_word(2 * F + R) + BYTE] >> 4 * H & 15
        codes, scales = (16 * high + low).astype(np.float32), data[:, 512 + 128 * upper :]
    halves, record = scales.copy().view(np.float16).astype(np.float32), 2 * G + R
    if type == "Q4_K":
        scale, minimum = (halves[:, 4 * record + n] * scales[:, 8 * record + 4 + 2 * n + H] for n in (0, 1))
        return codes * scale + minimum
    if type == "Q6_K":
        steps = scales[:, 4 * record + T // 2 + 2 * H].astype(np.float32) - 128
        return (codes - 32) * (steps * halves[:, 32 + record])
    return (codes - 2 ** (int(type[1]) - 1)) * halves[:, 2 * record + H]


def unpack(data, matrix):
    with np.errstate(invalid="ignore"):  # bytes that are no halves are read as such too, and not used
        values = unpack_spans(data.reshape(-1, FORMATS[matrix.type].span_bytes), matrix.type)
    whole = values.reshape(tiles(matrix.rows), -1, TILE, SPAN).transpose(0, 2, 1, 3)
    return whole.reshape(-1, spans(matrix.columns) * SPAN)[: matrix.rows, : matrix.columns].astype(np.float64)


class Interpreter:
    def __init__(self, step, table, weights, slots):
        self._table, self._weights, self._plain = table, weights, PlainSteps(step, slots)
        self._memory = np.full(table.activation_bytes // 4, np.nan, np.float32)

    def logits(self, rows):
        """Ops between two waits may run in any order, so this takes them backwards."""
        phases = [[]]
        for record in self._table.records:
            phases += [[]] * record.waits
            phases[-1].insert(0, record)
        return [self._run(record, rows) for phase in phases for record in phase][-1].numpy()

    def _run(self, record, rows):
        op = record.op
        residual = getattr(op, "residual", None)
        operands = [value for value in parts(op, Activation) if value not in (*outputs(op), residual)]
        places = dict(zip(operands, [at for at in record.reads if at is not None], strict=True))
        places |= {residual: record.writes[0]} if residual else {}
        results = self._plain.run(
            op, rows, lambda value: self._view(places[value], value, len(rows)), self._weights_of(record).get
        )
        if not isinstance(op, Head):
            for at, value, result in zip(record.writes, outputs(op), results, strict=True):
                self._view(at, value, len(rows))[:] = result.numpy()
        return results[0]

    def _view(self, at, value, rows):
        return self._memory[at // 4 :][: activation_bytes(value, rows) // 4].reshape(rows, -1)[
            :, : value.width
        ]

    def _weights_of(self, record):
        op = record.op
        matrices = [op.table] if isinstance(op, Embed) else [linear.matrix for linear in linears(op)]
        vectors = [op.frequencies] if isinstance(op, Rotation) else [norm.weight for norm in parts(op, Norm)]
        vectors += [linear.bias for linear in linears(op) if linear.bias]
        found = {
            matrix: unpack(self._weights[at:][: packed_size(matrix)], matrix)
            for matrix, at in zip(matrices, record.matrices, strict=True)
        }
        for vector, at in zip(
            vectors, [at for at in record.vectors + record.biases if at is not None], strict=True
        ):
            found[vector] = self._weights[at:][: vector.size].view(np.float32)
        return {tensor: torch.tensor(values, dtype=torch.float64) for tensor, values in found.items()}
