"""Compiled modules against llama.cpp, on the kinds of model and file that other loaders get wrong."""

import shutil

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.verify.checks import verify
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.errors import NumericalError
from kilnlm_toolchain.benchmark.agreement import compare_logits, shortfalls
from tests.support import llama_cpp
from tests.support.model_cases import CASES, EVERY_TYPE, logit_tolerance
from tests.support.tiny_models import PROJECTIONS, TEXT, write_tiny


def load(gguf, **options):
    kilnlm.export(gguf, gguf.with_name("bundle"), **options)
    return kilnlm.load(gguf.with_name("bundle"), threads=2)


def assert_agrees(model, tokens, expected, tolerance):
    """In one prefill, a token at a time, and without a cache."""
    assert np.abs(model.logits(tokens) - expected).max() < tolerance
    stepwise = np.concatenate([model.engine.logits([row]) for row in sequence_rows(tokens)])
    assert np.abs(stepwise - expected).max() < tolerance
    assert shortfalls(expected[:64], model.engine.redecode(tokens[:64])).max() < tolerance


@pytest.mark.parametrize("name", CASES)
def test_each_architecture_and_quirk(tmp_path, name):
    gguf = write_tiny(tmp_path / "a.gguf", **CASES[name])
    tokens, expected = llama_cpp.logits(gguf, TEXT)
    assert_agrees(load(gguf), tokens, expected, logit_tolerance(CASES[name]))


def test_a_split_file(tiny_gguf, tmp_path):
    shards = llama_cpp.split(tiny_gguf, tmp_path / "part", tensors_per_shard=8)
    assert_agrees(load(shards[1]), *llama_cpp.logits(shards[0], TEXT), 1e-3)


def test_version_2(tiny_gguf, tmp_path):
    gguf = tmp_path / "a.gguf"
    gguf.write_bytes(b"GGUF\2" + tiny_gguf.read_bytes()[5:])
    assert_agrees(load(gguf), *llama_cpp.logits(gguf, TEXT), 1e-3)


def test_a_nan_weight_is_an_error(tmp_path):
    def spoil(values):
        values[3, 5] = np.nan
        return values

    model = load(write_tiny(tmp_path / "a.gguf", tensors={"blk.1.ffn_up.weight": spoil}))
    with pytest.raises(NumericalError):
        model.logits([1, 2, 3])
    for mode in ("kv", "redecode"):
        with pytest.raises(NumericalError):
            model.generate([1, 2, 3], max_tokens=4, mode=mode)


def test_the_lowest_index_wins_a_tie_among_151936_logits_at_every_length(tmp_path):
    vocab, half = 151_936, 75_968
    twice = {"output.weight": lambda rows: np.concatenate([rows[:half]] * 2)}
    gguf = write_tiny(tmp_path / "a.gguf", vocab=vocab, context=64, depth=1, width=32, tensors=twice)
    tokens, expected = llama_cpp.logits(gguf, TEXT[:64])
    engine, best = load(gguf).engine, expected[:, :half].argmax(-1)
    for length in (1, 31, 32, 33, 64):
        rows = sequence_rows(tokens[:length])
        assert engine.prefill(rows) == engine.decode(rows[-1:])[0, 0] == best[length - 1]
        assert np.array_equal(engine.redecode(tokens[:length]), best[:length])


def assert_agrees_within_rounding(gguf):
    """8-bit activations give these models a KL near 0.003."""
    tokens, expected = llama_cpp.logits(gguf, TEXT)
    found = compare_logits(expected, load(gguf, graphs=["kv"]).logits(tokens))
    assert found.kl < 0.01, found
    report = verify(gguf.with_name("bundle"), gguf)
    assert report.passed, report


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*widen")
def test_every_type_that_gguf_dequantises_in_one_model(tmp_path):
    depth = -(-len(EVERY_TYPE) // len(PROJECTIONS))
    names = [f"blk.{layer}.{name}" for layer in range(depth) for name in PROJECTIONS]
    types = dict(zip(names, EVERY_TYPE, strict=False)) | {"token_embd": "IQ4_XS", "output": "Q3_K"}
    gguf = write_tiny(tmp_path / "a.gguf", depth=depth, width=256, ffn_width=256, types=types)
    assert {tensor.type for tensor in GGUFFile(gguf).tensors.values()} == set(EVERY_TYPE)
    assert_agrees_within_rounding(gguf)


@pytest.mark.large
@pytest.mark.parametrize(("width", "types"), [(256, {"Q4_K", "Q6_K"}), (288, {"Q5_0", "Q8_0"})])
def test_the_mixes_that_llama_quantize_makes(tmp_path, width, types):
    floats = write_tiny(tmp_path / "f32.gguf", width=width, ffn_width=width, tied=True)
    gguf = llama_cpp.quantize(floats, tmp_path / "a.gguf", "Q4_K_M")
    assert {tensor.type for tensor in GGUFFile(gguf).tensors.values()} == types | {"F32"}
    assert_agrees_within_rounding(gguf)


def test_stories260k_gives_its_recorded_text(shared, tmp_path):
    quoted = [
        line[2:] for line in (shared / "data/README.md").read_text().splitlines() if line.startswith("> ")
    ]
    recorded, prompt = " ".join(quoted), "Once upon a time"
    shutil.copy(shared / "data/stories260K.gguf", tmp_path)
    model = load(tmp_path / "stories260K.gguf")
    count = len(model.tokenizer.encode(recorded)) - len(model.tokenizer.encode(prompt))
    assert count > 40
    for mode in ("kv", "redecode"):
        assert prompt + model.generate(prompt, max_tokens=count, mode=mode).text == recorded
