"""Recurrent layers, drafts, several streams, n-grams, sparse attention and images, on hand-made steps."""

import numpy as np
import pytest

from tests.support import handmade_checks as checks
from tests.support.handmade import STEPS
from tests.support.vulkan import OnVulkan

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return OnVulkan(STEPS["hybrid-Q4_0"], tmp_path_factory.mktemp("hybrid"))


def test_a_few_rows_and_their_draft_against_float64(hybrid):
    calls, oracle, (*rows, last) = checks.Calls(hybrid), checks.Oracle(hybrid), checks.ROWS[:13]
    found = np.concatenate([calls.logits([row]) for row in rows])
    assert checks.row_errors(found, oracle.run(hybrid.step.ops, rows)).max() < 1e-4
    drafted = calls("draft_logits", [last])
    assert checks.row_errors(drafted, oracle.run(hybrid.step.draft, [last], drafted=0)).max() < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("check", [checks.check_logits, checks.check_streams, checks.check_drafts])
def test_against_float64(hybrid, check):
    check(hybrid, 1e-4)


@pytest.mark.thorough
def test_going_on_from_any_guess_gives_the_same_bits(hybrid):
    checks.check_rewinding(hybrid)


@pytest.mark.thorough
@pytest.mark.parametrize(("rows", "sampled"), [(2, False), (8, True)])
def test_rounds_give_the_plain_answer(hybrid, rows, sampled):
    checks.check_rounds(hybrid, rows, sampled)
    checks.check_that_rounds_refuse_a_gap(hybrid)


@pytest.mark.thorough
@pytest.mark.parametrize("type", ["F32", "F16", "Q8_0", "IQ4_NL"])
def test_each_type_of_table(type, tmp_path):
    checks.check_logits(OnVulkan(STEPS[f"table-{type}"], tmp_path), 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("cache_type", "tolerance"), [("f32", 1e-5), ("f16", 1e-3)])
def test_sparse_attention(tmp_path, cache_type, tolerance):
    checks.check_sparse(OnVulkan(STEPS[f"sparse-{cache_type}"], tmp_path), tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("pooling", ["join", "mean"])
def test_tower(tmp_path, pooling):
    checks.check_tower(OnVulkan(STEPS[f"tower-{pooling}"], tmp_path), 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("cache_type", "tolerance"), [("f32", 1e-4), ("f16", 1e-3)])
def test_rows_of_images(tmp_path, cache_type, tolerance):
    model = OnVulkan(STEPS[f"seeing-{cache_type}"], tmp_path)
    checks.check_rows_of_images(model, tolerance)
    checks.check_that_bad_details_are_refused(model)
