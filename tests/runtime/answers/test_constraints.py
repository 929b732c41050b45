"""Grammars through the compiled module. A model with random weights tries whatever a mask lets through."""

import json
import re

import numpy as np
import pytest

from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.generation.options import checked_options
from kilnlm_runtime.model import Model
from tests.support.schemas import SCHEMAS, validate

WILD = {"temperature": 1.0, "max_tokens": None}


@pytest.fixture(scope="module")
def model(tiny_bundle):
    return Model(tiny_bundle, threads=1)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_answer_that_ends_fits_its_schema(model, name):
    results = model.generate_batch(
        ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"], json_schema=SCHEMAS[name], seed=1, **WILD
    )
    ended = [result for result in results if result.finish_reason == "stop"]
    assert ended
    for result in ended:
        validate(result.text, SCHEMAS[name])


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+é?"}, r"[0-9]{3}/[a-c]+é?"),
        ({"regex": r"^ (yes|no)\n$"}, r" (yes|no)\n"),
        ({"regex": ""}, ""),
        ({"grammar": 'start: "(" start ")" | /[xy]/'}, r"\(*[xy]\)*"),
        ({"grammar": 'root ::= item ("," item){2}\nitem ::= [0-9]'}, r"[0-9],[0-9],[0-9]"),
        ({"json_schema": '{"enum": [1, 22]}'}, "1|22"),
    ],
    ids=ascii,
)
def test_regexes_and_grammars(model, option, pattern):
    for seed in range(4):
        for result in (
            model.generate("A", seed=seed, **option, **WILD),
            model.chat([{"role": "user", "content": "A"}], seed=seed, ignore_eos=True, **option, **WILD),
        ):
            assert re.fullmatch(pattern, result.text), result.text
            assert result.finish_reason == "stop"


def test_a_forced_stretch_is_one_step_and_reaches_the_cache(model, monkeypatch):
    calls, call = [], model.engine.module.call
    monkeypatch.setattr(model.engine.module, "call", lambda name, *a: calls.append(name) or call(name, *a))
    result = model.generate("A", None, regex="[0-9] THIS WHOLE STRETCH IS FORCED: [A-Z]{3}")
    assert len(result.tokens) == 35
    assert calls.count("choose") == 4
    letters = model.logits(result.prompt_tokens + result.tokens[:-1])[-3:, 65:91]
    assert (letters.argmax(1) + 65).tolist() == result.tokens[-3:]


def test_log_probabilities_are_the_models_own_even_for_forced_tokens(model):
    result = model.generate("A", None, regex="YES[0-9]", logprobs=1)
    logits = model.logits(result.prompt_tokens + result.tokens[:-1])
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(4), result.tokens]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=1e-4)


def test_the_masks_along_a_draft_are_those_that_its_tokens_lead_to(model):
    job = model.jobs.for_prompt("A", checked_options({"regex": "[0-9][A-C][X-Z]FORCED[0-9]"}))
    masks = job.masks_after(list(b"1AXF"))
    assert (len(job.masks_after(list(b"1X"))), len(masks)) == (1, 2)
    for token, mask in zip(b"1A", masks, strict=True):
        job.accept(token)
        assert (job.mask() == mask).all()


def test_the_limit_cuts_a_forced_stretch(model):
    result = model.generate("A", 4, regex="ABCDEFGH")
    assert (result.text, result.finish_reason) == ("ABCD", "length")


def test_a_free_answer_beside_a_constrained_one_is_unchanged(model):
    alone = model.generate("HELLO", 20, ignore_eos=True).text
    model.generate_batch(["A", "B"], 1)  # makes two slots
    bound, free = model.stream("A", 30, regex="[0-9]{30}"), model.stream("HELLO", 20, ignore_eos=True)
    assert ("".join(free), "".join(bound).isdigit()) == (alone, True)


def nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"json_schema": {"const": {1, 2}}}, "plain JSON"),
        ({"json_schema": nested(500)}, "deep"),
        ({"json_schema": "{"}, "json_schema"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "(?=a)b"}, "look-a"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"regex": "a", "grammar": 'start: "a"'}, "Give one"),
        ({"regex": "a", "mode": "redecode"}, "kv mode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_that_cannot_be_met_is_refused_with_its_cause(model, option, cause):
    with pytest.raises(UsageError, match=cause):
        model.stream("A", **option)
