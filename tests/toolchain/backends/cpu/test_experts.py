"""Routing and experts, in mixed formats, with groups from one row to more than a tile."""

import pytest

from kilnlm_toolchain.ir.step import Experts, Linear, Route
from tests.support.cuts import assert_any_cut_gives_the_same_bits
from tests.support.float64 import Compiled
from tests.support.pieces import TOKENS, check_each_piece, start


def add_experts(builder, count, used, hidden, types, gate, bias=False, normalise=True):
    (scores,) = builder.project(builder.stream, [(count, "F32")], norm=True)
    routes = builder.value(2 * used)
    builder.ops.append(
        Route(
            out=routes,
            scores=scores,
            normalise=normalise,
            scales=None if normalise else builder.tensor(1, count),
        )
    )
    shapes = [(hidden, builder.width)] * 2 + [(builder.width, hidden)]
    linears = tuple(
        Linear(builder.tensor(count * rows, columns, type), builder.tensor(1, count * rows) if bias else None)
        for (rows, columns), type in zip(shapes, types, strict=True)
    )
    x, builder.stream = builder.stream, builder.value(builder.width)
    builder.ops.append(
        Experts(
            out=builder.stream,
            x=x,
            norm=builder.norm(builder.width),
            routes=routes,
            linears=linears,
            gate=gate,
            residual=x,
        )
    )


@pytest.fixture(scope="module", params=["cpu", "x86-64-v3"])
def mixtures(request, tmp_path_factory):
    builder = start(256)
    add_experts(builder, 3, 2, 1056, ("Q8_0", "F16", "MXFP4"), "silu")  # more than a band of panels
    add_experts(builder, 37, 5, 45, ("F16", "F16", "F16"), "clamped", bias=True, normalise=False)
    add_experts(builder, 4, 2, 256, ("Q4_K", "Q6_K", "Q4_K"), "silu")
    return Compiled(builder.finish(context=len(TOKENS)), tmp_path_factory.mktemp("experts"), request.param)


@pytest.mark.parametrize(("rows", "threads"), [(1, 1), (1, 5), (2, 2), (9, 3), (140, 2)])
def test_against_float64(mixtures, rows, threads):
    # A hidden value that lies halfway between two of its 8-bit steps may round either way.
    check_each_piece(mixtures, rows, threads, typical=2e-5, worst=5e-3)


def test_a_row_does_not_depend_on_the_others_or_on_the_threads(mixtures):
    assert_any_cut_gives_the_same_bits(mixtures.engine, len(TOKENS))
