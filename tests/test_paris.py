"""SmolLM2-135M in Q8_0, as a redecode module with bf16 weights, through our loop and IREE's runner."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import kilnlm
from tests.support.needs import require

PROMPT = [1, 504, 3575, 282, 4649, 314]
SEQ = 24


def test_eight_greedy_steps(tmp_path):
    try:
        gguf = kilnlm.convert("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model.gguf", "q8_0")
    except kilnlm.ModelFileError as error:
        require(False, f"a download: {error}")
    bundle = kilnlm.export(gguf, tmp_path / "bundle", graphs=["redecode"], seq=SEQ, weights="bf16")
    assert (bundle / "model.irpa").stat().st_size < 265 << 20
    result = kilnlm.load(bundle).generate(PROMPT, max_tokens=8, mode="redecode")
    assert result.text == " the city of Paris, a city of"

    tokens = list(PROMPT)
    runner = [Path(sys.executable).with_name("iree-run-module"), "--module=cpu.vmfb", "--function=redecode"]
    for _ in range(8):
        padded = " ".join(map(str, tokens + [0] * (SEQ - len(tokens))))
        options = ["--parameters=model=model.irpa", f"--input=1x{SEQ}xi32={padded}", "--output=@out.bin"]
        subprocess.run(runner + options, cwd=bundle, check=True, capture_output=True)
        tokens.append(int(np.fromfile(bundle / "out.bin", np.int32)[len(tokens) - 1]))
    assert tokens[len(PROMPT) :] == result.tokens
