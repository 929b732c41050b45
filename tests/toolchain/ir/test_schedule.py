import json

import pytest
from hypothesis import given, settings

import kilnlm
from kilnlm_toolchain.backends.cpu.isa import isa_of
from kilnlm_toolchain.backends.cpu.settings import candidates, knobs_for
from kilnlm_toolchain.backends.targets import resolve_target
from kilnlm_toolchain.ir.schedule import ROWS, Rule, Shape, encode_schedule, read_schedule
from tests.support.json_mutations import mutations

DOCUMENT = {
    "format_version": 1,
    "cpu": [
        {"use": {"tile": 128}},
        {"m": "1", "n": 576, "k": 1536, "format": "Q8_0", "use": {"tile": 64, "prefetch": 0}},
    ],
}
ISA = isa_of(resolve_target("x86-64-v3"))
SHAPE = Shape("1", 576, 1536, "Q8_0")


def rules_in(path, data):
    path.write_bytes(data)
    return read_schedule(path)["cpu"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_rules_override_and_only_where_they_match(tmp_path, encoding):
    rules = rules_in(
        tmp_path / "s.json", json.dumps(DOCUMENT, indent=1).replace("\n", "\r\n").encode(encoding)
    )
    assert (knobs_for(SHAPE, ISA, rules).tile, knobs_for(SHAPE, ISA, rules).prefetch) == (64, 0)
    other = Shape("2-8", 576, 1536, "Q8_0")
    assert (knobs_for(other, ISA, rules).tile, knobs_for(other, ISA, rules).prefetch) == (
        128,
        knobs_for(other, ISA).prefetch,
    )
    schedule = read_schedule(tmp_path / "s.json")
    assert rules_in(tmp_path / "again.json", encode_schedule(schedule)) == rules


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a valid schedule"),
        ("[" * 100_000, "not a valid schedule"),
        ('{"cpu": []}', "format_version"),
        ('{"format_version": 2, "gpu": 1}', "format version 2.*Upgrade"),
        ('{"format_version": 1, "cpu": [], "cpu": []}', "repeats a key"),
        ('{"format_version": 1, "cpu": [{"rows": "1", "use": {}}]}', "unknown field `rows`"),
        ('{"format_version": 1, "cpu": [{"format": "q8_0", "use": {}}]}', "Q8_0"),
        ('{"format_version": 1, "cpu": [{"use": {"tile": 100}}]}', "Rule 1.*multiple of 32"),
        ('{"format_version": 1, "cpu": [{"n": 7, "use": {"tiles": 32}}]}', "unknown field `tiles`.*prefetch"),
    ],
    ids=lambda value: value[:60],
)
def test_an_invalid_schedule_names_its_fault(tmp_path, text, message):
    with pytest.raises(kilnlm.ScheduleError, match=message):
        knobs_for(SHAPE, ISA, rules_in(tmp_path / "s.json", text.encode()))


@settings(max_examples=300)
@given(data=mutations(DOCUMENT))
def test_any_change_to_a_schedule_gives_valid_knobs_or_is_refused(tmp_path_factory, data):
    try:
        knobs = knobs_for(SHAPE, ISA, rules_in(tmp_path_factory.getbasetemp() / "mutated.json", data))
    except kilnlm.ScheduleError as error:
        assert any(remedy in str(error) for remedy in ("Correct it", "Its settings are", "Upgrade"))
    else:
        assert knobs.tile > 0 and knobs.tile % 32 == 0 and knobs.prefetch >= 0 and knobs.row_tile > 0


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("matrix", [(576, 1536, "Q8_0"), (8192, 2048, "Q4_K")], ids=str)
def test_every_suggested_candidate_is_valid_and_differs_from_the_default(rows, matrix):
    shape = Shape(rows, *matrix)
    knobs = [knobs_for(shape, ISA, (Rule(use=settings),)) for settings in candidates(shape)]
    assert len({knobs_for(shape, ISA), *knobs}) == len(knobs) + 1 > 3
