"""Trained weights, from the checkpoint's name to the compiled module's logits, against transformers."""

import numpy as np
import pytest
import torch

import kilnlm
from kilnlm_exporter.convert.to_gguf import checkpoint_folder
from kilnlm_exporter.verify.checks import TEXT
from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.benchmark.agreement import compare_logits, shortfalls
from tests.support.needs import exact_cpu, require


@pytest.mark.large
def test_logits_and_greedy_tokens_agree_with_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = checkpoint_folder(name)
    except ModelFileError as error:
        require(False, f"a download: {error}")
    kilnlm.export(name, tmp_path / "bundle", [exact_cpu()])
    model, tokenizer = kilnlm.load(tmp_path / "bundle"), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(TEXT)
    assert model.tokenizer.encode(TEXT) == prompt
    chat = [{"role": "user", "content": "Hello!"}]
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert model.tokenizer.encode_chat(chat) == tokenizer.encode(rendered)

    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def expected(tokens):
        with torch.no_grad():
            return reference(torch.tensor([tokens])).logits[0].numpy()

    found = compare_logits(expected(prompt), model.logits(prompt))
    assert found.kl < 1e-4 and found.largest_error < 0.25, found  # the cache is f16
    for mode in ("kv", "redecode"):
        greedy = model.generate(prompt[:12], max_tokens=16, mode=mode, ignore_eos=True).tokens
        assert np.max(shortfalls(expected(prompt[:12] + list(greedy))[11:-1], greedy)) < 0.05
