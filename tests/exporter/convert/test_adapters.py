"""Merged adapters, judged by peft running them unmerged."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kilnlm
from kilnlm_exporter.convert.adapter_files import gguf_updates
from kilnlm_exporter.convert.adapters import MergedWeights, resolve_adapters, with_adapters
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.checks import verify
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.errors import KilnError, UsageError
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.ir import tensors
from kilnlm_toolchain.ir.tensors import Weight, quantize
from tests.support import llama_cpp, llama_cpp_source
from tests.support.checkpoints import TOKENS, edit_json, save_checkpoint, transformers_logits
from tests.support.families import NEMOTRON, QWEN4
from tests.support.tiny_models import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore:To take the adapter")


def save_adapter(base, folder, seed=0, size=0.05, **options):
    """Returns the logits that peft gives."""
    import peft
    import transformers

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config
    )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += (torch.randn_like(weight) * size).bfloat16()
        model.save_pretrained(folder, save_embedding_layers=False)
        return model.eval()(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def merged_logits(gguf, lora, exact=True):
    model = with_adapters(open_model(gguf), resolve_adapters(lora), exact=exact)
    return Reference(model.config, model.source).logits(TOKENS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder with a checkpoint, its GGUF and an adapter; and peft's logits."""
    folder = tmp_path_factory.mktemp("llama")
    kilnlm.convert(save_checkpoint(folder / "base", "llama"), folder / "base.gguf")
    return folder, save_adapter(folder / "base", folder / "adapter")


CASES = {
    "patterns": (
        "llama",
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 30}},
    ),
    "a tied embedding": (
        "llama",
        {"tie_word_embeddings": True},
        {"target_modules": ["embed_tokens", "k_proj"]},
    ),
    "a tied head": (
        "qwen3",
        {"tie_word_embeddings": True, "head_dim": 16},
        {"target_modules": ["lm_head", "q_proj"]},
    ),
    "whole matrices": ("qwen2", {}, {"modules_to_save": ["lm_head", "embed_tokens"]}),
    "fused tensors": ("phi3", {}, {}),
    "DeltaNet's order of heads": (
        "qwen3_5_text",
        {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        {},
    ),
    "Qwen4": ("qwen4_moe_text", QWEN4, {"target_modules": ["in_proj_z", "out_proj", "block_inject_weight"]}),
    "Mamba-2": ("nemotron_h", NEMOTRON, {"target_modules": ["in_proj", "q_proj", "up_proj"]}),
    "gemma": ("gemma3_text", {"head_dim": 16}, {}),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", CASES)
def test_a_peft_adapter_gives_pefts_logits(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 64 * 7)
    model_type, config, options = CASES[name]
    base = save_checkpoint(tmp_path / "base", model_type, **config)
    expected = save_adapter(base, tmp_path / "adapter", **options)
    logits = merged_logits(kilnlm.convert(base, tmp_path / "base.gguf"), tmp_path / "adapter")
    assert np.abs(logits - expected).max() < 1e-3 < 0.1 < np.abs(transformers_logits(base) - expected).max()


def test_an_adapter_from_llama_cpps_converter_gives_pefts_logits(llama, tmp_path):
    folder, _ = llama
    expected = save_adapter(
        folder / "base", tmp_path, target_modules=["embed_tokens", "q_proj", "k_proj", "down_proj"]
    )
    script = llama_cpp_source.folder() / "convert_lora_to_gguf.py"
    options = ["--base", folder / "base", "--outtype", "f32", "--outfile", tmp_path / "a.gguf"]
    process = subprocess.run([sys.executable, script, *options, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-1000:]
    assert np.abs(merged_logits(folder / "base.gguf", tmp_path / "a.gguf") - expected).max() < 1e-3


def test_scales_add_up(llama):
    folder, expected = llama
    lora = [f"{folder}/adapter:1.5", (folder / "adapter/adapter_model.safetensors", -0.5)]
    assert np.abs(merged_logits(folder / "base.gguf", lora) - expected).max() < 1e-3


def test_an_export_runs_as_peft_does_and_verifies(llama, tmp_path):
    folder, expected = llama
    gguf = kilnlm.convert(folder / "base", tmp_path / "q8.gguf", "q8_0")
    bundle = kilnlm.export(gguf, tmp_path / "tuned", graphs=["kv"], lora=[(folder / "adapter", 1.0)])
    logits = kilnlm.load(bundle, threads=1).logits(TOKENS)
    assert (
        compare_logits(expected, logits).kl
        < 0.01
        < 0.1
        < compare_logits(expected, merged_logits(gguf, [])).kl
    )

    alone = verify(bundle, tokens=16, threads=1, long=0)
    assert not alone.passed and "adapter was not found. Give it with --lora" in alone.checks[-1].detail
    report = verify(bundle, tokens=16, threads=1, long=0, lora=[folder / "adapter"])
    assert report.passed and report.reference
    with pytest.raises(UsageError, match="No --lora is adapter"):
        verify(bundle, lora=[gguf])
    with pytest.raises(UsageError, match="without this bundle's adapters"):
        verify(bundle, against="llama.cpp")


class Arrays:
    def __init__(self, arrays, type="F32"):
        self.rows = {name: values.reshape(-1, values.shape[-1]) for name, values in arrays.items()}
        self.tensors = {name: Weight(name, *rows.shape, type) for name, rows in self.rows.items()}
        self.shapes = {name: values.shape for name, values in arrays.items()}

    def read(self, name, start, stop):
        return quantize(self.rows[name][start:stop], self.tensors[name].type)


def write_arrays(path, arrays, type="F32", **metadata):
    source = Arrays(arrays, type)
    write_gguf(
        path,
        {"general.architecture": "llama", "adapter.type": "lora"} | metadata,
        source,
        shapes=source.shapes,
    )
    return path


@pytest.mark.parametrize("type", ["Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"])
def test_a_merge_into_a_quantised_model_is_nearly_as_good_as_an_unrounded_one(tmp_path, type):
    base = write_tiny(tmp_path / "f32.gguf", width=256, ffn_width=256)
    rng, factors = np.random.default_rng(0), {}
    for name, tensor in GGUFFile(base).tensors.items():
        if name.startswith("blk.") and tensor.rows > 1:  # a change of 5% of the weights' size
            factors[f"{name}.lora_a"] = rng.normal(0, 1 / 16, (4, tensor.columns))
            factors[f"{name}.lora_b"] = rng.normal(0, 0.05 / 2, (tensor.rows, 4))
    adapter = write_arrays(tmp_path / "a.gguf", factors)
    expected, gguf = merged_logits(base, adapter), llama_cpp.quantize(base, tmp_path / "q.gguf", type)
    unrounded, default = (compare_logits(expected, merged_logits(gguf, adapter, e)).kl for e in (True, False))
    assert default < 1.1 * unrounded


def test_each_expert_takes_its_own_factors_and_an_odd_type_widens(tmp_path):
    rng, name = np.random.default_rng(0), "blk.0.ffn_up_exps.weight"
    matrix, a, b = (rng.standard_normal(shape) for shape in ((3, 5, 32), (3, 2, 32), (3, 5, 2)))
    file = GGUFFile(write_arrays(tmp_path / "m.gguf", {name: matrix}, "MXFP4"))
    adapter = write_arrays(tmp_path / "a.gguf", {f"{name}.lora_a": a, f"{name}.lora_b": b})
    (update,) = gguf_updates(adapter, SimpleNamespace(architecture="llama"), file.shapes, [])
    with pytest.warns(UserWarning, match="1 MXFP4 to Q8_0"):
        merged = MergedWeights(file, [(update, 1.0)])
    expected = tensors.read_floats(file, name) + (b @ a).reshape(15, 32)
    assert np.abs(tensors.dequantize(merged.read(name, 3, 12), "Q8_0") - expected[3:12]).max() < 0.04


@pytest.mark.parametrize(
    ("arrays", "metadata", "words"),
    [
        ({}, {"general.architecture": "qwen2"}, "for the architecture 'qwen2'"),
        ({}, {"adapter.type": "control"}, "not a LoRA adapter"),
        ({"blk.0.attn_q.weight.lora_a": np.ones((2, 32))}, {}, r"do not multiply to \(64, 64\)"),
        ({"blk.9.attn_q.weight.lora_a": np.ones((2, 64))}, {}, "'blk.9.attn_q.weight', which is no matrix"),
        ({"blk.0.attn_q.weight.lora_a": np.full((2, 64), np.nan)}, {}, "not finite"),
    ],
)
def test_a_gguf_that_does_not_fit_is_refused(llama, tmp_path, arrays, metadata, words):
    usual = {"blk.0.attn_q.weight.lora_a": np.ones((2, 64)), "blk.0.attn_q.weight.lora_b": np.ones((64, 2))}
    with pytest.raises(KilnError, match=words):
        merged_logits(llama[0] / "base.gguf", write_arrays(tmp_path / "a.gguf", usual | arrays, **metadata))


@pytest.mark.parametrize(
    "change", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"lora_alpha": "x"}]
)
def test_what_is_more_than_a_lora_is_refused_by_name(llama, tmp_path, change):
    adapter = shutil.copytree(llama[0] / "adapter", tmp_path / "copy")
    edit_json(adapter / "adapter_config.json", change)
    with pytest.raises(KilnError, match="|".join([*change, "IA3"])):
        kilnlm.export(llama[0] / "base.gguf", tmp_path / "bundle", lora=[adapter])
    assert not (tmp_path / "bundle").exists()


def test_mistakes_in_naming(llama):
    adapter = llama[0] / "adapter"
    for lora, words in (
        (f"{adapter}:half", "not a number"),
        (f"{adapter}:nan", "not a number"),
        (f"{adapter}x", "does not exist"),
        ([1], "cannot be 1"),
    ):
        with pytest.raises(KilnError, match=words):
            resolve_adapters(lora)
    with pytest.raises(KilnError, match="Export its base model, with --lora"):
        kilnlm.export(adapter, llama[0] / "bundle")
