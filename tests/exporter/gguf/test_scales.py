"""NVFP4 files, as llama.cpp's converter makes them of a checkpoint that ModelOpt has quantised."""

import numpy as np
import pytest
import torch

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.inspect_gguf import inspect_gguf
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.ir import tensors
from tests.support.checkpoints import (
    TOKENS,
    convert_with_llama_cpp,
    edit_json,
    edit_weights,
    save_checkpoint,
    transformers_logits,
)
from tests.support.tiny_models import write_tiny

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MOST_KL = 2e-6  # rounding to F16 gives 4e-7
pytestmark = pytest.mark.filterwarnings("ignore:To take their scales")


def random_nvfp4(name, shape):
    """A matrix's values, and the tensors that stand for it."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    blocks = torch.empty(shape[0], shape[1] // 16).uniform_(100, 448).to(torch.float8_e4m3fn)
    whole = torch.empty(()).uniform_(1e-4, 3e-4)
    stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": blocks, "weight_scale_2": whole}
    stored["input_scale"] = torch.tensor(0.01)
    values = LEVELS[codes.long()] * blocks.float().repeat_interleave(16, 1) * whole
    return values, {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    """A file with attention and experts in NVFP4, and transformers' logits for the same values."""
    experts = {
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    }
    folder = save_checkpoint(tmp_path_factory.mktemp("nvfp4"), "qwen3_moe", head_dim=16, **experts)
    stored = {}

    def exact_in_nvfp4(weights):
        made = {name: random_nvfp4(name, weights[name].shape) for name in weights if "_proj." in name}
        stored.update(part for _, parts in made.values() for part in parts.items())
        return {name: values for name, (values, _) in made.items()}

    edit_weights(folder, exact_in_nvfp4)
    expected = transformers_logits(folder)
    edit_weights(folder, lambda _: stored)
    packing = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(folder / "config.json", {"quantization_config": packing})
    convert_with_llama_cpp([folder])
    return folder / "theirs.gguf", expected


def test_each_matrix_and_each_expert_takes_its_scale(nvfp4, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 64 * 7)
    path, expected = nvfp4
    with pytest.warns(UserWarning, match="14 NVFP4 matrices widen to F16"):
        model = open_model(path)
    assert model.file.shapes["blk.0.ffn_up_exps.scale"] == (3,)
    assert compare_logits(expected, Reference(model.config, model.source).logits(TOKENS)).kl < MOST_KL
    assert inspect_gguf(path).exportable


@pytest.mark.large
def test_the_compiled_module_runs_it(nvfp4, tmp_path):
    path, expected = nvfp4
    model = kilnlm.load(kilnlm.export(path, tmp_path / "bundle", graphs=["kv"]), threads=1)
    assert compare_logits(expected, model.logits(TOKENS)).kl < MOST_KL


def test_a_scale_that_fits_no_matrix_is_refused(tmp_path):
    path = write_tiny(tmp_path / "a.gguf", tensors={"blk.0.ffn_up.scale": np.ones(96)})
    with pytest.raises(UnsupportedModelError, match=r"does not use: 'blk\.0\.ffn_up\.scale'"):
        open_model(path)


@pytest.mark.parametrize("scale", [1e9, np.nan])
def test_a_scale_that_overflows_is_refused(tmp_path, scale):
    path = write_tiny(tmp_path / "a.gguf", type="F16", tensors={"blk.0.ffn_up.scale": np.array([scale])})
    with pytest.raises(ModelFileError, match="too large or not a number"):
        open_model(path).source.read("blk.0.ffn_up.weight", 0, 96)
