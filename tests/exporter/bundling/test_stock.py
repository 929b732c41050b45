"""`--kernels stock`, against the eager torch model."""

import re
import subprocess

import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.errors import NumericalError
from kilnlm_toolchain.benchmark.agreement import shortfalls
from tests.support.tiny_models import QKV, write_tiny

TOKENS = np.random.default_rng(0).integers(0, 256, 280).tolist()  # more than one chunk
# Every op, with windows, head norms, biases, a partial rotation and each float type.
MODEL = {
    "architecture": "gemma3",
    "context": 300,
    "head_size": 24,
    "biases": QKV,
    "types": {"token_embd": "BF16", "attn_k": "F16", "ffn_up": "BF16"},
    "keys": {"attention.sliding_window": 40, "rope.dimension_count": 12},
}
TOLERANCE = 1e-3


def export(folder, targets=("cpu",), **changes):
    gguf = write_tiny(folder / "a.gguf", **MODEL | changes)
    return Bundle(kilnlm.export(gguf, folder / "bundle", targets, kernels="stock", seq=24))


def reference_logits(bundle, tokens):
    model = open_model(bundle.path.with_name("a.gguf"))
    return Reference(model.config, model.source).logits(tokens)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return export(tmp_path_factory.mktemp("stock"), ["cpu", "cuda-sm_80"])


def test_prefill_single_steps_and_redecode_agree_with_torch(bundle):
    engine, rows = open_engine(bundle, "cpu"), sequence_rows(TOKENS)
    expected = reference_logits(bundle, TOKENS)
    assert np.abs(engine.logits(rows) - expected).max() < TOLERANCE
    assert np.abs(engine.logits(rows[:50], last=3) - expected[47:50]).max() < TOLERANCE
    stepwise = np.concatenate([engine.logits([row]) for row in rows[:50]])
    assert np.abs(stepwise - expected[:50]).max() < TOLERANCE
    assert shortfalls(expected[:24], engine.redecode(TOKENS[:24])).max() < TOLERANCE


def test_a_batch_decodes_as_its_sequences_would_alone(bundle):
    engine, prompts = open_engine(bundle, "cpu"), {3: TOKENS[:30], 1: TOKENS[30:35]}
    engine.reserve(4)
    for slot, prompt in prompts.items():
        engine.prefill(sequence_rows(prompt[:-1], slot))
    rows = [Row(prompt[-1], slot, len(prompt) - 1) for slot, prompt in prompts.items()]
    tokens = engine.decode(rows, steps=6)
    for prompt, answer in zip(prompts.values(), tokens.T.tolist(), strict=True):
        assert shortfalls(reference_logits(bundle, prompt + answer[:-1])[-6:], answer).max() < TOLERANCE
    stop = int(tokens[2, 1])
    assert len(engine.decode(rows, steps=6, stop=[stop])) == (tokens == stop).any(1).argmax() + 1


def test_generate_runs_inside_the_module(bundle):
    module = open_engine(bundle, "cpu").module
    answer = module.download(module.call("generate", module.upload(np.array(TOKENS)), 5)).tolist()
    assert len(answer) == 5
    assert shortfalls(reference_logits(bundle, TOKENS + answer[:-1])[-5:], answer).max() < TOLERANCE


@pytest.mark.parametrize("token", [-1, 300, 1 << 30])
def test_a_token_out_of_range_reads_nothing_and_is_reported(bundle, token):
    module = open_engine(bundle, "cpu").module
    answer = module.call("generate", module.upload(np.array([1, token])), 5)
    assert module.download(answer).tolist() == [abi.BAD_ROW]


def test_the_lowest_index_wins_a_tie(tmp_path):
    bundle = export(tmp_path, tensors={"output.weight": lambda rows: np.concatenate([rows[:150]] * 2)})
    engine, best = open_engine(bundle), reference_logits(bundle, TOKENS[:24])[:, :150].argmax(-1)
    assert np.array_equal(engine.redecode(TOKENS[:24]), best)
    assert engine.prefill(sequence_rows(TOKENS[:1])) == best[0]


def test_one_nan_logit_is_an_error(tmp_path):
    def spoil(rows):
        rows[7, 5] = np.nan
        return rows

    model = kilnlm.load(export(tmp_path, tensors={"output.weight": spoil}).path)
    for mode in ("kv", "redecode"):
        with pytest.raises(NumericalError):
            model.generate([1, 2, 3], max_tokens=4, mode=mode)


def test_a_step_copies_no_cache_and_widens_no_matrix_at_load(bundle):
    mlir = bundle.path / "cpu.mlir"
    flags = mlir.read_text().partition("\n")[0].split()[2:]
    command = [find_tool("iree-compile"), mlir, *flags, "--compile-to=stream"]
    stream = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    functions = re.split(r"\n  (?=util\.func|util\.initializer|stream\.executable)", stream)
    steps = [text for text in functions if re.match(r"util\.func \w+ @(step|prefill|logits|decode)", text)]
    assert len(steps) == 6
    for text in steps:  # the cache's size is known only at run time
        sizes = re.findall(r"stream\.cmd\.copy .*, (%\w+) : !stream\.resource<external>", text)
        assert all(re.fullmatch(r"%c\d+", size) for size in sizes)
    assert not any("cmd.dispatch" in text for text in functions if text.startswith("util.initializer"))


def test_a_gpu_module_compiles_over_the_same_archive(bundle):
    module = bundle.module("cuda-sm_80")
    assert module.archive == bundle.module("cpu").archive
    assert b".target sm_80" in (bundle.path / module.vmfb).read_bytes()
