"""No grammar crashes, stalls or bloats the process that generates."""

import json
import random
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings

from kilnlm_runtime.answers import trials
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.errors import UsageError
from tests.support.json_mutations import mutations
from tests.support.schemas import SCHEMAS
from tests.support.scripted_answers import GEMMA, QWEN, Family, calls_of

LINKS = range(3000)
CHAIN = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in LINKS} | {"d3000": {}}
ALIASES = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in LINKS} | {"d3000": {}}
FORKS = {f"d{n}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2}] * 2} for n in range(20)} | {
    "d20": {}
}
LARK = """a b A B "x" "é" /[a-c]+/ /.*/ /x{9999}/ ( ) ( ) | | * + ? {2,9} {999} ~ & <[9999]> <nope> @answer
    %json{"type":"array"} %ignore a::1 [max_tokens=2] [stop="x"] [lazy]"""
PIECES = LARK.split()


@pytest.fixture(scope="module")
def models(tiny_bundle, tmp_path_factory):
    manifest = Bundle(tiny_bundle).manifest
    return [
        Family(manifest, tmp_path_factory.mktemp("family"), name, ()) for name in (QWEN, "Qwen3.5-4B", GEMMA)
    ]


def referring(definitions):
    return {"type": "object", "properties": {"it": {"$ref": "#/$defs/d0"}}, "$defs": definitions}


def as_tool(schema, strict=False):
    function = {"name": "f", "parameters": schema, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def answer_or_refusal(model, seed=0, **options):
    """Any other error fails the test."""
    try:
        return model.ramble(seed, max_tokens=40, reasoning_effort="none", **options)
    except UsageError as error:
        assert len(str(error)) < 1000
        return error


HOSTILE = {
    "references": {"json_schema": referring(CHAIN)},
    "aliases": {"json_schema": referring(ALIASES)},
    "aliases in a tool": as_tool(referring(ALIASES)),
    "references in a strict tool": as_tool(referring(CHAIN), True),
    "forks in a tool": as_tool(referring(FORKS)),
    "rules": {"grammar": "start: a0\n" + "".join(f'a{n}: "x" a{n + 1}\n' for n in LINKS) + 'a3000: "x"'},
    "terminals": {"grammar": "start: A0\n" + "".join(f'A{n}: "x" A{n + 1}\n' for n in LINKS) + 'A3000: "x"'},
    "a long rule": {"grammar": "start: " + "a0 " * 300_000 + '\na0: "x" | "y"'},
    "brackets": {"grammar": "start: " + "(" * 50_000 + '"x"' + ")" * 50_000},
    "brackets in GBNF": {"grammar": "root ::= " + "(" * 50_000 + '"x"' + ")" * 50_000},
    "brackets in a regex": {"regex": "(" * 50_000 + "x" + ")" * 50_000},
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_costly_grammar_is_refused_and_leaves_no_memory_behind(models, name):
    assert answer_or_refusal(models[0], regex="a").text == "a"
    before = psutil.Process().memory_info().rss
    assert "Change that part" in str(answer_or_refusal(models[0], **HOSTILE[name]))
    assert psutil.Process().memory_info().rss - before < 30 << 20
    assert answer_or_refusal(models[0], regex=name).text == name


@pytest.mark.parametrize("rules", ["a\na: /x{20000}/ a", '((a0 ){1000}){300}\na0: "x"'])
def test_a_long_forced_text_comes_a_little_at_a_time(models, rules):
    """Of the first, llguidance would work out half a gigabyte at once."""
    job = models[0].job(grammar=f"start: /[ab]/ {rules}", reasoning_effort="none")
    job.accept(ord("a"))
    assert bytes(job.tokens) == b"a" + b"x" * 256


@pytest.mark.parametrize("kind", ["object", "array"])
def test_values_may_nest_as_deep_as_the_manual_says(models, kind):
    schema, value = {"type": "integer"}, 1
    for level in range(64):
        if kind == "object" or level == 63:
            schema, value = {"type": "object", "properties": {"a": schema}, "required": ["a"]}, {"a": value}
        else:
            schema, value = {"type": "array", "items": schema}, [value]
    result = models[0].play(json.dumps(value), json_schema=schema, reasoning_effort="none")
    assert json.loads(result.text) == value
    for model in models:
        for strict in (False, True):
            result = model.play(
                model.written([("f", value)]), reasoning_effort="none", **as_tool(schema, strict)
            )
            assert calls_of(result) == [("f", value)]


@settings(max_examples=60)
@given(
    document=mutations({"type": "object", "properties": dict(list(SCHEMAS.items())[:3])})
    | mutations({"type": "object", "properties": SCHEMAS})
)
def test_a_damaged_schema_gives_an_answer_or_a_refusal(models, document):
    answer_or_refusal(models[0], json_schema=document.decode(errors="replace"))
    try:
        schema = json.loads(document)
    except ValueError:
        return
    answer_or_refusal(models[len(document) % 3], **as_tool(schema))


def test_a_random_grammar_gives_an_answer_or_a_refusal(models):
    rng, answers = random.Random(0), 0
    for seed in range(200):
        bodies = [
            " ".join(rng.choices(PIECES[: rng.choice([9, 20, 99])], k=rng.randint(1, 4))) for _ in range(3)
        ]
        grammar = 'start: {}\na: "y" | {}\nb: {}\nA: /[0-9]/\nB: A "z"'.format(*bodies)
        for option in ({"grammar": grammar}, {"regex": bodies[0]}):
            answers += not isinstance(answer_or_refusal(models[0], seed, **option), UsageError)
    assert 100 < answers < 350


def trial_processes(parent):
    return [child for child in parent.children(recursive=True) if "trial_process" in "".join(child.cmdline())]


def test_one_process_waits_and_is_replaced_if_it_dies():
    for _ in range(2):
        assert trials.run("lark", ['root ::= "a"'])[0][0].count('"a"') == 1
        (process,) = trial_processes(psutil.Process())
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "work", ["", "trials.run('lark', ['root ::= \"a\"' * 9] * 10**6)"], ids=["idle", "busy"]
)
def test_a_trial_ends_when_its_parent_is_killed(work):
    start = "from kilnlm_runtime.answers import trials; trials.run('lark', []); print(flush=True)"
    program = f"{start}\n{work}\ninput()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (child,) = trial_processes(psutil.Process(parent.pid))
        parent.kill()
    for _ in range(300):
        if psutil.wait_procs([child], 0.1)[0] or child.status() == psutil.STATUS_ZOMBIE:
            return
    pytest.fail("it is still running")
