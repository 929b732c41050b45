"""Rewinding, drafts, several streams, n-grams, sparse attention and images, on hand-made steps."""

import pytest

from tests.support import handmade_checks as checks
from tests.support.cuts import assert_any_cut_gives_the_same_bits
from tests.support.float64 import Compiled
from tests.support.handmade import STEPS, Source, tower

LARGE_HYBRID = pytest.param(("hybrid-Q4_0", "x86-64-v3"), marks=pytest.mark.large)


def compiled(name, folder, target="cpu"):
    return Compiled(STEPS[name], folder, target, source=Source)


@pytest.fixture(scope="module", params=[("hybrid-BF16", "cpu"), LARGE_HYBRID], ids="-".join)
def hybrid(request, tmp_path_factory):
    name, target = request.param
    return compiled(name, tmp_path_factory.mktemp("hybrid"), target)


def test_against_float64(hybrid):
    for check in (checks.check_logits, checks.check_streams, checks.check_drafts):
        check(hybrid, 1e-4)


def test_bits_follow_the_position_alone(hybrid):
    assert_any_cut_gives_the_same_bits(hybrid.engine, hybrid.step.context, rounds=3)


@pytest.mark.parametrize("threads", [1, 3])
def test_going_on_from_any_guess_gives_the_same_bits(hybrid, threads):
    checks.check_rewinding(hybrid, threads)


@pytest.mark.parametrize(("rows", "sampled", "threads"), [(2, False, 1), (4, True, 2), (8, True, 5)])
def test_rounds_give_the_plain_answer(hybrid, rows, sampled, threads):
    checks.check_rounds(hybrid, rows, sampled, threads)


def test_rounds_refuse_rows_that_do_not_follow_each_other(hybrid):
    checks.check_that_rounds_refuse_a_gap(hybrid)


@pytest.mark.large
@pytest.mark.parametrize("type", ["F32", "F16", "Q8_0", "IQ4_NL"])
def test_each_type_of_table(type, tmp_path):
    checks.check_logits(compiled(f"table-{type}", tmp_path), 1e-5)


@pytest.mark.large
@pytest.mark.parametrize(
    ("cache_type", "target", "tolerance"),
    [("f32", "cpu", 1e-5), ("f16", "cpu", 1e-3), ("q8_0", "x86-64-v3", 2e-2)],
)
def test_sparse_attention(cache_type, target, tolerance, tmp_path):
    model = compiled(f"sparse-{cache_type}", tmp_path, target)
    checks.check_sparse(model, tolerance)
    assert_any_cut_gives_the_same_bits(model.engine, model.step.context, rounds=3)


@pytest.mark.large
@pytest.mark.parametrize(("pooling", "target"), [("join", "cpu"), ("mean", "x86-64-v3")])
def test_tower(pooling, target, tmp_path):
    checks.check_tower(compiled(f"tower-{pooling}", tmp_path, target), 1e-5)


@pytest.mark.large
@pytest.mark.parametrize(("type", "target"), [("F16", "cpu"), ("BF16", "x86-64-v3")])
def test_tower_in_16_bit_integers(type, target, tmp_path):
    checks.check_tower(Compiled(tower("join", type), tmp_path, target, source=Source), 1e-3)


@pytest.mark.large
@pytest.mark.parametrize(("cache_type", "tolerance"), [("f32", 1e-4), ("f16", 1e-3)])
def test_rows_of_images(cache_type, tolerance, tmp_path):
    model = compiled(f"seeing-{cache_type}", tmp_path)
    checks.check_rows_of_images(model, tolerance)
    checks.check_that_bad_details_are_refused(model)
