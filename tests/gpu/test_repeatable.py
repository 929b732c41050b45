"""The same work, cut in random ways, gives the same bits."""

import random

import pytest

import kilnlm
from kilnlm_runtime.bundle.abi import Arithmetic
from kilnlm_runtime.engine.engine import sequence_rows
from tests.support import families
from tests.support.disturbed_jobs import check_drafts_without_a_seed, check_seeded_jobs
from tests.support.gpu_cases import EVERY_CASE

SLOTS = 12


def in_random_calls(engine, texts, rng):
    """Each text's logits, from calls that mix its rows with others', in any slots."""
    slots = rng.sample(range(SLOTS), len(texts))
    left, found = [sequence_rows(text, slot) for text, slot in zip(texts, slots, strict=True)], {}
    while left := [rows for rows in left if rows]:
        call, most = [], rng.choice([1, 1, 3, 3, 9, 40, 300])
        for rows in rng.sample(left, min(rng.choice([1, 1, 2, 5, SLOTS]), len(left))):
            call += [rows.pop(0) for _ in range(min(rng.randint(1, most), len(rows)))]
        if rng.random() < 0.3:
            call.sort(key=lambda row: row.position)
        last = rng.choice([len(call), rng.randint(1, len(call))])
        found |= zip(call[-last:], engine.logits(call, last), strict=True)
    return {(slots.index(row.slot), row.position): logits for row, logits in found.items()}


def check_any_cut(engine, arithmetic):
    rng = random.Random(0)
    lengths = [min(engine.context, 1400), min(engine.context, 300), *range(5, 45, 4)]
    texts = [rng.choices(range(256), k=length) for length in lengths]
    engine.reserve(SLOTS)
    with engine.using(arithmetic):
        whole = [engine.logits(sequence_rows(text)) for text in texts]
        one_by_one = {(0, row.position): engine.logits([row])[0] for row in sequence_rows(texts[0])}
        for found in (one_by_one, *(in_random_calls(engine, texts, rng) for _ in range(2))):
            wrong = [(text, at) for (text, at), logits in found.items() if (logits != whole[text][at]).any()]
            assert not wrong, f"{len(wrong)} of {len(found)} rows differ, first {sorted(wrong)[:8]}"


@pytest.mark.parametrize(
    "arithmetic", [Arithmetic.AS_PROMPT, Arithmetic.AS_ANSWER], ids=lambda each: each.name
)
@pytest.mark.parametrize("name", EVERY_CASE)
def test_a_row_has_the_same_logits_in_any_call(load, name, arithmetic):
    check_any_cut(load(name).engine, arithmetic)


@pytest.mark.parametrize("name", ["hybrid_sm_80"])
def test_so_it_has_in_a_lean_state(lean_engine, name):
    check_any_cut(lean_engine(name), Arithmetic.AS_PROMPT)


@pytest.mark.parametrize("name", ["k_quants"])
def test_the_fastest_sums_of_many_rows_do_differ(load, name):
    with pytest.raises(AssertionError, match="rows differ"):
        check_any_cut(load(name).engine, Arithmetic.FASTEST)


@pytest.mark.parametrize("name", [*EVERY_CASE, *families.COMPILED, families.LONG_PHI])
def test_nothing_disturbs_a_seeded_job_and_drafts_disturb_none(folder, name):
    with kilnlm.load(folder / name / "bundle") as model:
        check_seeded_jobs(model, 0)
        check_drafts_without_a_seed(model, 0)
